"""Reads a few rows of Python objects quickly, as a request or a notebook hands them over.

Converting a column to Arrow has a fixed cost, which is most of the time that one row takes to score.
So the columns stay Python lists, and several are converted in one call when their cells are plain.
"""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np
import pyarrow as pa

from lowcross.tables.chunk import Chunk
from lowcross.tables.frames import FRAME_NAME
from lowcross.tables.layouts import plain
from lowcross.tables.objects import NOT_CONVERTIBLE, converting, to_arrow

MOST_CELLS = 30_000  # past this, converting column by column is as quick


class RecordChunk(Chunk):
    """A chunk whose columns are lists of cells, but for those that were joined to it."""

    def __getitem__(self, name: str) -> pa.Array:
        if isinstance(self.columns[name], pa.Array):
            return self.columns[name]
        with converting(self.origin):
            return plain(to_arrow(self.columns[name]))

    def _stacked(self, names: Iterable[str]) -> list[Any]:
        return [cell for name in names for cell in self.columns[name]]

    def _converted(self, names: Iterable[str]) -> bool:
        return any(type(self.columns[name]) is not list for name in names)

    def stacked_numbers(self, blank_words: Mapping[str, Sequence[str]]) -> np.ndarray:
        if self._converted(blank_words):
            return super().stacked_numbers(blank_words)
        try:
            numbers = pa.array(self._stacked(blank_words), pa.float64(), from_pandas=True)
        except NOT_CONVERTIBLE:
            return super().stacked_numbers(blank_words)
        return np.asarray(numbers.to_numpy(zero_copy_only=False)).reshape(len(blank_words), len(self))

    def stacked_text(self, names: Sequence[str]) -> pa.Array:
        if self._converted(names):
            return super().stacked_text(names)
        ids = self._stacked(names)
        types = set(map(type, ids))
        if not types <= {str, int, float, type(None)}:
            return super().stacked_text(names)
        try:
            if types <= {int, type(None)}:
                return pa.array(ids, pa.int64()).cast(pa.string())
            if int in types:
                ids = [str(cell) if type(cell) is int else cell for cell in ids]
            return pa.array(ids, pa.string(), from_pandas=True)
        except NOT_CONVERTIBLE:
            return super().stacked_text(names)


def small_chunk(data: Any, names: Sequence[str], unless: Sequence[str] = ()) -> RecordChunk | None:
    """The named columns of a small list of dicts or pandas frame. For other data, use a `Source`.

    So too for data that has one of the columns named in `unless`.
    """
    try:
        if type(data) is list and 0 < len(data) * len(names) <= MOST_CELLS and set(map(type, data)) == {dict}:
            columns = {name: [row[name] for row in data] for name in names}
            given = set().union(*data) if unless else set()
        elif (
            hasattr(data, "iloc")
            and data.ndim == 2
            and 0 < data.size <= MOST_CELLS
            and data.columns.is_unique
        ):
            every = dict(zip(data.columns.tolist(), data.to_numpy(object).T.tolist(), strict=True))
            columns, given = {name: every[name] for name in names}, set(every)
            if any(kind.__name__ == "Interval" for kind in set(map(type, chain(*columns.values())))):
                return None  # Beside a blank, pandas has just turned (0, 2] into (0.0, 2.0].
        else:
            return None
    except KeyError:  # a source finds the column in another letter case, or names it as missing
        return None
    if unless and {str(name).casefold() for name in given} & {name.casefold() for name in unless}:
        return None
    return RecordChunk(columns, FRAME_NAME, np.arange(1, len(data) + 1))
