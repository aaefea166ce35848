"""A column with a vector of numbers in each cell, such as an item's embedding from another model."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.features.kinds.base import Column, Feature
from lowcross.features.projection import Projection
from lowcross.features.sample import ColumnSample
from lowcross.graph import Value
from lowcross.schema.layout import Field
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk

MOST_ELEMENTS = 4096
_NUMBER = r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?"
# Two numbers outside square brackets could be an interval, or one number with a decimal comma.
_WRITTEN = rf"^(\[\s*{_NUMBER}([\s,;|]+{_NUMBER})+[\s,]*\]|\(?{_NUMBER}([\s,;|]+{_NUMBER}){{2,}}\)?)$"
_DETECTED_CELLS = 200


@dataclass
class VectorFeature(Feature):
    """Its fields are the vectors' principal components."""

    ROLE, NUMERIC, ONLY_SCALED, HOLDS_LISTS = "vector", True, True, True
    JSON_SCHEMA: ClassVar = {"type": ["array", "null"], "items": {"type": "number"}}

    centre: list[float] = field(default_factory=list)
    axes: list[list[float]] = field(default_factory=list)

    @classmethod
    def detect(cls, sample: ColumnSample) -> Column | None:
        some = (
            sample.values.drop_null()[:_DETECTED_CELLS]
            if sample.holds_lists
            else sample.distinct[:_DETECTED_CELLS]
        )
        if not sample.holds_lists and (
            some.type != pa.string() or not pc.all(pc.match_substring_regex(some, _WRITTEN)).as_py()
        ):
            return None
        numbers, lengths, bad = _elements(some)
        if len(bad) or not (numbers[np.isfinite(numbers)] % 1).any():
            return None
        if sample.holds_lists and not pa.types.is_floating(some.type.value_type):
            return None
        size, *other_sizes = set(lengths[lengths > 0].tolist())
        if other_sizes or size > MOST_ELEMENTS:
            return Column(
                sample.name, f"lists of fractions, which need one length of at most {MOST_ELEMENTS:,}"
            )
        return cls(sample.name, f"vectors of {size} numbers", [0.0] * size)

    def make_fields(self, sample: ColumnSample) -> list[Field]:
        vectors = self.vectors(sample.chunk)
        vectors = vectors[np.isfinite(vectors[:, 0])]
        # An item counts once, however often it was shown.
        marks = vectors @ np.random.default_rng(0).random(vectors.shape[1])
        projection = Projection.fit(vectors[np.unique(marks, return_index=True)[1]])
        self.centre, self.axes = projection.centre, projection.axes
        return [Field(f"{self.name}.{number}", self.name, str(number)) for number in range(len(self.axes))]

    @cached_property
    def projection(self) -> Projection:
        return Projection(self.centre, self.axes)

    def vectors(self, chunk: Chunk) -> np.ndarray:
        """(rows, elements), with a row of NaN for a blank and for a vector that holds one."""
        numbers, lengths, bad = _elements(chunk.listed(self.name))
        wrong = np.union1d(np.flatnonzero(lengths % len(self.centre) | (lengths > len(self.centre))), bad)
        if len(wrong):
            raise chunk.error(
                self.name,
                wrong[0],
                f"is not a vector of {len(self.centre)} numbers. Mend it, or leave it blank.",
            )
        vectors = np.full((len(chunk), len(self.centre)), np.nan, np.float32)
        with np.errstate(over="ignore"):
            vectors[lengths > 0] = numbers.reshape(-1, len(self.centre))
        vectors[~np.isfinite(vectors).all(axis=1)] = np.nan
        return vectors

    def _places(self) -> list[int]:
        return [int(item.kind) for item in self.fields]

    @classmethod
    def read(cls, features: Sequence[Self], chunk: Chunk) -> np.ndarray:
        return np.concatenate([f.projection.components(f.vectors(chunk)).T[f._places()] for f in features])

    def value_name(self, item: Field, value: Any) -> str:
        return f"{value:.3g} (component {int(item.kind) + 1})"

    def export(self, cells: Value) -> list[Value]:
        components = (cells - self.centre).op("MatMul", np.transpose(self.axes))
        return [components.columns([place]) for place in self._places()]

    def onnx_type(self) -> type:
        return np.float32

    def onnx_shape(self) -> tuple[int, ...]:
        return (len(self.centre),)

    def onnx_cells(self, chunk: Chunk) -> np.ndarray:
        return self.vectors(chunk)

    def onnx_form(self) -> str:
        return f"float32 of shape (rows, {len(self.centre)}), with a row of NaN for a blank"

    def examples(self, known: list[Any], random: np.random.Generator) -> list[Any]:
        components = np.zeros((100, len(self.axes)))
        for item, place in zip(self.fields, self._places(), strict=True):
            components[:, place] = random.uniform(item.knots[0], item.knots[-1], 100)
        return [*(components @ self.axes + self.centre), np.full(len(self.centre), np.nan)]


def _elements(lists: pa.Array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """All numbers of some real or written lists, their lengths, and the lists that hold anything else."""
    if not cells.is_list(lists):
        bare = pc.utf8_trim(cells.canonical(lists), "[]() ,\n'")
        bare = pc.if_else(pc.equal(bare, ""), None, bare)
        lists = pc.split_pattern_regex(bare, r"[\s,;|']+")  # A list that was printed has quotes.
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    elements = lists.flatten()
    if pa.types.is_floating(elements.type):
        return elements.to_numpy(zero_copy_only=False), lengths, np.empty(0, np.int64)
    numbers, bad = cells.numbers(elements)
    return numbers, lengths, np.searchsorted(np.cumsum(lengths), bad, "right")
