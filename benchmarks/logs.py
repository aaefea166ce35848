"""Generated logs that the benchmarks share."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyarrow import csv

NUMBERS, SIZE, RANK, LAYERS, TOWER, DROPOUT, BATCH = 13, 16, 32, 3, (256, 128, 64), 0.3, 1024
# 26 id columns with 1.44M values in all: a few huge, many small, as in Criteo's log.
CARDINALITIES = [400_000, 350_000, 300_000, 200_000, 100_000, 40_000, 15_000, 12_000, 6_000, 5_000, 5_000]
CARDINALITIES += [3_000, 2_000, 1_000, 500, 300, 100, 30, 25, 20, 15, 10, 10, 4, 3, 3]
CRITEO_SHAPE = (
    f"--no-counters --numbers scaled --embedding-size {SIZE} --rank {RANK} --cross-layers {LAYERS}"
    " --norm none"
    f" --tower {','.join(map(str, TOWER))} --dropout {DROPOUT} --batch-size {BATCH}"
).split()


def zipf(random, values, rows):
    """Ranks from 0 to `values`, each about as likely as its reciprocal."""
    return np.minimum((values + 1.0) ** random.random(rows) - 1, values - 1).astype(np.int64)


def criteo_arrays(rows, seed=0, cardinalities=CARDINALITIES, every_id=False):
    """Ids, counts and labels. With `every_id` each id is in some row, so no table is smaller."""
    random = np.random.default_rng(seed)
    ids = np.stack([zipf(random, values, rows) for values in cardinalities], axis=1)
    if every_id:
        for column, values in enumerate(cardinalities):
            ids[random.permutation(rows)[:values], column] = np.arange(values)
    counts = np.floor(random.lognormal(1.5, 1.5, (rows, NUMBERS)))
    effects = np.sin(ids * 12.9898 + np.arange(len(cardinalities)))
    logits = (
        -1.3 + 0.25 * effects.sum(axis=1) + effects[:, -1] * effects[:, -6] + 0.3 * np.log1p(counts[:, 0])
    )
    return ids, counts, (random.logistic(size=rows) < logits).astype(np.int8)


def criteo_table(rows, seed=0, **options):
    """A log with Criteo's columns: the label, 13 counts and 26 ids written as text."""
    ids, counts, labels = criteo_arrays(rows, seed, **options)
    columns = {"label": labels} | {
        f"I{index + 1}": pa.array(c, pa.int64()) for index, c in enumerate(counts.T)
    }
    for index, column in enumerate(ids.T):
        columns[f"C{index + 1}"] = pa.array(column * 2654435761 % 2**32).cast(pa.string())
    return pa.table(columns)


def write_criteo(path, rows, piece=500_000, **options):
    """Write such a log as CSV or Parquet, a piece at a time."""
    tables = (criteo_table(min(piece, rows - start), start, **options) for start in range(0, rows, piece))
    first = next(tables)
    plain = csv.WriteOptions(quoting_style="none")
    as_text = path.suffix == ".csv"
    with (
        csv.CSVWriter(path, first.schema, write_options=plain)
        if as_text
        else pq.ParquetWriter(path, first.schema) as writer
    ):
        writer.write_table(first)
        for table in tables:
            writer.write_table(table)
    return path


def wide_table(rows, columns, seed=0):
    """The label and many numbers. The first twenty count singly, and the next ten in pairs."""
    random = np.random.default_rng(seed)
    numbers = random.standard_normal((columns, rows), np.float32).round(3)
    logits = 0.35 * numbers[:20].sum(axis=0) + 0.7 * (numbers[20:30:2] * numbers[21:30:2]).sum(axis=0)
    labels = (random.logistic(size=rows) < logits).astype(np.int8)
    return pa.table({"label": labels} | {f"x{index}": column for index, column in enumerate(numbers)})


def live_table(rows, seed=0):
    """A week of single showings, so without requests. Items come and go, and users have a favourite topic."""
    random = np.random.default_rng(seed)
    seconds = np.sort(random.uniform(0, 7 * 86400, rows))
    users, items = zipf(random, rows // 20, rows), (seconds // 300).astype(np.int64) - zipf(random, 500, rows)
    logits = -1.5 + 0.7 * np.sin(items * 12.9898) + 0.5 * np.sin(users * 78.233) + (users % 12 == items % 12)
    return pa.table(
        {
            "time": pa.array((1e3 * (1.72e9 + seconds)).astype(np.int64), pa.timestamp("ms")),
            "user_id": users,
            "item_id": items + 500,
            "topic": np.char.add("topic", (items % 12).astype(str)),
            "device": np.array(["phone", "tablet", "desktop"])[users % 3],
            "click": (random.logistic(size=rows) < logits).astype(np.int8),
        }
    )
