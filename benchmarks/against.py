"""This checkout beside another commit: training, scoring and `/rank`.

Both run in this environment. SETS holds the tables, and the logs that are split by time.
"""

import json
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
    served,
    spread,
    timed_logs,
)
from live_speed import poster

ROOT = Path(__file__).parents[1]
CANDIDATES = 500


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

    heading("", "this checkout", options.commit, "as long")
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
