"""Keeps what was worked out from the rows of a table that never changes, so that each row is read once."""

import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lowcross.arrays import unique

MOST_BYTES = 64 << 20  # of one result. Past this it is forgotten, and fills again with the rows in use.

# Names a result. It is kept for as long as the first member lives, which is whatever computes it.
Key = tuple[Any, *tuple[Hashable, ...]]
# Some arrays of entries, and where each row's entries begin and end in them, as (rows, 2).
Entries = tuple[np.ndarray, Sequence[np.ndarray]]


def spans_of(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    """The first half of some `Entries`."""
    spans = np.empty((len(starts), 2), np.int32)
    spans[:, 0], spans[:, 1] = starts, stops
    return spans


def one_each(*arrays: np.ndarray) -> Entries:
    """Arrays that have one entry for each row."""
    bounds = np.arange(len(arrays[0]) + 1)
    return spans_of(bounds[:-1], bounds[1:]), arrays


class _Result:
    """Entries are only ever added, so readers need no lock."""

    def __init__(self, rows: int) -> None:
        self.spans = np.zeros((rows, 2), np.int32)
        self.is_known = np.zeros(rows, bool)
        self.arrays: list[np.ndarray] = []
        self.nbytes = self._used = 0
        self._lock = threading.Lock()

    def add(self, rows: np.ndarray, spans: np.ndarray, arrays: Sequence[np.ndarray]) -> None:
        with self._lock:
            start, stop = self._used, self._used + len(arrays[0])
            if not self.arrays or stop > len(self.arrays[0]):
                larger = [np.empty((2 * stop, *array.shape[1:]), array.dtype) for array in arrays]
                for new, old in zip(larger, self.arrays, strict=False):
                    new[:start] = old[:start]
                self.arrays = larger
            for kept, array in zip(self.arrays, arrays, strict=True):
                kept[start:stop] = array
            self._used, self.nbytes = stop, self.nbytes + sum(array.nbytes for array in arrays)
            new = ~self.is_known[rows]  # Another thread may have been quicker, and may be reading its own.
            self.spans[rows[new]] = start + spans[new]
            self.is_known[rows] = True


class Memo:
    """The results for a table of so many rows. Several threads may use it, and a copy starts empty."""

    def __init__(self, rows: int) -> None:
        self._rows, self._results = rows, WeakKeyDictionary[Any, dict[Hashable, _Result]]()

    def __reduce__(self) -> tuple[Any, ...]:
        return Memo, (self._rows,)

    def entries(self, key: Key, rows: np.ndarray, compute: Callable[[np.ndarray], Entries]) -> Entries:
        """The entries of some rows. `compute` is given the distinct ones that are new."""
        results, name = self._results.setdefault(key[0], {}), key[1:]
        if (result := results.get(name)) is None or result.nbytes > MOST_BYTES:
            result = results[name] = _Result(self._rows)
        if not (is_known := result.is_known[rows]).all() or not result.arrays:
            new = unique(rows[~is_known])
            result.add(new, *compute(new))
        return result.spans.take(rows, axis=0), result.arrays
