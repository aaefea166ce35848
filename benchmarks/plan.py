"""The peak memory that `plan` predicts, beside the peak resident size of `train`."""

import numpy as np
import tables
from harness import arguments, heading, in_scratch, lowcross, row
from logs import CRITEO_SHAPE, wide_table, write_criteo
from pyarrow import csv, parquet


def main(folder):
    arguments(__doc__)
    log = write_criteo(folder / "log.csv", 450_000, every_id=True)
    small, wide = folder / "small.csv", folder / "wide.parquet"
    tables.census(10_000, np.random.default_rng(0)).to_csv(small, index=False)
    parquet.write_table(wide_table(30_000, 1500), wide)
    wider = folder / "wide.csv"
    csv.write_csv(wide_table(30_000, 2000), wider)
    jobs = {
        "10,000 mixed rows": [small],
        "450,000 Criteo-like rows": [log],
        "the same, 1.2M embeddings of 64": [log, *CRITEO_SHAPE, "--min-count", 1, "--embedding-size", 64],
        "1,500 numbers, full rank, batch 8,192": [wide, "--model", "full", "--batch-size", 8192],
        "30,000 rows of 2,000 numbers, from CSV": [wider],
    }
    heading("job", "planned MB", "measured MB", "error", "seconds")
    for name, words in jobs.items():
        words += ["--label", "label", "--epochs", 1, "--device", "cpu"]
        run = lowcross("train", *words, "--out", folder / "model", "--overwrite")
        planned, measured = run["peak_bytes"], run["resident"]
        row(
            name,
            f"{planned / 1e6:,.0f}",
            f"{measured / 1e6:,.0f}",
            f"{planned / measured - 1:+.0%}",
            f"{run['wall']:.0f}",
        )


if __name__ == "__main__":
    in_scratch(main)
