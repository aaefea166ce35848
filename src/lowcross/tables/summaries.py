"""Tells the totals, footers, rules and repeated headers of an export from the rows of its table.

A word such as "Total" only makes a row a suspect, since a brand or a title may be that word too. The row is a
summary if it is also unlike the rows around it.
"""

from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.tables import cells
from lowcross.tables.layouts import plain
from lowcross.tables.summary_words import NOTE, TOTAL

_COMPARED_ROWS = 2000  # A suspect is compared with at most so many other rows.
_ALWAYS = 0.98  # the share of rows from which a column counts as always filled
_FEW = 3  # A word that marks more rows than this may well be one of its column's values.
_DASHES = r"^[-=_*:\x{2013}\x{2014}─]+$"


def has_suspects(batches: Iterable[pa.RecordBatch]) -> bool:
    """Whether any cell could mark a summary. Reading stops at once if no column is text."""
    for batch in batches:
        if not (marks := _suspects(batch)) or np.any(marks):
            return bool(marks)
    return False


def _suspects(batch: pa.RecordBatch) -> list[np.ndarray]:
    """For each column of text, the cells that could mark a summary."""
    return [_is_suspect(x, name) for name in batch.schema.names if _is_text(x := plain(batch[name]))]


def summary_rows(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, str]]:
    """The number of each summary, from 1, with the cell that marks it."""
    before, done = None, 0
    filled: Iterator[pa.RecordBatch] = chain(filter(len, batches), [None])
    for batch, following in pairwise(filled):
        # The last few rows may come alone, and then need the earlier ones to be compared with.
        short = before is not None and before.schema == batch.schema and len(batch) < _COMPARED_ROWS
        rows = pa.Table.from_batches([before, batch] if short else [batch])
        columns = {name: plain(rows[name].combine_chunks()) for name in rows.column_names}
        borrowed = len(rows) - len(batch)
        flat = {n: x for n, x in columns.items() if not pa.types.is_nested(x.type)}
        for row, mark in _summaries(flat, len(rows), following is None or _only_suspects(following)):
            if row >= borrowed:
                yield done + row - borrowed + 1, mark
        before, done = batch, done + len(batch)


def _is_text(column: pa.Array) -> bool:
    kind = column.type
    return bool((kind.value_type if pa.types.is_dictionary(kind) else kind) == pa.string())


def _is_suspect(column: pa.Array, name: str) -> np.ndarray:
    encoded = cells.text(column).dictionary_encode()
    words = pc.utf8_trim_whitespace(encoded.dictionary)
    suspect = pc.or_(pc.match_substring_regex(words, f"{TOTAL}|{NOTE}"), pc.equal(words, name))
    return cells.mask(suspect.take(encoded.indices))


def _only_suspects(batch: pa.RecordBatch) -> bool:
    return len(batch) < _COMPARED_ROWS and bool(np.any(_suspects(batch), axis=0).all())


def _summaries(columns: Mapping[str, pa.Array], rows: int, ends_file: bool) -> Iterator[tuple[int, str]]:
    marked, marks = np.full(rows, -1), np.full(rows, "", object)  # each row's first suspect column and cell
    for index, (name, column) in enumerate(columns.items()):
        if _is_text(column) and len(new := np.flatnonzero(_is_suspect(column, name) & (marked < 0))):
            marked[new], marks[new] = index, pc.utf8_trim_whitespace(cells.text(column.take(new))).to_pylist()
    suspects, others = np.flatnonzero(marked >= 0), np.flatnonzero(marked < 0)
    if not len(suspects) or not len(others):
        return
    at_end, marks = (suspects > others[-1]) & ends_file, marks[suspects]
    compared = others[:: len(others) // _COMPARED_ROWS + 1]
    signs, alone = _signs(columns, suspects, marked[suspects], compared, at_end)
    _, words, counts = np.unique(marks, return_inverse=True, return_counts=True)
    # One sign may be chance. It is enough for a rare word, or for one whose rows mostly show several.
    trusted = (counts <= _FEW) | (np.bincount(words, signs > 1) > counts / 2)
    is_total = (signs > 0) & trusted[words] | (signs > 1) & at_end
    is_note = cells.mask(pc.match_substring_regex(pa.array(marks), NOTE))
    for place in np.flatnonzero(np.where(is_note, alone, is_total)):
        yield int(suspects[place]), marks[place]


def _signs(
    columns: Mapping[str, pa.Array],
    suspects: np.ndarray,
    marked: np.ndarray,
    others: np.ndarray,
    at_end: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """In how many ways each suspect is unlike the other rows, and whether its mark is all that it holds."""
    has_words, has_sums = np.zeros((2, len(suspects)), bool)
    # How many columns are always filled elsewhere, and how many of those a suspect lacks. Names are counted
    # apart, since a total cannot have any. Those before its mark may tell which group it is the total of.
    expected, lacking, expected_names, lacking_names, filled = np.zeros((5, len(suspects)), int)
    for index, (name, column) in enumerate(columns.items()):
        usual, given = (cells.canonical(column.take(rows)) for rows in (others, suspects))
        filled += cells.mask(given.is_valid())
        if pc.all(pc.match_substring_regex(usual, r"\d")).as_py():  # It holds numbers, dates or ids.
            has_words |= cells.mask(pc.match_substring_regex(given, r"^\D+$")) & (at_end | (marked != index))
        numbers, words = cells.numbers(usual, decimal_comma=True)
        if not len(words) and (largest := np.abs(np.nan_to_num(numbers)).max()):
            has_sums |= np.abs(cells.numbers(given, decimal_comma=True)[0]) > 1.5 * largest
        if usual.null_count <= (1 - _ALWAYS) * len(usual) and len(usual.unique()) > 1:
            is_empty = cells.mask(
                pc.or_(pc.match_substring_regex(given, _DASHES), pc.equal(given, name)), True
            )
            is_other, is_name = marked != index, (marked < index) & (len(words) > 0)
            expected, lacking = expected + is_other, lacking + (is_other & is_empty)
            expected_names, lacking_names = expected_names + is_name, lacking_names + (is_name & is_empty)
    lacks_names = (2 * lacking_names > expected_names) & (at_end | has_sums | (lacking > 1))
    signs = np.sum([has_words, has_sums, lacks_names, 2 * lacking > expected], axis=0)
    return signs, (filled == 1) & (expected > 0)
