"""The columns that the pipeline computes. No log holds them, so they are never detected."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import pyarrow as pa

from lowcross.features.index import text_keys
from lowcross.features.kinds.base import Feature, Ids
from lowcross.features.sample import ColumnSample
from lowcross.graph import Value
from lowcross.schema.layout import Field
from lowcross.tables.chunk import Chunk


def as_cells(matrix: np.ndarray) -> pa.Array:
    """A column with one of the matrix's rows in each cell."""
    values = pa.array(matrix.ravel())
    kind = pa.list_(values.type, matrix.shape[1])
    return pa.Array.from_buffers(kind, len(matrix), [None], children=[values])  # The width may be 0.


def as_matrix(cells: pa.Array) -> np.ndarray:
    """The reverse of `as_cells`."""
    rows, width = len(cells), cells.type.list_size
    values = cells.values.to_numpy()[cells.offset * width :]  # It holds a slice's other rows too.
    return np.asarray(values[: rows * width].reshape(rows, width))


@dataclass
class LiveFeature(Feature):
    """The statistics of one key. Each is a field, and is only scaled."""

    ROLE, NUMERIC, ONLY_SCALED, COMPUTED = "live", True, True, True

    statistics: list[str] = field(default_factory=list)

    @classmethod
    def detect(cls, sample: ColumnSample) -> None:
        return None

    def make_fields(self, sample: ColumnSample) -> list[Field]:
        return [Field(f"{self.name}.{name}", self.name, name) for name in self.statistics]

    def _places(self) -> list[int]:
        """Where its fields are among the statistics. One that never varied has no field."""
        return [self.statistics.index(item.kind) for item in self.fields]

    def _varying(self, statistics: np.ndarray) -> np.ndarray:
        return statistics if len(self.fields) == len(statistics) else statistics[self._places()]

    @classmethod
    def read(cls, features: Sequence[Self], chunk: Chunk) -> np.ndarray:
        parts = [feature._varying(as_matrix(chunk[feature.name]).T) for feature in features]
        return np.concatenate(parts, out=np.empty((sum(map(len, parts)), len(chunk)), parts[0].dtype))

    def onnx_shape(self) -> tuple[int, ...]:
        return (len(self.statistics),)

    def export(self, cells: Value) -> list[Value]:
        return [cells.columns([place]) for place in self._places()]

    def onnx_type(self) -> type:
        return np.float32

    def onnx_form(self) -> str:
        return f"float32 of shape (rows, {len(self.statistics)}): {', '.join(self.statistics)}"

    def onnx_cells(self, chunk: Chunk) -> np.ndarray:
        return as_matrix(chunk[self.name])

    def examples(self, known: list[Any], random: np.random.Generator) -> list[Any]:
        rows = np.zeros((100, len(self.statistics)))
        for item, place in zip(self.fields, self._places(), strict=True):
            rows[:, place] = np.interp(
                random.random(100) * len(item.knots), range(len(item.knots)), item.knots
            )
        return list(rows)


@dataclass
class ContentFeature(LiveFeature):
    """The same for what `pipeline.content` tells of an item."""

    ROLE = "content"


@dataclass
class HistoryFeature(Feature):
    """A user's latest clicked items, as the hashes of their ids. It shares the item's vocabulary."""

    ROLE, POOLED, COMPUTED = "history", True, True

    length: int = 1

    @classmethod
    def detect(cls, sample: ColumnSample) -> None:
        return None

    def make_fields(self, sample: ColumnSample) -> list[Field]:
        return [Field(self.name, self.name, "list", slots=self.length)]

    @classmethod
    def read(cls, features: Sequence[Self], chunk: Chunk) -> Ids:
        (feature,) = features
        keys = feature.onnx_cells(chunk).T.ravel()
        places = np.flatnonzero((keys != 0) | (np.arange(len(keys)) < len(chunk)))
        return Ids(keys[places], places)

    def onnx_shape(self) -> tuple[int, ...]:
        return (self.length,)

    def export(self, cells: Value) -> list[Value]:
        return [cells]

    def onnx_type(self) -> type:
        return np.int64

    def onnx_form(self) -> str:
        return f"int64 of shape (rows, {self.length}): hashes of ids, padded with 0"

    def onnx_cells(self, chunk: Chunk) -> np.ndarray:
        return as_matrix(chunk[self.name])[:, : self.length]

    def examples(self, known: list[Any], random: np.random.Generator) -> list[Any]:
        keys = random.choice(text_keys(pa.array([*known, "never seen"])), (100, self.length))
        return list(keys * (np.arange(self.length) < random.integers(self.length + 1, size=(100, 1))))
