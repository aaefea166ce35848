"""Compares the rows of requests that lie in several batches, ahead of the pass that scores or encodes them.

In most logs those are the few requests that a batch's end cuts in two. In a shuffled log they are nearly all,
so their rows wait on disk, and are compared one group of requests at a time.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lowcross.arrays import unique
from lowcross.features.comparison import ALONE, Comparison
from lowcross.features.index import KeyIndex
from lowcross.features.kinds.live import as_cells, as_matrix
from lowcross.pipeline.batch import Batch
from lowcross.tables.spool import Spool

GROUP_ROWS = 1 << 17


class Spanning(NamedTuple):
    """The rows of such requests, and what the comparison gives each."""

    places: np.ndarray  # in the log, rising
    inputs: np.ndarray

    def of(self, batch: Batch) -> tuple[np.ndarray, np.ndarray]:
        """Which rows of a batch are among them, and their inputs."""
        numbers = np.searchsorted(self.places, batch.places).clip(max=len(self.places) - 1)
        among = self.places[numbers] == batch.places
        return among, self.inputs[numbers[among]]


def compare_spanning(
    comparison: Comparison,
    batches: Callable[[], Iterator[Batch]],
    encode: Callable[[Batch], np.ndarray],
    scratch: Path | None = None,
) -> Spanning | None:
    """`encode` gives the compared values of a raw batch."""
    keys = np.sort(np.concatenate([[ALONE], *(unique(batch.requests) for batch in batches())]))
    keys = unique(keys[1:][(keys[1:] == keys[:-1]) & (keys[1:] != ALONE)])
    if not len(keys):
        return None
    index, spool, places = KeyIndex(keys, np.ones(len(keys), np.int64)), Spool(scratch), list[np.ndarray]()
    count = 0
    for batch in batches():
        if len(batch := batch.select(index.find(batch.requests) > 0)):
            values, order = encode(batch), np.argsort(batch.requests, kind="stable")
            columns = [batch.requests[order], count + order, as_cells(values[order])]
            spool.append(pa.record_batch(columns, ["request", "number", "values"]))
            places.append(batch.places)
            count += len(batch)
    with TemporaryFile(dir=scratch) as file:
        inputs = np.memmap(file, np.float32, "w+", shape=(count, comparison.width))
    for group in np.array_split(keys, min(count // GROUP_ROWS + 1, len(keys))):
        rows = pa.Table.from_batches([_between(run, group[0], group[-1]) for run in spool])
        requests, numbers = (rows[name].to_numpy() for name in ("request", "number"))
        inputs[numbers] = comparison.inputs(as_matrix(rows["values"].combine_chunks()), requests)
    return Spanning(np.concatenate(places), inputs)


def _between(run: pa.RecordBatch, first: int, last: int) -> pa.RecordBatch:
    requests = run["request"].to_numpy()
    return run[requests.searchsorted(first, "left") : requests.searchsorted(last, "right")]
