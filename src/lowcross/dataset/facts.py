"""What is known of each labelled row besides its cells."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lowcross.tables.spool import Spool

_TIME_SAMPLE = 1_000_000


class RowFacts(NamedTuple):
    """The facts of one chunk's rows."""

    requests: np.ndarray
    times: np.ndarray  # in seconds, with NaN for none
    parts: np.ndarray
    folds: np.ndarray
    labels: np.ndarray  # (rows, labels)


class Facts:
    """The facts of a source's chunks, in a spool."""

    def __init__(self, chunks: Iterable[RowFacts], scratch: Path | None) -> None:
        self._spool, self.rows = Spool(scratch), 0
        self.sampled_times, stride = np.empty(0), 1  # an even sample of the times that are not blank
        for *columns, labels in chunks:
            self._spool.append(
                pa.record_batch([*columns, *labels.T], [""] * (len(columns) + labels.shape[1]))
            )
            sampled = columns[1][-self.rows % stride :: stride]
            self.sampled_times = np.concatenate([self.sampled_times, sampled[np.isfinite(sampled)]])
            if len(self.sampled_times) > _TIME_SAMPLE:
                self.sampled_times, stride = self.sampled_times[::2], stride * 2
            self.rows += len(labels)

    def __iter__(self) -> Iterator[RowFacts]:
        for batch in self._spool:
            requests, times, parts, folds, *labels = map(np.array, batch.columns)
            yield RowFacts(requests, times, parts, folds, np.stack(labels, axis=1))
