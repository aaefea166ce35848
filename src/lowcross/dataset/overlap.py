"""Notices that a log repeats rows which an earlier model has counted.

Single rows repeat by chance, and a run of varied rows in the same order does not. A model keeps the hashes
of a few such runs as fingerprints. Rows that come back in another order go unnoticed.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lowcross.features.index import text_keys
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk

RUN, LEAST_VARIED = 12, 8  # rows in a run, and how many of them must differ
KEPT_OF_ONE, KEPT_OF_ALL = 64, 2048  # fingerprints kept of one log, and of all logs
_COLUMNS = 12


class Overlap:
    """Takes the chunks of one log, and the `fingerprints` of the logs before it."""

    def __init__(self, columns: Sequence[str], earlier: Sequence[int]) -> None:
        self.columns, self.earlier = columns[:: -(-len(columns) // _COLUMNS)], list(earlier)
        self.found, self._lowest = False, np.empty(0, np.int64)

    def add(self, chunk: Chunk, labels: np.ndarray, counted: np.ndarray) -> None:
        """Take rows in their order. A run is kept only if it begins and ends with `counted` rows."""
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
        lowest = lowest[np.argsort(hashes[lowest])[: 4 * KEPT_OF_ONE]]
        varied = (np.diff(np.sort(runs[lowest]), axis=1) != 0).sum(axis=1) + 1 >= LEAST_VARIED
        self._lowest = np.union1d(self._lowest, hashes[lowest[varied]])[:KEPT_OF_ONE]

    @property
    def fingerprints(self) -> list[int]:
        """The fingerprints of all counted rows, newest last. After an overlap, only this log counts."""
        return [*([] if self.found else self.earlier), *self._lowest.tolist()][-KEPT_OF_ALL:]
