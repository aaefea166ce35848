"""A chunk is some rows of one file or frame. It knows their origin, so an error can name its cell."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.errors import InputError, listing
from lowcross.tables import cells
from lowcross.tables.layouts import lists_like
from lowcross.tables.memo import Entries, Key, Memo, one_each

CHUNK_CELLS = 1 << 21

Result = TypeVar("Result")


def chunk_rows(columns: int) -> int:
    """How many rows of this many columns are read at a time."""
    return min(max(CHUNK_CELLS // max(columns, 1), 1024), 1 << 16)


def folded(name: str) -> str:
    """A column's name in the form in which names are compared: trimmed, and without letter case."""
    return name.strip().casefold()


def positional_names(count: int) -> list[str]:
    """The names of columns that have none."""
    return [f"column{index}" for index in range(count)]


@dataclass(frozen=True, eq=False)
class Taken:
    """Stands in a chunk for the columns that repeat the rows of a side table, or a request's context.

    What a stage makes of such cells, it works out once for each row of the `source`.
    """

    source: "Chunk"
    places: np.ndarray  # in the source, or -1 for blanks

    def __getitem__(self, rows: np.ndarray | slice) -> "Taken":
        return replace(self, places=self.places[rows])

    def cells(self, name: str) -> pa.Array:
        """One of the columns."""
        return self.source[name].take(pa.array(self.places, mask=self.places < 0))

    def chunk(self, names: Sequence[str]) -> "Chunk":
        """Some of the columns, whose errors name the source's rows."""
        lines = replace(self.source, columns={}).take(self.places % len(self.source))
        return replace(lines, columns={name: self.cells(name) for name in names})

    def entries(self, key: Key, names: Sequence[str], compute: Callable[["Chunk"], Entries]) -> Entries:
        """What `compute` makes of these columns. It must treat each row by itself."""
        source = self.source
        if len(source) == 1 and not self.places.any():  # A context is not met again.
            spans, arrays = compute(source)
            return spans.take(self.places, axis=0), arrays
        return source.memo.entries(key, self.places, lambda rows: compute(Taken(source, rows).chunk(names)))


class Coded(Taken):
    """Stands for one column of a spool. Its `source` holds the distinct cells, which belong to no row."""

    def cells(self, name: str) -> pa.Array:
        return self.source[name].take(self.places)

    def entries(self, key: Key, names: Sequence[str], compute: Callable[["Chunk"], Entries]) -> Entries:
        spans, arrays = compute(self.source)
        return spans.take(self.places, axis=0), arrays


