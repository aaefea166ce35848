"""A column of ids, one in each cell."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.features.kinds.base import Column, Feature, Ids
from lowcross.features.sample import ColumnSample
from lowcross.graph import Value
from lowcross.schema.layout import Field
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk

UNSEEN_EXAMPLES = ["", "never seen 未见"] * 10


@dataclass
class CategoricalFeature(Feature):
    """It takes any column that no other kind recognises."""

    ROLE = "categorical"
    JSON_SCHEMA: ClassVar = {"type": ["string", "integer", "null"]}

    @classmethod
    def detect(cls, sample: ColumnSample) -> Column:
        return cls(
            sample.name,
            why_numbers_are_ids(sample) or "text" if len(sample.filled) else "nearly always blank",
        )

    def make_fields(self, sample: ColumnSample) -> list[Field]:
        return [Field(self.name, self.name, "id", slots=1)]

    def counted(self, chunk: Chunk, repeats: np.ndarray) -> list[tuple[pa.Array, np.ndarray]]:
        return [(cells.text(chunk.single(self.name)), repeats)]

    @classmethod
    def read(cls, features: Sequence[Self], chunk: Chunk) -> Ids:
        return Ids(chunk.stacked_text([feature.name for feature in features]), slice(None))

    def export(self, cells: Value) -> list[Value]:
        return [cells.expand()]

    def examples(self, known: list[Any], random: np.random.Generator) -> list[Any]:
        return (
            known
            + [f"{value}.0" for value in known[:20] if value.isascii() and value.isdigit()]
            + UNSEEN_EXAMPLES
        )


def why_numbers_are_ids(sample: ColumnSample) -> str | None:
    """The reason to take a column of numbers for ids and not for quantities, if there is one."""
    numbers, words = sample.numbers
    if len(words):
        return None
    if pa.types.is_dictionary(sample.values.type):
        return "a categorical type"
    if not sample.whole or not len(numbers):
        return None
    if pc.any(pc.match_substring_regex(sample.distinct, r"^0\d+$")).as_py():
        return "integers with leading zeros"
    if sample.named_like_id:
        return "integers, named like an id"
    # Long integers that recur are ids, unless they are the round sums that prices are.
    recur = len(sample.distinct) < 0.8 * len(sample.filled)
    round_sums = pc.mean(pc.ends_with(sample.distinct, "000")).as_py() >= 0.5
    sizes = np.abs(numbers)
    if sizes.max() >= 2**53 or (np.quantile(sizes, 0.1) > 2**24 and recur and not round_sums):
        return "long integers"
    return None
