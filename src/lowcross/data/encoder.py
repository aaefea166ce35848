"""The fitted encoder: from raw cells to the codes and values that the network reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.data import cells, times
from lowcross.data.counters import Counters
from lowcross.data.index import KeyIndex, number_keys, text_keys, untidy_places
from lowcross.data.roles import FEATURES, Column
from lowcross.data.source import Chunk
from lowcross.errors import InputError
from lowcross.nn.embeddings import Layout

UNKNOWN, EMPTY = 0, -1  # codes; a vocabulary's values count from 1
KNOTS = 33
MAX_SLOTS = 50_000


@dataclass
class Vocabulary:
    """A field's values, most frequent first. A null among them is the blank."""

    values: pa.Array  # strings, or float32 for a number
    counts: np.ndarray
    embedded: int  # this many have an embedding of their own; the rest share the unknown one

    def aliases(self) -> dict[str, int]:
        """For a column of nothing but true and false, the codes of 1 and 0."""
        values = self.values[:4].to_pylist()
        if not set(values) <= {"true", "false", None}:
            return {}
        return {str(int(value == "true")): code for code, value in enumerate(values, 1) if value}

    def keys(self) -> np.ndarray:
        """What the values are looked up by."""
        if self.values.type == pa.string():
            return text_keys(self.values)
        return number_keys(self.values.to_numpy(zero_copy_only=False))


@dataclass
class Field:
    """One input of the network. A column gives one field, or several if it holds times."""

    name: str
    column: str
    kind: str  # id, list, number, or one of `times.PARTS`
    vocabulary: int | None = None  # its place among the encoder's vocabularies
    slots: int = 0  # how many codes a row holds for it
    knots: list[float] = field(default_factory=list)  # a number is scaled by interpolating...
    levels: list[float] = field(default_factory=list)  # ...between these, one at each knot
    median: float = 0.0  # stands in for a blank number
    curve: bool = False  # whether the number also gets a piecewise-linear embedding
    blank_share: float = 0.0  # in the training rows
    unknown_share: float = 0.0  # expected in new rows: the share of values that training saw only once


class Cells(NamedTuple):
    """Rows that have been read, and are yet to be looked up."""

    numbers: np.ndarray  # as `read_numbers` gives them
    ids: pa.Array  # the text of the columns of ids, one column after another
    chunk: Chunk  # for the columns of lists


def read_numbers(chunk: Chunk, fields: Sequence[Field], columns: dict[str, Column]) -> np.ndarray:
    """The numeric and time fields as float32, (fields, rows), with NaN for blanks."""
    found = np.empty((len(fields), len(chunk)), np.float64)
    seconds: dict[str, np.ndarray] = {}
    for index, item in enumerate(fields):
        name = item.column
        if item.kind == "number":
            found[index] = _read_number(chunk, columns[name])
            continue
        if name not in seconds:
            seconds[name], bad = times.seconds(chunk.single(name), columns[name].form)
            if len(bad):
                raise chunk.error(
                    name, bad[0], "is not a time. Write it as 2024-03-01 14:30, or leave it blank."
                )
        found[index] = times.part(seconds[name], item.kind)
    with np.errstate(over="ignore"):
        return found.astype(np.float32)


def _read_number(chunk: Chunk, column: Column) -> np.ndarray:
    values, bad = cells.numbers(chunk.single(column.name), chunk.decimal_comma)
    if len(bad):
        known = pc.is_in(cells.canonical(chunk[column.name].take(bad)), pa.array(column.words, pa.string()))
        if len(bad := bad[~cells.mask(known)]):
            raise chunk.error(column.name, bad[0], "is not a number. Mend it, or leave the cell blank.")
    return values


