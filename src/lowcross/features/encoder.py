"""The fitted encoder turns raw cells into the codes and values that the network reads."""

from collections.abc import Iterable, Mapping, Sequence
from copy import copy, deepcopy
from dataclasses import replace
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np

from lowcross.errors import InputError
from lowcross.features.comparison import Comparison
from lowcross.features.counters import Counters
from lowcross.features.kinds import KINDS
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.kinds.lists import ListFeature
from lowcross.features.scaling import Scaler
from lowcross.features.vocabulary import Vocabulary, VocabularyIndex
from lowcross.graph import Graph, Value, join
from lowcross.jit import lookup
from lowcross.schema.layout import EMPTY, UNKNOWN, Field, RowLayout
from lowcross.tables.chunk import Chunk, Coded, Taken
from lowcross.tables.memo import Entries, one_each

MAX_SLOTS = 50_000
_MOST_PARTS = 100  # Each request may part the columns in another way between its context and its candidates.


class Encoded(NamedTuple):
    """Encoded rows. `RowLayout` says what the columns of `codes` and `values` hold."""

    codes: np.ndarray  # (rows, slots)
    values: np.ndarray  # (rows, values)
    numbers: np.ndarray  # (fields, rows): the encoder's `numeric_fields` before scaling, NaN for a blank


class _Part(NamedTuple):
    """An encoder of some columns, and where its codes, values and numbers lie among those of all."""

    encoder: "Encoder"
    slots: np.ndarray
    value_columns: np.ndarray
    numbers: np.ndarray


