"""This checkout beside another commit: a first run, small tables, and preparing many rows.

Both run in this environment. SETS holds the small tables; the other rows are generated.
"""

import sys
from functools import partial
from pathlib import Path
from statistics import median

from harness import (
    LOWCROSS,
    alternate,
    arguments,
    heading,
    in_scratch,
    output,
    parts,
    ratio,
    row,
    seconds,
    spread,
)
from logs import write_criteo

ROOT = Path(__file__).parents[1]
SMALL = ["bank", "coupon", "credit", "jobs", "magic"]
# `train` up to its first step, as the command runs it.
PREPARING = """
import sys, lowcross.cli, lowcross.training.job as job
def stop(self, *_, **__):
    print(self.seconds["fitting"] + self.seconds["encoding"], flush=True)
    sys.exit()
job.Job.trainer = stop
lowcross.cli.main(sys.argv[1:])
"""


def main(folder):
    options = arguments(
        __doc__, sets=Path, commit="c56cbcb", rounds=3, rows=2_000_000, formats=["csv", "parquet"]
    )
    output("git", "-C", ROOT, "archive", "--output", folder / "source.tar", options.commit, "src")
    output("tar", "-xf", folder / "source.tar", "-C", folder)
    versions = [
        partial(output, PYTHONPATH=str(source), NUMBA_CACHE_DIR=str(folder / f"kernels-{index}"))
        for index, source in enumerate((ROOT / "src", folder / "src"))
    ]
    flags = ["--label", "label", "--out", folder / "model", "--overwrite"]

    def whole_command(version, name):
        data, valid, _ = parts(options.sets / name)
        return seconds(lambda: version(*LOWCROSS, "train", data, "--valid", valid, *flags))

    def measure(work, rounds=options.rounds):
        return list(alternate({version: partial(work, version) for version in versions}, rounds).values())

    def show(name, ours, theirs):
        row(name, spread(ours, ".1f"), spread(theirs, ".1f"), ratio(theirs, ours))

    heading("seconds", "this checkout", options.commit, "as fast")
    first, small = measure(partial(whole_command, name="jobs"), rounds=1), {}
    for name in SMALL:
        small[name] = measure(partial(whole_command, name=name))
        show(f"the whole command on {name}", *small[name])
    show(
        "what a first run adds",
        *([cold - median(warm)] for (cold,), warm in zip(first, small["jobs"], strict=True)),
    )
    for suffix in options.formats:
        data = write_criteo(folder / f"log.{suffix}", options.rows, every_id=True)
        times = measure(
            lambda version, data=data: float(version(sys.executable, "-c", PREPARING, "train", data, *flags))
        )
        show(f"fitting and encoding {options.rows:,} rows of {suffix}", *times)
        data.unlink()


if __name__ == "__main__":
    in_scratch(main)