@dataclass(frozen=True)
class Chunk:
    """Named columns of equal length. Indexing gives one as an Arrow array."""

    columns: Mapping[str, Any]
    origin: str
    rows: np.ndarray  # each row's number in its origin, from 1, not counting a header
    decimal_comma: bool = False
    origins: pa.Array | None = field(default=None, kw_only=True)  # of each row, if they have several
    # For each column that was joined to these rows, the table that it came from.
    joined_from: Mapping[str, "Chunk"] = field(default_factory=dict, kw_only=True)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, name: str) -> pa.Array:
        column = self.columns[name]
        return column.cells(name) if isinstance(column, Taken) else column

    def taken(self, name: str) -> Taken | None:
        """Where a column's cells come from, if they repeat another chunk's."""
        return column if isinstance(column := self.columns[name], Taken) else None

    def entries(self, key: Key, names: Sequence[str], compute: Callable[["Chunk"], Entries]) -> Entries:
        """What `compute` makes of some columns, which are all its own or all taken from one source."""
        if not (taken := self.taken(names[0])):
            return compute(self)
        with suppress(InputError):  # The rows themselves tell whether a cell is bad, and where it is.
            if not isinstance(taken, Coded) or len(taken.source) < len(self):
                return taken.entries(key, names, compute)
        return compute(replace(self, columns={name: self[name] for name in names}))

    def coded(self, name: str, distinct: pa.Array, places: np.ndarray) -> Coded:
        """What stands for a column of these rows, from its distinct cells and each row's place in those."""
        source = Chunk({name: distinct}, self.origin, np.zeros(len(distinct), np.int8), self.decimal_comma)
        return Coded(source, places)

    def cached(self, key: Key, name: str, compute: Callable[[], Result]) -> Result:
        """What `compute` makes of a column. A small chunk keeps it, since each call has a fixed cost."""
        return compute()

    def ids(self, name: str) -> pa.Array:
        """A column of single values, in any type that spells them as the column does."""
        return self.single(name)

    def per_cell(self, key: Key, name: str, compute: Callable[["Chunk"], np.ndarray]) -> np.ndarray:
        """An array with an entry for each cell of a column. For taken cells, it is worked out once."""
        if not self.taken(name):
            return compute(self)
        spans, (array,) = self.entries((*key, name), [name], lambda rows: one_each(compute(rows)))
        return array.take(spans[:, 0], axis=0)

    @cached_property
    def memo(self) -> Memo:
        """For the chunks that take its rows. One row more stands for blanks."""
        return Memo(len(self) + 1)

    def select(self, keep: np.ndarray) -> "Chunk":
        """The rows where `keep` is true."""
        return self if keep.all() else self.take(np.flatnonzero(keep))

    def take(self, places: np.ndarray) -> "Chunk":
        """The rows at these places."""
        indices = pa.array(places, pa.int64())
        moved = cache(lambda taken: taken[places])  # The columns of one source go on sharing one.
        return Chunk(
            {
                name: moved(x) if (x := self.taken(name)) else self[name].take(indices)
                for name in self.columns
            },
            self.origin,
            self.rows[places],
            self.decimal_comma,
            origins=None if self.origins is None else self.origins.take(indices),
            joined_from=self.joined_from,
        )

    def sliced(self, rows: slice) -> "Chunk":
        """Some successive rows of a raw chunk, without a copy."""
        moved = cache(lambda taken: taken[rows])
        columns = {name: moved(x) if isinstance(x, Taken) else x[rows] for name, x in self.columns.items()}
        return replace(self, columns=columns, rows=self.rows[rows])

    def place(self, index: int) -> str:
        """Where a row is, as an error says it."""
        return f"{self.origin if self.origins is None else self.origins[int(index)]}, row {self.rows[index]}"

    def error(self, name: str, index: int, problem: str) -> InputError:
        """An error about one cell. It names the side table that gave the cell, if one did."""
        value = self[name][int(index)].as_py()
        if value is not None and name in self.joined_from:
            table = self.joined_from[name]
            with suppress(ValueError):  # The row has brought a cell of its own.
                return table.error(name, table[name].to_pylist().index(value), problem)
        shown = "a blank" if value is None else listing([value])
        return InputError(f"{self.place(index)}, column {name!r}: {shown} {problem}")

    def single(self, name: str) -> pa.Array:
        """A column that must hold one value a cell."""
        values = self[name]
        if pa.types.is_nested(values.type) and len(values):
            first = int(cells.mask(values.is_valid()).argmax())
            raise self.error(
                name, first, "is not a single value. Give one value a cell, or --drop the column."
            )
        return values

    def listed(self, name: str) -> pa.Array:
        """A column that must hold lists of single values, or text."""
        values = self[name]
        if cells.is_list(values) and cells.is_usable(values):
            return values
        return self.single(name)

    @cached_property
    def _parsed(self) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        return {}

    def parsed(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """`cells.numbers` of a column, which is worked out once."""
        if name in self._parsed:
            return self._parsed[name]
        if isinstance(taken := self.taken(name), Coded):
            numbers, bad = taken.source.parsed(name)
            bad = np.flatnonzero(np.isin(taken.places, bad)) if len(bad) else bad
            self._parsed[name] = numbers.take(taken.places), bad
        else:
            self._parsed[name] = cells.numbers(self.single(name), self.decimal_comma)
        return self._parsed[name]

    def numbers(self, name: str, remedy: str, blank_words: Sequence[str] = ()) -> np.ndarray:
        """A column as float64, with NaN for a blank and for any of the `blank_words`."""
        values, bad = self.parsed(name)
        if len(bad):
            known = pc.is_in(cells.canonical(self[name].take(bad)), pa.array(blank_words, pa.string()))
            if len(bad := bad[~cells.mask(known)]):
                raise self.error(name, bad[0], f"is not a number. {remedy}")
        return values

    def stacked_numbers(self, blank_words: Mapping[str, Sequence[str]]) -> np.ndarray:
        """Several columns as one (columns, rows) array. The argument maps each name to its blank words."""
        remedy = "Mend it, or leave the cell blank."
        return np.stack([self.numbers(name, remedy, words) for name, words in blank_words.items()])

    def stacked_text(self, names: Sequence[str]) -> pa.Array:
        """The text of several columns as one array, one column after another."""
        return pa.concat_arrays([cells.text(self.single(name)) for name in names])


def concatenate(chunks: Sequence[Chunk], names: Sequence[str], origin: str) -> Chunk:
    """The named columns of several chunks, as one."""

    @cache  # The columns of one source go on sharing one.
    def rejoined(*pieces: Taken) -> Taken:
        return Taken(pieces[0].source, np.concatenate([piece.places for piece in pieces]))

    def column(name: str) -> pa.Array | Taken:
        pieces = [chunk.taken(name) for chunk in chunks]
        if all(type(piece) is Taken and piece.source is pieces[0].source for piece in pieces):  # type: ignore[union-attr]
            return rejoined(*pieces)
        return join_arrays(name, [chunk[name] for chunk in chunks])

    columns = {name: column(name) for name in names}
    rows = np.concatenate([chunk.rows for chunk in chunks])
    files, origins = np.unique([chunk.origin for chunk in chunks], return_inverse=True)
    origins = pa.DictionaryArray.from_arrays(origins.repeat([len(chunk) for chunk in chunks]), files)
    return Chunk(
        columns,
        origin,
        rows,
        any(chunk.decimal_comma for chunk in chunks),
        origins=None if files.tolist() == [origin] else origins,
        joined_from=chunks[0].joined_from,
    )


def join_arrays(name: str, pieces: list[pa.Array]) -> pa.Array:
    """One array from files that may each have typed the column in their own way."""
    if len({piece.type for piece in pieces}) == 1:
        return pa.concat_arrays(pieces)
    if unusable := [piece.type for piece in pieces if not cells.is_usable(piece)]:
        return pa.nulls(sum(map(len, pieces)), unusable[0])  # The column will be dropped for its type.
    filled = [piece for piece in pieces if piece.null_count < len(piece)] or pieces[:1]
    kinds = {piece.type for piece in filled}
    try:
        if len(kinds) == 1:
            alike = pieces
        elif all(map(cells.is_list, filled)):
            alike = [lists_like(p, cells.text(p.flatten())) if cells.is_list(p) else p for p in pieces]
        else:
            alike = [cells.printed(piece) if cells.is_list(piece) else cells.text(piece) for piece in pieces]
    except TypeError:
        raise InputError(
            f"the files give column {name!r} the types {listing(kinds)}. Use one, or --drop it."
        ) from None
    kind = next((piece for piece in alike if piece.null_count < len(piece)), alike[0]).type
    return pa.concat_arrays([piece if piece.type == kind else pa.nulls(len(piece), kind) for piece in alike])
