"""Notices that a log repeats rows which a model of format 1 has counted. Newer models keep `SeenRows`.

Such a model holds the hashes of a few runs of neighbouring rows, so shuffled rows go unnoticed.
"""

from collections.abc import Sequence

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lowcross.features.index import text_keys
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk

_RUN, _COLUMNS = 12, 12


class Overlap:
    """Takes the chunks of one log in order, and tells whether any of the `fingerprints` was `found`."""

    def __init__(self, columns: Sequence[str], fingerprints: Sequence[int]) -> None:
        self.columns, self.fingerprints = columns[:: -(-len(columns) // _COLUMNS)], fingerprints
        self.found = False

    def add(self, chunk: Chunk, labels: np.ndarray) -> None:
        """Take more rows."""
        if len(chunk) < _RUN:
            return
        rows = labels.astype(np.int64)
        for name in self.columns:
            if not cells.is_list(chunk[name]):
                rows = rows * 1_000_003 + text_keys(cells.text(chunk[name]))
        hashes = sliding_window_view(rows, _RUN) @ (31 ** np.arange(_RUN)) * 0x5851F42D4C957F2D >> 12
        self.found |= bool(np.isin(hashes, self.fingerprints).any())
