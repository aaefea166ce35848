"""What a kind of feature must provide."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import pyarrow as pa

from lowcross.features.sample import ColumnSample
from lowcross.graph import Value
from lowcross.schema.layout import Field
from lowcross.schema.settings import Settings
from lowcross.tables.cells import canonical
from lowcross.tables.chunk import Chunk


@dataclass
class Column:
    """A column of the raw table, and the reason for its role. Only a `Feature` reaches the network."""

    name: str
    reason: str
    role: str = field(default="dropped", kw_only=True)  # or "label", "weight", or a kind's ROLE


class Ids(NamedTuple):
    """Ids as text or as hashes, and each one's place in some features' flattened (slots, rows) array."""

    text: pa.Array | np.ndarray
    places: np.ndarray | slice


@dataclass
class Feature(Column, ABC):
    """A column that the model reads, as one or more fields.

    A kind says how cells become ids or numbers. The encoder does the rest for every kind alike: it looks
    them up, scales them and counts their clicks. A kind's dataclass attributes are saved with the model.
    """

    ROLE: ClassVar[str]
    NUMERIC: ClassVar[bool] = False  # whether its fields hold numbers, and not ids
    POOLED: ClassVar[bool] = False  # whether a cell holds several ids, whose embeddings are averaged
    HOLDS_LISTS: ClassVar[bool] = False  # whether a cell may be a real list
    ONLY_SCALED: ClassVar[bool] = False  # whether its numbers never get embeddings or counters
    COMPUTED: ClassVar[bool] = False  # whether the model works its cells out, so that no user gives them
    JSON_SCHEMA: ClassVar[dict[str, Any]]  # of a cell in a request to the server

    forced: bool = field(default=False, kw_only=True)  # whether the user chose the role
    fields: list[Field] = field(default_factory=list, kw_only=True)

    def __post_init__(self) -> None:
        self.role = self.ROLE

    # Fitting

    @classmethod
    @abstractmethod
    def detect(cls, sample: ColumnSample) -> Column | None:
        """The feature if the sample is of this kind, or None. One that cannot be used is dropped."""

    @classmethod
    def force(cls, sample: ColumnSample, reason: str) -> Self:
        """The feature for a column that the user gave this role."""
        return cls(sample.name, reason, forced=True)

    @abstractmethod
    def make_fields(self, sample: ColumnSample) -> list[Field]:
        """The fields that the column gives, before anything is fitted."""

    def restart(self) -> None:
        """Forget what `adapt` learned of one log, before it reads the next."""

    def adapt(self, chunk: Chunk, settings: Settings) -> None:
        """Learn from more of the log whatever is needed to read it."""

    def counted(self, chunk: Chunk, repeats: np.ndarray) -> Sequence[tuple[Any, np.ndarray]]:
        """For each field, its float32 numbers or its ids as text, and the `repeats` of each one's row."""
        return [(values, repeats) for values in self.read([self], chunk)]

    def is_quantity(self, item: Field) -> bool:
        """Whether the field is scaled as a number. Otherwise it is only looked up."""
        return self.NUMERIC

    def remark(self) -> str:
        """What the user should know about the column, once the training rows have been read."""
        return ""

    # Encoding

    @classmethod
    @abstractmethod
    def read(cls, features: Sequence[Self], chunk: Chunk) -> Any:
        """The fields of several columns: `Ids`, or a float32 (fields, rows) array with NaN for a blank."""

    def drift(self, chunk: Chunk) -> str:
        """How the cells differ from training's in a way that only this kind knows of, if they do."""
        return ""

    def value_name(self, item: Field, value: Any) -> str:
        """A value of one of its fields, as a person would write it."""
        return str(value)

    # Export

    @abstractmethod
    def export(self, cells: Value) -> list[Value]:
        """The twin of `read` in ONNX. Each field is (rows, 1) numbers, or (rows, slots) strings."""

    def onnx_type(self) -> type:
        """The type of its input in the ONNX file."""
        return str

    def onnx_shape(self) -> tuple[int, ...]:
        """The shape of one cell of that input."""
        return ()

    def onnx_cells(self, chunk: Chunk) -> np.ndarray:
        """Raw cells, in the form of that input."""
        return np.asarray(canonical(chunk.single(self.name)).fill_null("").to_numpy(zero_copy_only=False))

    def onnx_form(self) -> str:
        """How a user of the ONNX file must write the cells."""
        return "string"

    @abstractmethod
    def examples(self, known: list[Any], random: np.random.Generator) -> list[Any]:
        """Cells on which an export is checked. `known` holds some values of the first field's vocabulary."""
