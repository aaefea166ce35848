"""Scores Parquet files in Ray Data's `map_batches`.

Run it with `python examples/ray_scoring.py MODEL DATA OUT`. Every worker needs lowcross, and the model's
folder under the same absolute path.
"""

import sys

import pyarrow as pa
import ray

import lowcross

ROWS = 200_000  # in a partition


class Scorer:
    """Each actor loads the model once."""

    def __init__(self, folder: str) -> None:
        self.model = lowcross.load(folder, threads=1)  # Ray gives an actor one core.

    def __call__(self, rows: pa.Table) -> pa.Table:
        return rows.append_column("probability", [self.model.predict(rows)])


def scored(rows: ray.data.Dataset, folder: str) -> ray.data.Dataset:
    """The dataset with the column `probability`."""
    request = lowcross.load(folder).report["split"]["request"]
    if request:  # A row's score depends on the others of its request.
        rows = rows.repartition(rows.count() // ROWS + 1, keys=[request])
    # Without a batch size, a batch is a whole block, so no request is cut.
    return rows.map_batches(
        Scorer, fn_constructor_args=[folder], batch_size=None, batch_format="pyarrow", num_cpus=1
    )


if __name__ == "__main__":
    folder, data, out = sys.argv[1:]
    scored(ray.data.read_parquet(data), folder).write_parquet(out)
