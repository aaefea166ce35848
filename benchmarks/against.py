"""This checkout beside another commit: training, scoring and `/rank`.

Both run in this environment. SETS holds the tables, and the logs that are split by time.
`--only preparing` times a Criteo-like log from the command's start until training begins, and `--only live` a
live log without requests, from CSV to a model in one epoch. `--only step` times a step on the Criteo shape.
"""

import json
import shutil
import sys
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pandas as pd
from harness import (
    alternate,
    arguments,
    heading,
    in_scratch,
    lowcross,
    output,
    parts,
    ratio,
    row,
    seconds,
    served,
    spread,
    timed_logs,
)
from live_speed import poster
from logs import BATCH, CRITEO_SHAPE, live_table, write_criteo
from pyarrow import csv, parquet

ROOT = Path(__file__).parents[1]
CANDIDATES = 500
# The command, which ends when it would take its first step. It calls `gc.freeze` after its imports.
UNTIL_TRAINING = """
import gc, os, sys
from lowcross.cli import main
def after_imports(freeze=gc.freeze):
    from lowcross.training.job import Job
    Job.train = lambda *_: os._exit(0)
    freeze()
gc.freeze = after_imports
sys.exit(main() or "training never began")
"""


def flags(options):
    """Keywords as the words of a command."""
    pairs = [(name, value) for name, value in options.items() if value]
    return [
        word
        for name, value in pairs
        for one in (value if name == "join" else [value])
        for word in (f"--{name}", one)
    ]


def main(folder):
    options = arguments(
        __doc__,
        sets=Path,
        commit="04f88f1",
        rounds=3,
        only=["whole", "step", "preparing", "live"],
        rows=2_000_000,
        events=1_000_000,
        tables=["jobs", "criteo"],
        logs=["ebnerd", "kuairand", "mind"],
    )
    output("git", "-C", ROOT, "archive", "--output", folder / "source.tar", options.commit, "src")
    output("tar", "-xf", folder / "source.tar", "-C", folder)
    versions = {folder / "ours": str(ROOT / "src"), folder / "theirs": str(folder / "src")}

    def run(*words, rounds=options.rounds):
        """Each version's results. MODEL stands for its own model."""

        def once(model):
            return lowcross(
                *(model if word == "MODEL" else word for word in words), PYTHONPATH=versions[model]
            )

        return list(alternate({model: partial(once, model) for model in versions}, rounds).values())

    def show(name, ours, theirs):
        row(name, spread(ours, ".2f"), spread(theirs, ".2f"), ratio(ours, theirs))

    def measure(name, files, given):
        train = ["train", files[0], "--valid", files[1], *flags(given), "--out", "MODEL", "--overwrite"]
        predict = ["predict", "MODEL", files[0], "--out", folder / "scores.parquet"]
        run(*train, "--epochs", 1, rounds=1), run(*predict, rounds=1)  # These compile the kernels.
        trained = run(*train)
        show(f"{name}: `train`, s", *([result["wall"] for result in each] for each in trained))
        show(
            f"{name}: a million rows of steps, s",
            *([1e6 / r["rows_per_second"] for r in each] for each in trained),
        )
        show(f"{name}: `predict`, s", *([result["wall"] for result in each] for each in run(*predict)))

    def prepared(path, model):
        shutil.rmtree(f"{model}.partial", ignore_errors=True)
        command = ["train", path, "--label", "label", "--epochs", 1, "--out", model, "--overwrite"]
        return seconds(
            lambda: output(sys.executable, "-c", UNTIL_TRAINING, *command, PYTHONPATH=versions[model])
        )

    def one_epoch(name, tables, given):
        paths = [folder / f"{part}.csv" for part in ("train", "valid")[: len(tables)]]
        for table, path in zip(tables, paths, strict=True):
            csv.write_csv(table, path)
        train = ["train", paths[0], *flags(given | {"valid": paths[1:] and paths[1], "epochs": 1})]
        # The first round compiles the kernels.
        trained = run(*train, "--out", "MODEL", "--overwrite", rounds=1 + options.rounds)
        show(f"{name}: CSV to a model, s", *([result["wall"] for result in each[1:]] for each in trained))

    heading("", "this checkout", options.commit, "as long")
    if "step" in options.only:
        log, valid = (
            write_criteo(folder / "steps.parquet", 500_000, every_id=True),
            write_criteo(folder / "valid.parquet", 5000),
        )
        train = [
            "train",
            log,
            "--valid",
            valid,
            "--label",
            "label",
            *CRITEO_SHAPE,
            "--min-count",
            1,
            "--epochs",
            1,
        ]
        trained = run(*train, "--out", "MODEL", "--overwrite")
        show(
            "a step on the Criteo shape, ms",
            *([1e3 * BATCH / result["rows_per_second"] for result in each] for each in trained),
        )
    if "preparing" in options.only:
        small = write_criteo(folder / "small.csv", 100_000)
        # This compiles.
        run("train", small, "--label", "label", "--epochs", 1, "--out", "MODEL", "--overwrite", rounds=1)
        for name in ("log.csv", "log.parquet"):
            path = write_criteo(folder / name, options.rows, every_id=True)
            times = alternate({model: partial(prepared, path, model) for model in versions}, options.rounds)
            show(f"preparing {options.rows:,} rows of {name}, s", *times.values())
    if "live" in options.only:
        for name, files, common, keys in timed_logs(options.sets, ["kuairand"]):
            one_epoch(name, list(map(parquet.read_table, files[:2])), common | keys)
        keys = {"label": "click", "time": "time", "user": "user_id", "item": "item_id"}
        one_epoch(f"{options.events:,} generated events", [live_table(options.events)], keys)
    if "whole" not in options.only:
        return
    for name in options.tables:
        measure(name, parts(options.sets / name), {"label": "label"})
    for name, files, common, keys in timed_logs(options.sets, options.logs):
        measure(name, files, common | keys)
        rows = pd.read_parquet(files[1])
        context = json.loads(rows.drop(columns=keys["item"]).iloc[-1].to_json(date_format="iso"))
        items = pd.read_parquet(files[0])[keys["item"]].unique()[-CANDIDATES:].tolist()
        body = {"context": context, "candidates": [{keys["item"]: item} for item in items]}
        with ExitStack() as servers:
            ports = [
                servers.enter_context(served(model, "--events", f"{model}-{name}.sqlite", PYTHONPATH=source))[
                    1
                ]
                for model, source in versions.items()
            ]
            times = alternate({port: poster(port, "/rank", body) for port in ports}, 5)
        show(f"{name}: `/rank` of {CANDIDATES} ids, ms", *times.values())


if __name__ == "__main__":
    in_scratch(main)
