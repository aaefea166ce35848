"""A column with a list of ids in each cell, either as a real list or as text with a separator."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.features.graph_text import MOST_DENSE_VALUES, last_values
from lowcross.features.kinds.base import Column, Feature, Ids
from lowcross.features.kinds.categorical import UNSEEN_EXAMPLES, why_numbers_are_ids
from lowcross.features.sample import LIST_MARKS, ColumnSample
from lowcross.graph import Value
from lowcross.schema.layout import Field
from lowcross.schema.settings import Settings
from lowcross.tables import cells
from lowcross.tables.cells import LIST_WRAPPERS
from lowcross.tables.chunk import Chunk

Tokens = tuple[pa.Array, np.ndarray, np.ndarray]  # some values, the row of each, and its place in that row


@dataclass
class ListFeature(Feature):
    """A cell keeps its last values, and an empty list is the blank."""

    ROLE, POOLED, HOLDS_LISTS = "multi", True, True
    JSON_SCHEMA: ClassVar = {"type": ["array", "string", "null"], "items": {"type": ["string", "integer"]}}

    separator: str = "|"
    long_cells: int = 0  # how many cells of the log had more values than are kept
    other_separators: str = ""  # marks that no value of training held, and that part a text cell too

    @classmethod
    def detect(cls, sample: ColumnSample) -> Column | None:
        name = sample.name
        if sample.holds_lists:
            return cls(name, "lists")
        distinct = sample.distinct[:20_000]
        if not len(distinct) or why_numbers_are_ids(sample):
            return None
        if pc.all(pc.and_(pc.starts_with(distinct, "["), pc.ends_with(distinct, "]"))).as_py():
            return cls(name, "printed lists")
        separator = _separator(sample, distinct)
        is_list = _makes_lists(sample, distinct, separator)
        return cls(name, f"values joined by {separator!r}", separator) if is_list else None

    @classmethod
    def force(cls, sample: ColumnSample, reason: str) -> Self:
        distinct, given = sample.distinct[:20_000], sample.settings.separator
        separator = _separator(sample, distinct)
        if given and separator == " " and not _makes_lists(sample, distinct, separator):
            separator = given  # No sampled cell holds several values, and the spaces are within them.
        return cls(sample.name, reason, separator, forced=True)

    def make_fields(self, sample: ColumnSample) -> list[Field]:
        self.other_separators = "".join(mark for mark in ",;|" if mark not in self.separator)
        return [Field(self.name, self.name, "list", slots=1)]

    @property
    def slots(self) -> int:
        """How many values a cell keeps."""
        return self.fields[0].slots

    def restart(self) -> None:
        self.fields[0].slots, self.long_cells = 1, 0

    def adapt(self, chunk: Chunk, settings: Settings) -> None:
        marks, self.other_separators = self.other_separators, ""
        values, rows, _ = self.tokens(self.column(chunk), settings.max_length + 1)
        self.other_separators = "".join(
            mark for mark in marks if not pc.any(pc.match_substring(values, mark)).as_py()
        )
        lengths = np.bincount(rows, minlength=1)
        self.long_cells += int((lengths > settings.max_length).sum())
        self.fields[0].slots = max(self.slots, min(int(lengths.max()), settings.max_length))

    def remark(self) -> str:
        cut = f"{self.long_cells:,} long cells keep their last {self.slots} (--max-length)"
        return cut if self.long_cells else ""

    def counted(self, chunk: Chunk, repeats: np.ndarray) -> list[tuple[pa.Array, np.ndarray]]:
        values, places = self.read([self], chunk)
        return [(values, np.tile(repeats, self.slots)[places])]

    def column(self, chunk: Chunk) -> pa.Array:
        """Its column, which must be of a type that it can split."""
        return chunk.listed(self.name)

    def tokens(self, listed: pa.Array, most: int) -> Tokens:
        """At most so many values of each cell. Cells that repeat, as an item's do, are split once."""
        if not cells.is_list(listed):
            encoded = cells.text(listed).dictionary_encode(null_encoding="encode")
            distinct, places = encoded.dictionary, encoded.indices.to_numpy()
        elif len(listed) > 1 and listed[1:].equals(listed[:-1]):
            distinct, places = listed[:1], np.zeros(len(listed), int)
        else:
            return self.split(listed, most)
        values, rows, _ = self.split(distinct, most)
        starts = np.searchsorted(rows, np.arange(len(distinct) + 1))
        lengths = np.diff(starts)[places]
        rows = np.repeat(np.arange(len(listed)), lengths)
        slots = np.arange(len(rows)) - (np.cumsum(lengths) - lengths)[rows]
        return values.take(starts[places][rows] + slots), rows, slots

    def split(self, listed: pa.Array, most: int) -> Tokens:
        """The same, for distinct cells."""
        for mark in self.other_separators if listed.type == pa.string() else "":
            listed = pc.replace_substring(listed, mark, self.separator)
        return cells.tokens(listed, self.separator, most)

    @classmethod
    def read(cls, features: Sequence[Self], chunk: Chunk) -> Ids:
        texts, places, first_slot = [], [], 0
        for feature in features:
            values, rows, slots = feature.tokens(feature.column(chunk), feature.slots)
            empty = np.flatnonzero(np.bincount(rows, minlength=len(chunk)) == 0)
            texts += [values, pa.nulls(len(empty), pa.string())]
            places += [(first_slot + slots) * len(chunk) + rows, first_slot * len(chunk) + empty]
            first_slot += feature.slots
        return Ids(pa.concat_arrays(texts), np.concatenate(places))

    def export(self, cells: Value) -> list[Value]:
        return [last_values(cells, [self.separator, *self.other_separators], self.slots, LIST_WRAPPERS)]

    def onnx_cells(self, chunk: Chunk) -> np.ndarray:
        values, rows, _ = self.tokens(self.column(chunk), self.slots)
        for mark in (self.separator, *self.other_separators):  # The file would part a value that holds one.
            values = pc.replace_substring(values, mark, "\ufffd")
        lists = pa.ListArray.from_arrays(np.searchsorted(rows, np.arange(len(chunk) + 1)), values)
        return np.asarray(pc.binary_join(lists, self.separator).to_numpy(zero_copy_only=False))

    def onnx_form(self) -> str:
        return f"string, values joined by {self.separator!r}"

    def examples(self, known: list[Any], random: np.random.Generator) -> list[Any]:
        plain = [
            v for v in known + UNSEEN_EXAMPLES if self.separator not in v and v == v.strip(LIST_WRAPPERS)
        ]
        sizes = [*random.integers(self.slots + 3, size=50), self.slots + MOST_DENSE_VALUES]
        return [self.separator.join(random.choice(plain, size)) for size in sizes]