class Encoder:
    """Holds everything that was fitted to the training rows, apart from the network."""

    def __init__(
        self,
        columns: Iterable[Column],
        vocabularies: Sequence[Vocabulary],
        counters: Counters | None = None,
        comparison: Comparison | None = None,
        index: VocabularyIndex | None = None,
    ) -> None:
        self.columns = {column.name: column for column in columns}
        self.vocabularies, self.counters = list(vocabularies), counters
        self.comparison = comparison
        self.index = index or VocabularyIndex(vocabularies)
        self._parts: dict[tuple[str, ...], _Part] = {}
        self.features = {name: c for name, c in self.columns.items() if isinstance(c, Feature)}
        self.inputs = list(self.features)
        self.fields = [item for feature in self.features.values() for item in feature.fields]
        if (slots := sum(item.slots for item in self.fields)) > MAX_SLOTS:
            raise InputError(
                f"a row would hold {slots:,} ids; the limit is {MAX_SLOTS:,}. Lower --max-length."
            )
        # Each vocabulary's part of the embedding table begins with its row for unknown values.
        sizes = np.array([1 + vocabulary.embedded for vocabulary in vocabularies], np.int32)
        self.first_rows = np.cumsum(sizes, dtype=np.int32) - sizes
        self.layout = self._layout(max(int(sizes.sum()), 1))
        scaled = {item.name: place for place, item in enumerate(self.layout.scaled)}
        self.compared_columns = [scaled[name] for name in comparison.fields] if comparison else []
        self._scaler = Scaler(self.layout.scaled, self.layout.curves)
        owners = np.array([item.vocabulary for item in self.layout.slot_fields], int)
        self._salts, self._limits = self.index.salts[owners], sizes[owners]
        self.unknown_rows, self.blank_codes = self.first_rows[owners], self.index.blank_codes[owners]
        self._group_by_kind()

    def _layout(self, table_rows: int) -> RowLayout:
        counters, comparisons = (part.width if part else 0 for part in (self.counters, self.comparison))
        return RowLayout(self.fields, counters, table_rows, comparisons)

    def _group_by_kind(self) -> None:
        """Work out once where each kind's fields go, so that a chunk of any width takes few calls."""
        groups = [[f for f in self.features.values() if f.role == role] for role in KINDS]
        self._number_groups = [group for group in groups if group and group[0].NUMERIC]
        self._id_groups = [
            (group, self._slots(item for feature in group for item in feature.fields))
            for group in groups
            if group and not group[0].NUMERIC
        ]
        self.numeric_fields = [item for group in self._number_groups for f in group for item in f.fields]
        place = {item: index for index, item in enumerate(self.numeric_fields)}
        self._scaled = np.array([place[item] for item in self._scaler.fields], int)
        self._looked_up = np.array([place[item] for item in self.numeric_fields if item.slots], int)
        self._number_slots = self._slots(self.numeric_fields)

    @cached_property
    def places(self) -> dict[str, tuple[list[int], list[int]]]:
        """Each column's places among the codes and among the values of encoded rows."""
        places = {
            name: (
                self._slots(feature.fields).tolist(),
                [column for item in feature.fields for column in self.layout.value_columns(item)],
            )
            for name, feature in self.features.items()
        }
        for place, column in enumerate(2 * self.compared_columns, self.layout.comparison_columns.start):
            places[self.layout.scaled[column].column][1].append(place)
        return places

    def _slots(self, fields: Iterable[Field]) -> np.ndarray:
        return np.array([slot for item in fields for slot in self.layout.slots(item)], int)

    def with_counters(self, counters: Counters | None) -> "Encoder":
        """The same encoder with other counters."""
        other = copy(self)
        other.counters = counters
        other.layout = other._layout(self.layout.table_rows)
        other._parts = {}
        vars(other).pop("places", None)
        return other

    def with_counters_of(self, other: "Encoder", counters: Counters | None) -> "Encoder":
        """This encoder, with counters that were made for another whose lists have other lengths."""
        if counters is None:
            return self
        slots = [self.layout.slots(other.layout.slot_fields[slot])[0] for slot in counters.slots]
        return self.with_counters(replace(counters, slots=np.array(slots, np.int64)))

    def for_scoring(self, max_length: int) -> "Encoder":
        """The encoder that a model keeps. Training's own has no more slots than its rows fill."""
        columns = deepcopy(self.columns)
        lists = [c.fields[0] for c in columns.values() if isinstance(c, ListFeature)]
        if not lists:
            return self
        room = (MAX_SLOTS - len(self.layout.slot_fields)) // len(lists)
        for item in lists:
            item.slots = min(max(item.slots, max_length), item.slots + room)
        return Encoder(columns.values(), self.vocabularies, comparison=self.comparison).with_counters_of(
            self, self.counters
        )

    def vocabulary(self, item: Field) -> Vocabulary:
        """The vocabulary of a field that has one."""
        assert item.vocabulary is not None
        return self.vocabularies[item.vocabulary]

    def numbers(self, chunk: Chunk) -> np.ndarray:
        """The `numeric_fields` before scaling, (fields, rows)."""
        parts = [group[0].read(group, chunk) for group in self._number_groups]
        return np.concatenate(parts or [np.empty((0, len(chunk)), np.float32)])

    def encode(self, chunk: Chunk) -> Encoded:
        """Encode some rows, each as if it stood alone. A row of a side table or a context is encoded once."""
        sources: dict[Taken | None, list[str]] = {}
        for name in self.inputs:
            sources.setdefault(chunk.taken(name), []).append(name)
        encoded = self._assembled(chunk, sources) if any(sources) else self._read(chunk)
        encoded.values[:, self.layout.comparison_columns] = 0
        self.look_up_counters(encoded.codes, encoded.values)
        return encoded

    def _assembled(self, chunk: Chunk, sources: Mapping[Taken | None, list[str]]) -> Encoded:
        values = np.empty((len(chunk), self.layout.value_count), np.float32)
        numbers = np.empty((len(self.numeric_fields), len(chunk)), np.float32)
        # Coded columns come one by one, and each would pass through the memory of all rows.
        order: Literal["C", "F"] = "F" if any(isinstance(taken, Coded) for taken in sources) else "C"
        codes = np.empty((len(chunk), len(self._salts)), np.int32, order)
        for taken, names in sources.items():
            part = self._part(tuple(names))
            spans, arrays = chunk.entries((part.encoder,), names, part.encoder._entries)
            rows = spans[:, 0].astype(np.int64)
            lookup.place_rows(arrays[0], rows, part.slots, codes)
            if len(part.numbers):
                lookup.place_rows(arrays[1].view(np.int32), rows, part.value_columns, values.view(np.int32))
                numbers[part.numbers] = (arrays[2].take(rows, axis=0) if taken else arrays[2]).T
        return Encoded(np.ascontiguousarray(codes), values, numbers)

    def _part(self, names: tuple[str, ...]) -> _Part:
        if (part := self._parts.get(names)) is None:
            encoder = Encoder(map(self.features.__getitem__, names), self.vocabularies, index=self.index)
            columns = np.empty(encoder.layout.value_count, np.int64)
            for item in encoder.fields:
                columns[encoder.layout.value_columns(item)] = self.layout.value_columns(item)
            numbers = np.flatnonzero([item.column in encoder.features for item in self.numeric_fields])
            if len(self._parts) >= _MOST_PARTS:
                self._parts = {}
            part = self._parts[names] = _Part(encoder, self._slots(encoder.fields), columns, numbers)
        return part

    def _entries(self, chunk: Chunk) -> Entries:
        codes, values, numbers = self._read(chunk)
        return one_each(codes, values, numbers.T)

    def _read(self, chunk: Chunk) -> Encoded:
        """The codes and the scaled numbers. The other values are left open."""
        layout, rows = self.layout, len(chunk)
        numbers = self.numbers(chunk)
        by_slot = np.empty((len(self._salts), rows), np.int32)
        number_salts = self._salts[self._number_slots, None]
        by_slot[self._number_slots] = self.index.number_codes(numbers[self._looked_up], number_salts)
        for group, slots in self._id_groups:
            text, places = group[0].read(group, chunk)
            group_codes = np.full(len(slots) * rows, EMPTY, np.int32)
            group_codes[places] = self.index.text_codes(text, self._salts[slots].repeat(rows)[places])
            by_slot[slots] = group_codes.reshape(len(slots), rows)
        codes, values = np.ascontiguousarray(by_slot.T), np.empty((rows, layout.value_count), np.float32)
        self._scaler.fill(numbers, self._scaled, layout.number_columns, values)
        return Encoded(codes, values, numbers)

    def compare(self, values: np.ndarray, requests: np.ndarray) -> None:
        """Write the comparisons within requests into the `values` of whole requests."""
        if self.comparison and requests.any():
            compared = values.take(self.compared_columns, axis=1)
            values[:, self.layout.comparison_columns] = self.comparison.inputs(compared, requests)

    def look_up_counters(self, codes: np.ndarray, values: np.ndarray) -> None:
        """Write the counters' inputs into `values`, for rows that were not counted."""
        if self.counters:
            self.counters.fill(codes, self.layout.counter_columns.start, values)

    def ids(self, codes: np.ndarray) -> np.ndarray:
        """The row of the embedding table for each code. An empty slot stays EMPTY."""
        return np.asarray(lookup.table_rows(codes, self._limits, self.unknown_rows))

    def export(
        self, graph: Graph, cells: Mapping[str, Value], comparisons: Value | None
    ) -> tuple[Value, Value]:
        """The twin of `encode` and `ids` in ONNX. Returns the ids and the values."""
        read: dict[Field, Value] = {}
        for name, feature in self.features.items():
            read.update(zip(feature.fields, feature.export(cells[name]), strict=True))
        ids = nothing = graph.constant(np.empty((1, 0)), np.float32)  # A model may lack ids or values.
        dense, positions = [], []
        if self._scaler.fields:
            scaled = self._scaler.export(join([read[item] for item in self._scaler.fields]))
            dense, positions = [scaled[:, : len(self.layout.scaled)]], [scaled[:, len(self.layout.scaled) :]]
        dense += [comparisons] if comparisons else []
        if looked_up := [item for item in self.fields if item.slots]:
            codes = join([self.vocabulary(item).export(read[item], item.slots) for item in looked_up])
            ids = (codes.unless(~(codes < self._limits), UNKNOWN) + self.unknown_rows).unless(
                codes < 0, EMPTY
            )
            dense += [self.counters.export(codes)] if self.counters else []
        return ids, join(dense + positions) if dense else nothing

    def is_blank(self, codes: np.ndarray, item: Field) -> np.ndarray:
        """The rows in which a looked-up field is known to be blank."""
        slot = self.layout.slots(item)[0]
        return np.asarray((codes[:, slot] == self.blank_codes[slot]) & (codes[:, slot] != UNKNOWN))

    def row_counts(self) -> np.ndarray:
        """How often training saw the value of each table row. An unknown value counts as infinite."""
        parts = [np.append(np.inf, item.counts[: item.embedded]) for item in self.vocabularies]
        return np.concatenate(parts or [np.full(1, np.inf)], dtype=np.float32)
