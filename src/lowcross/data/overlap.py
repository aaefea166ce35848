"""Noticing that a log repeats rows which an earlier model has counted.

Single rows repeat by chance, and a run of varied rows in the same order does not. A model keeps the hashes
of a few such runs. Rows that come back in another order go unnoticed.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lowcross.data import cells
from lowcross.data.index import text_keys
from lowcross.data.source import Chunk

RUN, LEAST_VARIED = 12, 8  # rows in a run, and how many of them must differ
MARKS, MOST_MARKS = 64, 2048  # hashes kept of one log, and of all logs, the newest last
_COLUMNS = 12


class Overlap:
    """Takes the chunks of one log, and the `marks` of the logs before it."""

    def __init__(self, columns: Sequence[str], earlier: Sequence[int]) -> None:
        self.columns, self.earlier = columns[:: -(-len(columns) // _COLUMNS)], list(earlier)
        self.found, self._lowest = False, np.empty(0, np.int64)

    def add(self, chunk: Chunk, labels: np.ndarray, counted: np.ndarray) -> None:
        """Take rows in their order. Only runs that begin and end with `counted` rows can become marks."""
        if len(chunk) < RUN:
            return
        rows = labels.astype(np.int64)
        for name in self.columns:
            if not cells.is_list(chunk[name]):
                rows = rows * 1_000_003 + text_keys(cells.text(chunk[name]))
        runs = sliding_window_view(rows, RUN)
        hashes = runs @ (31 ** np.arange(RUN)) * 0x5851F42D4C957F2D >> 12  # which JSON holds exactly
        self.found |= bool(np.isin(hashes, self.earlier).any())
        lowest = np.flatnonzero(counted[: len(runs)] & counted[RUN - 1 :])
        lowest = lowest[np.argsort(hashes[lowest])[: 4 * MARKS]]
        varied = (np.diff(np.sort(runs[lowest]), axis=1) != 0).sum(axis=1) + 1 >= LEAST_VARIED
        self._lowest = np.union1d(self._lowest, hashes[lowest[varied]])[:MARKS]

    @property
    def marks(self) -> list[int]:
        """Those of all that is counted. If an overlap was found, counting starts again from this log."""
        return [*([] if self.found else self.earlier), *self._lowest.tolist()][-MOST_MARKS:]
