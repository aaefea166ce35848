"""This checkout beside another commit: preparing rows, the training step, and scoring.

Both run in this environment, on generated Criteo-like rows, and each scores with the model that it trained.
"""

import json
import sys
from functools import partial
from pathlib import Path

from harness import LOWCROSS, alternate, arguments, heading, in_scratch, output, ratio, row, seconds, spread
from logs import CRITEO_SHAPE, write_criteo

ROOT = Path(__file__).parents[1]
IN_PROCESS = """
import sys, timeit, lowcross, pyarrow.csv
model, rows = lowcross.load(sys.argv[1]), pyarrow.csv.read_csv(sys.argv[2])[: int(sys.argv[3])].to_pylist()
print(min(timeit.repeat(lambda: model.predict(rows), number=20, repeat=10)) / 20)
"""


class Version:
    """Runs the source in one folder."""

    def __init__(self, source, model):
        self.run, self.model = partial(output, PYTHONPATH=str(source)), model

    def train(self, data, valid, *flags):
        words = ["train", data, "--valid", valid, "--label", "label", "--out", self.model, "--overwrite"]
        return json.loads(self.run(*LOWCROSS, *words, "--epochs", 1, "--json", *flags))

    def predict_file(self, data):
        out = self.model.with_suffix(".csv")
        return seconds(lambda: self.run(*LOWCROSS, "predict", self.model, data, "--out", out))

    def predict_rows(self, data, rows):
        return float(self.run(sys.executable, "-c", IN_PROCESS, self.model, data, rows))


def main(folder):
    options = arguments(__doc__, commit="c56cbcb", rounds=3, rows=300_000)
    output("git", "-C", ROOT, "archive", "--output", folder / "source.tar", options.commit, "src")
    output("tar", "-xf", folder / "source.tar", "-C", folder)
    versions = [Version(ROOT / "src", folder / "ours"), Version(folder / "src", folder / "theirs")]
    data, few = write_criteo(folder / "log.csv", options.rows), write_criteo(folder / "few.csv", 1000)

    def measure(work):
        return alternate({version: partial(work, version) for version in versions}, options.rounds).values()

    def show(name, ours, theirs, form=".2f"):
        row(name, spread(ours, form), spread(theirs, form), ratio(theirs, ours))

    for version in versions:  # This compiles the kernels.
        version.train(few, few, *CRITEO_SHAPE)
    heading("", "this checkout", options.commit, "as fast")
    steps = measure(lambda version: 1e6 / version.train(data, few, *CRITEO_SHAPE)["rows_per_second"])
    show("training on the Criteo shape, µs a row", *steps)
    runs = list(measure(lambda version: version.train(data, few)))
    show("training by default, µs a row", *([1e6 / run["rows_per_second"] for run in side] for side in runs))
    prepared = ([run["seconds"]["fitting"] + run["seconds"]["encoding"] for run in side] for side in runs)
    show(f"fitting and encoding {options.rows:,} rows, s", *prepared)
    for rows in (1, 500):
        times = measure(lambda version, rows=rows: 1e3 * version.predict_rows(few, rows))
        show(f"scoring a list of {rows} dicts, ms", *times)
    show(f"`predict` on {options.rows:,} rows, s", *measure(lambda version: version.predict_file(data)))
    show("`predict` on 1,000 rows, s", *measure(lambda version: version.predict_file(few)))
    importing = [seconds(partial(output, sys.executable, "-c", "import torch")) for _ in range(3)]
    print(f"\nImporting PyTorch alone takes {spread(importing, '.2f')} seconds.")


if __name__ == "__main__":
    in_scratch(main)
