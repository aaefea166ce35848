"""Reads a few rows of Python objects quickly, as a request or a notebook hands them over.

Converting a column to Arrow has a fixed cost, which is most of the time that one row takes to score.
So the columns stay as they came, and several are converted in one call when their cells are plain.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from operator import itemgetter
from typing import Any, cast

import numpy as np
import pyarrow as pa

from lowcross.tables import cells
from lowcross.tables.chunk import Chunk, Result, Taken, folded
from lowcross.tables.frames import FRAME_NAME
from lowcross.tables.layouts import plain
from lowcross.tables.memo import Key
from lowcross.tables.objects import NOT_CONVERTIBLE, converting, to_arrow

MOST_CELLS = 30_000  # past this, converting column by column is as quick
_FEW_CELLS = 50  # Python writes so many integers sooner than Arrow starts to.


@dataclass(frozen=True)
class RecordChunk(Chunk):
    """A chunk whose columns may also be lists of cells, NumPy's numbers or pandas' Arrow strings."""

    # Each column with what was made of it, by its identity. A copy with more columns shares this.
    _results: dict[tuple[Any, ...], tuple[Any, Any]] = field(default_factory=dict, kw_only=True, repr=False)

    def cached(self, key: Key, name: str, compute: Callable[[], Result]) -> Result:
        column = self.columns[name]
        if (key := (*key, id(column), name)) not in self._results:
            self._results[key] = column, compute()
        return cast(Result, self._results[key][1])

    def __getitem__(self, name: str) -> pa.Array:
        if isinstance(column := self.columns[name], pa.Array | Taken):
            return super().__getitem__(name)

        def convert() -> pa.Array:
            with converting(self.origin):
                is_chunked = isinstance(column, pa.ChunkedArray)
                return plain(column.combine_chunks() if is_chunked else to_arrow(column))

        return self.cached((to_arrow,), name, convert)

    def per_cell(self, key: Key, name: str, compute: Callable[[Chunk], np.ndarray]) -> np.ndarray:
        return np.asarray(self.cached(key, name, partial(super().per_cell, key, name, compute)))

    def ids(self, name: str) -> pa.Array:
        column = self.columns[name]
        text = (
            self.cached((_plain_text,), name, lambda: _plain_text(column)) if type(column) is list else None
        )
        return self.single(name) if text is None else text

    def _of_kind(self, names: Iterable[str], kind: type) -> list[Any]:
        """The named columns if all are of this kind, and otherwise none."""
        columns = [self.columns[name] for name in names]
        return columns if all(type(column) is kind for column in columns) else []

    def stacked_numbers(self, blank_words: Mapping[str, Sequence[str]]) -> np.ndarray:
        if arrays := self._of_kind(blank_words, np.ndarray):
            return np.array(arrays, np.float64)
        if lists := self._of_kind(blank_words, list):
            with suppress(*NOT_CONVERTIBLE):
                numbers = pa.array(_joined(lists), pa.float64(), from_pandas=True)
                return np.asarray(numbers.to_numpy(zero_copy_only=False)).reshape(len(lists), len(self))
        return super().stacked_numbers(blank_words)

    def stacked_text(self, names: Sequence[str]) -> pa.Array:
        if len(names) == 1:
            return cells.text(self.ids(names[0]))
        if columns := self._of_kind(names, pa.ChunkedArray):
            pieces = [piece for column in columns for piece in column.chunks]
            return pa.concat_arrays(pieces).cast(pa.string())
        if (lists := self._of_kind(names, list)) and (text := _plain_text(_joined(lists))) is not None:
            return text
        return super().stacked_text(names)


def blank_row(names: Iterable[str]) -> RecordChunk:
    """One row that has these columns, all blank."""
    return RecordChunk({name: [None] for name in names}, "a row of blanks", np.ones(1, int))


def _joined(lists: list[list[Any]]) -> list[Any]:
    joined: list[Any] = []
    for column in lists:
        joined += column
    return joined


def _plain_text(ids: list[Any]) -> pa.Array | None:
    """Some ids as text, if each is a string, an integer, a truth value or a blank."""
    types = set(map(type, ids))
    with suppress(*NOT_CONVERTIBLE):
        if types <= {int, type(None)} and len(ids) > _FEW_CELLS:
            return pa.array(ids, pa.int64()).cast(pa.string())
        if types <= {str, int, bool, float, type(None)}:
            if not types.isdisjoint((int, bool)):
                ids = [str(cell).lower() if isinstance(cell, int) else cell for cell in ids]
            return pa.array(ids, pa.string(), from_pandas=True)
    return None


def _frame_columns(frame: Any, names: Sequence[str]) -> dict[str, Any] | None:
    """The named columns of a pandas frame, or None if they need a `Source`'s care."""
    # pandas' public ways to a column make a Series of it, which takes longer than scoring one row does.
    every, columns = dict(zip(frame.columns.tolist(), frame._iter_column_arrays(), strict=True)), {}
    for name in names:
        values = every[name]
        if isinstance(values, np.ndarray) and values.dtype.kind in "bifO":
            columns[name] = values.tolist() if values.dtype.kind in "bO" else values
        elif type(values).__name__ == "ArrowStringArray":
            columns[name] = values.__arrow_array__()
        else:
            return None
    return columns


def small_chunk(data: Any, names: Sequence[str], unless: Sequence[str] = ()) -> RecordChunk | None:
    """The named columns of a small list of dicts or pandas frame.

    Returns None if the data needs a `Source`: it is of another kind, or has a column named in `unless`.
    """
    columns: dict[str, Any] | None = None
    with suppress(KeyError):  # A source finds the column in another letter case, or names it as missing.
        if type(data) is list and 0 < len(data) * len(names) <= MOST_CELLS and set(map(type, data)) == {dict}:
            # With one name more, `itemgetter` gives a tuple even for a single column.
            values = zip(*map(itemgetter(*names, names[0]), data), strict=True)
            columns = dict(zip(names, map(list, values), strict=False))
            given: Iterable[Any] = set().union(*data) if unless else ()
        elif hasattr(data, "_iter_column_arrays") and 0 < data.size <= MOST_CELLS and data.columns.is_unique:
            columns, given = _frame_columns(data, names), [*data.columns, *data.index.names]
    if columns is None:
        return None
    if unless and {folded(str(name)) for name in given} & set(map(folded, unless)):
        return None
    return RecordChunk(columns, FRAME_NAME, np.arange(1, len(data) + 1))