def _separator(sample: ColumnSample, distinct: pa.Array) -> str:
    """The column's likeliest separator. The mark of --separator counts only in a column that holds it."""
    if pc.any(pc.starts_with(distinct, "[")).as_py() and not sample.settings.separator:
        return "|"
    given = sample.settings.separator or ""
    counts = {
        mark: pc.sum(pc.match_substring(distinct, mark)).as_py() or 0 for mark in [*LIST_MARKS, given] if mark
    }
    likely = [mark for mark in LIST_MARKS if counts[mark] > 0.2 * max(counts.values())]
    usual = sample.separator_among_ids or next(iter(likely), "|")
    if not counts.get(given):
        return usual
    if usual == " " or not counts[usual]:
        return given
    # A wrong mark cuts across the values, and so makes many more kinds of them.
    return min(given, usual, key=lambda mark: len(cells.tokens(distinct, mark, 4096)[0].unique()))


def _makes_lists(sample: ColumnSample, distinct: pa.Array, separator: str) -> bool:
    values, rows, _ = cells.tokens(distinct, separator, sample.settings.max_length)
    lengths, kinds = np.bincount(rows, minlength=1), len(values.unique())
    if lengths.max() > 1 and (separator == sample.separator_among_ids or sample.named_like_list):
        return True
    # Names and phrases hold the usual marks too, but they do not recombine a few words in many ways.
    if separator == "|" or (separator == sample.settings.separator and separator not in ", "):
        return bool((lengths > 1).mean() > 0.05 and kinds < 0.9 * len(values))
    return bool(len(distinct) >= 20 and lengths.std() > 0.5 and len(values) > 4 * kinds)
