"""Whether `--label` alone gives honest figures, and leaves no honest column out."""

from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from harness import arguments, data_sets, heading, parts, row

import lowcross

# Each log's label, its other outcomes and its side tables.
LOGS = {
    "ebnerd": ("click", [], []),
    "kuairand": ("is_click", ["long_view", "is_like", "watch_seconds"], ["users", "videos"]),
    "ml100k": ("liked", ["rating"], ["users", "items"]),
    "mind": ("click", [], ["users", "items"]),
}


def named(findings, check):
    return [name for item in findings if item["check"] == check for name in item.get("columns", [])]


def report_columns(name, outcomes, data, **options):
    plan = lowcross.plan(data, counters=False, **options)
    left_out, doubted = (named(plan["findings"], check) for check in ("outcome", "leak"))
    honest = [column for column in left_out if column not in outcomes]
    kept = [column for column in outcomes if column not in left_out]
    lists = (", ".join(names) or "none" for names in (left_out, honest, kept, doubted))
    row(name, plan["settings"]["time"] or "at random", *lists)


def following_days(place, outcomes):
    """The rows after the training file, with their outcomes blank, as they are in serving."""
    rows = pa.concat_tables(pq.read_table(place / f"{part}.parquet") for part in ("valid", "test"))
    for name in outcomes:
        rows = rows.drop_columns(name).append_column(name, pa.nulls(len(rows), rows[name].type))
    return rows


options = arguments(__doc__, sets=Path, only=[""], threads=2, steps=["columns", "figures"])
logs = {name: log for name, log in LOGS.items() if name in options.only or not any(options.only)}

if "columns" in options.steps:
    heading("data", "split by", "left out", "honest ones left out", "outcomes kept", "kept with a warning")
    for place in data_sets(options.sets, options.only):
        report_columns(place.name, [], parts(place)[0], label="label", threads=options.threads)
    for name, (label, outcomes, sides) in logs.items():
        data, common = options.sets / name / "train.parquet", {"label": label, "threads": options.threads}
        report_columns(name, outcomes, data, **common)
        if join := [options.sets / name / f"{side}.parquet" for side in sides]:
            report_columns(f"{name}, joined", outcomes, data, join=join, **common)

if "figures" in options.steps:
    heading("log", "reported test AUC", "AUC on the following days", "reported less following")
    for name, (label, outcomes, _) in logs.items():
        model = lowcross.train(options.sets / name / "train.parquet", label=label, threads=options.threads)
        reported = model.report["test"]["auc"]
        following = model.evaluate(following_days(options.sets / name, outcomes))["auc"]
        row(name, f"{reported:.3f}", f"{following:.3f}", f"{reported - following:+.3f}")