class Encoder:
    """Turns chunks into `codes`, (rows, slots), and `values`: scaled numbers, counters, curve positions."""

    def __init__(
        self,
        columns: list[Column],
        fields: list[Field],
        vocabularies: list[Vocabulary],
        counters: Counters | None = None,
    ) -> None:
        self.columns = {column.name: column for column in columns}
        self.inputs = [column.name for column in columns if column.role in FEATURES]
        self.fields, self.vocabularies, self.counters = fields, vocabularies, counters
        self.embedded = [item for item in fields if item.slots or item.curve]
        self.numbers = [item for item in fields if item.kind not in ("id", "list")]
        self.scaled = [item for item in self.numbers if item.knots]
        self.curves = [item for item in self.scaled if item.curve]
        starts = np.cumsum([0, *(item.slots for item in self.embedded)]).tolist()
        self.first_slot = {item.name: start for item, start in zip(self.embedded, starts, strict=False)}
        self._is_number = np.array([item.kind not in ("id", "list") for item in fields])
        self._id_slots = self._slots([item for item in fields if item.kind in ("id", "list")])
        self.id_columns = [item.column for item in fields if item.kind == "id"]
        self._lists = [item for item in fields if item.kind == "list"]
        self._text_slots = self._slots([item for item in fields if item.kind == "id"])
        self._number_slots = self._slots([item for item in self.numbers if item.slots])
        if starts[-1] > MAX_SLOTS:
            raise InputError(
                f"a row would hold {starts[-1]:,} ids; the limit is {MAX_SLOTS:,}. Lower --max-length."
            )
        self._index_vocabularies()
        # Scaled values, then curve positions, come from one interpolation over rows of `read_numbers`.
        place = {item.name: index for index, item in enumerate(self.numbers)}
        self._interpolated = np.array([place[item.name] for item in self.scaled + self.curves], int)
        self._looked_up = np.array([place[item.name] for item in self.numbers if item.slots], int)
        levels = [item.levels for item in self.scaled] + [range(len(item.knots)) for item in self.curves]
        self._knots = _padded([item.knots for item in self.scaled + self.curves])
        self._levels = _padded(levels)
        blanks = [
            np.interp(item.median, item.knots, level)
            for item, level in zip(self.scaled + self.curves, levels, strict=True)
        ]
        self._blanks = np.array(blanks, np.float32)

    def _slots(self, fields: list[Field]) -> np.ndarray:
        return np.array([self.first_slot[item.name] for item in fields], int)

    def _index_vocabularies(self) -> None:
        # One index serves all vocabularies: each one's keys are set apart by a random salt.
        salts = np.random.default_rng(0).integers(2**63, size=len(self.vocabularies))
        keys = [item.keys() ^ salt for item, salt in zip(self.vocabularies, salts, strict=True)]
        codes = [np.arange(1, len(item) + 1) for item in keys]
        for item, salt in zip(self.vocabularies, salts, strict=True):
            if aliases := item.aliases():
                keys.append(text_keys(pa.array(list(aliases))) ^ salt)
                codes.append(np.array(list(aliases.values())))
        self._index = KeyIndex(*(np.concatenate([np.empty(0, np.int64), *parts]) for parts in (keys, codes)))
        owner = np.array([item.vocabulary for item in self.embedded for _ in range(item.slots)], int)
        sizes = np.array([1 + item.embedded for item in self.vocabularies], np.int32)
        self.first_row = np.cumsum(sizes, dtype=np.int32) - sizes
        self.table_rows = max(int(sizes.sum()), 1)
        self._salts, self._limits, self.unknown_rows = salts[owner], sizes[owner], self.first_row[owner]
        self._owners, self._blank_codes = owner, self._index.find(self._salts)

    def vocabulary_at(self, slot: int) -> Vocabulary:
        """The vocabulary whose codes a slot holds."""
        return self.vocabularies[int(self._owners[slot])]

    @property
    def counter_columns(self) -> slice:
        """Where the counters' features lie in `values`."""
        return slice(len(self.scaled), len(self.scaled) + (self.counters.width if self.counters else 0))

    @property
    def layout(self) -> Layout:
        """The sizes that a network needs to know."""
        curves = tuple(index for index, item in enumerate(self.embedded) if item.curve)
        slots = tuple(item.slots for item in self.embedded)
        return Layout(self.counter_columns.stop, len(self.scaled), slots, curves, KNOTS, self.table_rows)

    def encode(
        self, rows: Chunk | Cells, count: bool = True, absent: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Codes and values. Without `count`, the counters' features are left at zero.

        To `absent` is added, for each field, the number of rows in which it is blank or unknown.
        """
        from lowcross.kernels.cpu import lookup

        read = rows if isinstance(rows, Cells) else self._read(rows)
        numbers, codes = read.numbers, self._codes(*read)
        if absent is not None:
            lacking = ((codes == UNKNOWN) | (codes == self._blank_codes[:, None]))[self._id_slots]
            absent[self._is_number] += np.isnan(numbers).sum(axis=1)
            absent[~self._is_number] += lacking.sum(axis=1)
        codes = np.ascontiguousarray(codes.T)
        levels = lookup.interpolate(numbers[self._interpolated], self._knots, self._levels, self._blanks)
        middle = self.counter_columns
        values = np.zeros((len(codes), middle.stop + len(self.curves)), np.float32)
        values[:, : middle.start] = levels[: middle.start].T
        values[:, middle.stop :] = levels[middle.start :].T
        if self.counters and count:
            values[:, middle] = self.counters.features(codes)
        return codes, values

    def _read(self, chunk: Chunk) -> Cells:
        ids = [cells.text(chunk.single(name)) for name in self.id_columns] or [pa.array([], pa.string())]
        return Cells(read_numbers(chunk, self.numbers, self.columns), pa.concat_arrays(ids), chunk)

    def _codes(self, numbers: np.ndarray, ids: pa.Array, chunk: Chunk) -> np.ndarray:
        """(slots, rows)"""
        codes, slots = np.full((len(self._salts), len(chunk)), EMPTY, np.int32), self._number_slots
        codes[slots] = self._index.find(number_keys(numbers[self._looked_up]) ^ self._salts[slots, None])
        salts = self._salts[self._text_slots].repeat(len(chunk))
        found = self._index.find(text_keys(ids) ^ salts)
        # Most ids are written the usual way, so only unknown ones that tidying might change are retried.
        if len(missed := untidy_places(ids, found)):
            found[missed] = self._index.find(text_keys(cells.canonical(ids.take(missed))) ^ salts[missed])
        codes[self._text_slots] = found.reshape(len(self._text_slots), len(chunk))
        for item in self._lists:
            first, separator = self.first_slot[item.name], self.columns[item.column].form
            values, rows, places = cells.tokens(chunk.listed(item.column), separator, item.slots)
            codes[first] = self._blank_codes[first]  # an empty list is the blank
            codes[first + places, rows] = self._index.find(text_keys(values) ^ self._salts[first])
        return codes

    def is_blank(self, codes: np.ndarray, slot: int) -> np.ndarray:
        """The rows that are known to be blank in a slot."""
        return np.asarray((codes[:, slot] == self._blank_codes[slot]) & (codes[:, slot] != UNKNOWN))

    def ids(self, codes: np.ndarray) -> np.ndarray:
        """The embedding table's row for each code, and EMPTY for an empty slot."""
        from lowcross.kernels.cpu import lookup

        return np.asarray(lookup.table_rows(codes, self._limits, self.unknown_rows))

    def row_counts(self) -> np.ndarray:
        """How often training saw each table row's value; infinite for the rows of unknown values."""
        parts = [[np.inf, *item.counts[: item.embedded].tolist()] for item in self.vocabularies]
        return np.concatenate(parts or [[np.inf]], dtype=np.float32)


def _padded(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """Rows of one length, each padded by repeating its last item."""
    length = max([2, *map(len, rows)])
    padded = [[*row, *[row[-1]] * (length - len(row))] for row in rows]
    return np.array(padded, np.float32).reshape(len(rows), length)
