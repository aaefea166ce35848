"""Describes the fields of a model, and where each one lies in an encoded row."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate

import numpy as np

UNKNOWN = 0  # the code of a value that a vocabulary lacks; its own values count from 1
EMPTY = -1  # the code, and the id, in a slot that a short list leaves unused
KNOTS = 33  # the most points on the curve that scales a number
# Where a number's distribution is kept, to notice drift.
QUANTILE_SHARES = (0.01, 0.1, 0.25, 0.5, 0.75, 0.9, 0.99)


@dataclass(eq=False)
class Field:
    """One input of the network. Most columns give one field, and a column of times gives several.

    A field with `slots` is looked up in a vocabulary, and a field with `knots` is scaled as a number.
    A number whose values recur is both.
    """

    name: str
    column: str
    kind: str  # what the field holds, in the words of its feature: "id", "number", "hour" and so on
    vocabulary: int | None = None  # the index of its vocabulary, which other fields may share
    slots: int = 0  # how many codes a row holds for it
    knots: list[float] = field(default_factory=list)  # quantiles of the training values
    levels: list[float] = field(default_factory=list)  # the scaled value at each knot
    median: float = 0.0  # stands in for a blank number
    curve: bool = False  # whether the number also gets a piecewise-linear embedding
    blank_share: float = 0.0  # the share of training rows in which it was blank
    unknown_share: float = 0.0  # the share of new rows in which an unknown value is expected
    new_share: float = 0.0  # in a log split by time, the share of later rows whose id training never saw
    zero_share: float = 0.0  # the share of a number's training values that were 0
    quantiles: list[float] = field(default_factory=list)  # of its other values, at QUANTILE_SHARES


class RowLayout:
    """Says which column of each array holds what. No other code works this out.

        codes, ids   the slots of each looked-up field
        values       scaled numbers | comparisons | counter features | each curve's position among its knots
        x0           scaled numbers | comparisons | counter features | one embedding for each embedded field

    A code is a value's place in its vocabulary, and an id is its row in the embedding table.
    """

    def __init__(
        self, fields: Sequence[Field], counter_features: int, table_rows: int, comparisons: int = 0
    ) -> None:
        self.table_rows = table_rows
        self.scaled = [item for item in fields if item.knots]
        self.curves = [item for item in self.scaled if item.curve]
        self.embedded = [item for item in fields if item.slots or item.curve]
        self.slot_fields = [item for item in fields for _ in range(item.slots)]
        self.slot_starts = [0, *accumulate(item.slots for item in self.embedded)]
        self.dense = len(self.scaled) + comparisons + counter_features  # the values that enter x0 as they are
        self.value_count = self.dense + len(self.curves)
        self.scaled_columns = slice(0, len(self.scaled))
        self.comparison_columns = slice(len(self.scaled), len(self.scaled) + comparisons)
        self.counter_columns = slice(self.comparison_columns.stop, self.dense)
        self.curve_columns = slice(self.dense, self.value_count)
        self.number_columns = np.r_[self.scaled_columns, self.curve_columns]  # those that the scaler fills
        self.row_bytes = 4 * (len(self.slot_fields) + self.value_count)
        self._embedding = {item.name: index for index, item in enumerate(self.embedded)}
        self._scaled = {item.name: index for index, item in enumerate(self.scaled)}
        self._curve = {item.name: index for index, item in enumerate(self.curves, self.dense)}

    def width(self, size: int) -> int:
        """The width of x0, when embeddings have this size."""
        return self.dense + len(self.embedded) * size

    def slots(self, item: Field) -> range:
        """The field's columns among the codes and the ids."""
        index = self._embedding.get(item.name)
        return range(0) if index is None else range(*self.slot_starts[index : index + 2])

    def value_columns(self, item: Field) -> list[int]:
        """The field's columns among the values: its scaled number, then its curve's position."""
        return [columns[item.name] for columns in (self._scaled, self._curve) if item.name in columns]

    def x0_columns(self, item: Field, size: int) -> list[int]:
        """The field's columns in x0, apart from its counters, when embeddings have this size."""
        columns = self.value_columns(item)[:1]
        if (index := self._embedding.get(item.name)) is not None:
            columns += range(self.dense + index * size, self.dense + (index + 1) * size)
        return columns

    def curve_offsets(self, size: int) -> list[int]:
        """The column of x0 at which each curve's embedding begins."""
        return [self.dense + self._embedding[item.name] * size for item in self.curves]
