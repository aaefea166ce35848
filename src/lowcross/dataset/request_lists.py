"""Reads a log that has one row for each request, with a list of items, as one row for each item shown."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.features.index import text_keys
from lowcross.features.sample import name_words
from lowcross.pipeline.requests import REQUEST
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk, chunk_rows, folded
from lowcross.tables.derived import DerivedSource
from lowcross.tables.layouts import lists_like, lists_of
from lowcross.tables.source import Source

_SEPARATORS = "|,;^ "
# Lists that belong to the whole request, although they may be as long as its list of items.
_OF_THE_REQUEST = re.compile(r"hist|recent|before|prev|past|seq|user|query|emb|vec")


def split(column: pa.Array, separator: str) -> pa.Array:
    """Cells as real lists, which keep their blanks. Text is parted by the separator, or is a printed list."""
    if cells.is_list(column):
        return column
    written = cells.canonical(column)
    inside = cells.canonical(pc.utf8_trim(written, cells.LIST_WRAPPERS))
    if pc.any(is_printed := pc.starts_with(written, "[")).as_py():
        # Python and JSON put commas between the values, and NumPy only spaces.
        is_plain = pc.invert(pc.match_substring_regex(written, "['\",]"))
        spaced = pc.replace_substring_regex(inside, r"\s+", separator)
        parted = pc.replace_substring_regex(inside, r",|['\"]\s+['\"]", separator)
        inside = pc.if_else(is_printed, pc.if_else(is_plain, spaced, parted), inside)
    lists = pc.split_pattern_regex(inside, f" *{re.escape(separator)} *")
    return lists_like(lists, pc.utf8_trim(lists.flatten(), cells.LIST_WRAPPERS))


def _lengths(lists: pa.Array) -> np.ndarray:
    return np.asarray(pc.list_value_length(lists).fill_null(0))


def list_separator(column: pa.Array, known: pa.Array) -> str | None:
    """What parts the ids of a column of lists, or None if it holds single ids.

    Text counts as lists if it is in brackets, or if more of its pieces than of its cells are `known` ids.
    """
    if pa.types.is_nested(column.type):
        return _SEPARATORS[0] if cells.is_list(column) and cells.is_usable(column) else None
    written = cells.canonical(column[:2000]).drop_null()
    if pc.all(pc.match_substring_regex(written, r"^\[.*\]$")).as_py():
        return _SEPARATORS[0]
    marks = [mark for mark in _SEPARATORS if pc.any(pc.match_substring(written, mark)).as_py()]

    def hits(mark: str | None) -> int:
        ids = cells.canonical(split(written, mark).flatten()) if mark else written
        return int(cells.mask(pc.is_in(ids, known)).sum())

    return max([None, *marks], key=hits) if marks else None


def parallel_lists(first_rows: Chunk, column: str, separator: str, kept: Collection[str]) -> list[str]:
    """The other columns that have a value for each item, such as positions. Those in `kept` stay lists."""
    lengths, names = _lengths(split(first_rows[column], separator)), []
    for name, values in first_rows.columns.items():
        if name == column or name in kept or not cells.is_usable(values):
            continue
        if cells.is_list(values) or (values.type == pa.string() and lengths.max() > 1):
            theirs = _lengths(split(values, separator))
            filled = theirs > 0
            by_chance = len(set(lengths)) == 1 and _OF_THE_REQUEST.search(name.lower())
            if filled.any() and (theirs == lengths)[filled].mean() > 0.9 and not by_chance:
                names += [name] * bool(cells.is_list(values) or theirs.max() > 1)
    return names


def stem(name: str) -> list[str]:
    """What item_id, items, item_ids and shown_item_list have in common."""
    words = [word.removesuffix("s") for word in name_words(name)]
    return [word for word in words if word not in ("id", "list", "shown", "inview", "clicked")]


@dataclass(frozen=True)
class RequestLists:
    """How a log holds its requests."""

    column: str  # that has the lists
    item: str  # what that column is called once each cell holds one item
    separator: str
    parallel: Sequence[str] = ()
    position: str | None = None  # a column to add, with each item's place in its list, from 1
    numbered: bool = False  # whether to add the column REQUEST

    def expand(self, chunk: Chunk, salt: int = 0) -> Iterator[Chunk]:
        """A row for each item. No request is cut in two, and an error names the request's row."""
        items = split(chunk[self.column], self.separator)
        lengths = _lengths(items)
        parallel = {
            name: self._aligned(chunk, name, lengths)
            for name in chunk.columns
            if folded(name) in map(folded, self.parallel)
        }
        lists = parallel | {self.item: items}
        others = [name for name in chunk.columns if name not in (self.column, *parallel)]
        requests = replace(chunk, columns={name: chunk[name] for name in others})
        pieces = np.cumsum(lengths) // chunk_rows(len(chunk.columns))
        for rows in np.split(np.arange(len(chunk)), np.flatnonzero(np.diff(pieces)) + 1):
            flat, counts = requests.take(rows.repeat(lengths[rows])), lengths[rows]
            columns = {name: values[rows[0] : rows[-1] + 1].flatten() for name, values in lists.items()}
            if self.position:
                columns[self.position] = pa.array(
                    np.arange(len(flat)) - (np.cumsum(counts) - counts).repeat(counts) + 1
                )
            if self.numbered:
                columns[REQUEST] = pa.array(
                    (text_keys(pa.array([f"{salt} {chunk.origin}"])) >> 16) + flat.rows
                )
            if len(flat):
                yield replace(flat, columns={**flat.columns, **columns})

    def _aligned(self, chunk: Chunk, name: str, lengths: np.ndarray) -> pa.Array:
        """Lists of these lengths. An empty one stands for a blank beside each item."""
        lists = split(chunk[name], self.separator)
        theirs = _lengths(lists)
        if len(bad := np.flatnonzero((theirs != lengths) & (theirs > 0))):
            problem = f"has {theirs[bad[0]]} values, and {self.column!r} has {lengths[bad[0]]}."
            raise chunk.error(
                name, bad[0], f"{problem} Give one for each item or, for a list of its own, pass --multi."
            )
        filled = (theirs > 0).repeat(lengths)
        return lists_of(
            lists.flatten().take(pa.array(np.cumsum(filled) - 1, mask=~filled)), pa.array(lengths)
        )


class ExpandedSource(DerivedSource):
    """A log of requests as a log of items shown. The `salt` keeps its requests apart from another log's."""

    def __init__(self, inner: Source, lists: RequestLists, salt: int = 0) -> None:
        position = lists.position if lists.position and not inner.has(lists.position) else None
        self.added = list(filter(None, [position, REQUEST * lists.numbered]))
        super().__init__(inner, self.added, {inner.find(lists.column): lists.item})
        self.lists, self._salt = replace(lists, position=position), salt

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        lists = self.lists
        made = {folded(name): name for name in (lists.item, *self.added)}
        spelled = {name: made.get(folded(name), name) for name in names}
        for chunk in self.inner.chunks([lists.column, *(name for name in names if folded(name) not in made)]):
            for flat in lists.expand(chunk, self._salt):
                yield replace(flat, columns={name: flat[spelling] for name, spelling in spelled.items()})
