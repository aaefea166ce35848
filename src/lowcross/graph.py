"""Records arithmetic as the operators of an ONNX graph. `export` writes the file from the record."""

from collections.abc import Callable, Collection
from itertools import count
from typing import Any, NamedTuple

import numpy as np

_OUTPUTS = {"StringSplit": 2, "TopK": 2}  # operators with more than one


class Node(NamedTuple):
    """One operator. An attribute may be an array, a NumPy type for a cast, or a loop's `Body`."""

    kind: str
    inputs: list[str]
    outputs: list[str]
    attributes: dict[str, Any]


class Body(NamedTuple):
    """What a loop repeats. It may also use any tensor from outside the loop."""

    inputs: list["Value"]
    nodes: list[Node]
    outputs: list["Value"]


class Graph:
    """Collects inputs, nodes and constants. A tensor's type is a NumPy type, or `str`."""

    def __init__(self, reserved: Collection[str]) -> None:
        """No inner tensor gets one of the `reserved` names, which are those of the inputs."""
        self.inputs: list[Value] = []
        self.nodes: list[Node] = []
        self.constants: dict[str, np.ndarray] = {}
        self.unreadable: list[Value] = []  # masks of the rows that get no score, since a graph cannot raise
        self._names = (name for number in count() if (name := f"lowcross::{number}") not in reserved)

    def _name(self) -> str:
        return next(self._names)

    def input(self, name: str, dtype: Any) -> "Value":
        """Add an input of shape (rows)."""
        self.inputs.append(Value(self, name, dtype))
        return self.inputs[-1]

    def constant(self, content: Any, dtype: Any) -> "Value":
        """Add a weight, a table or a scalar."""
        name = self._name()
        self.constants[name] = np.asarray(content, object if dtype is str else dtype)
        return Value(self, name, dtype)

    def node(self, kind: str, *inputs: "Value", dtype: Any, output: int = 0, **attributes: Any) -> "Value":
        """Add an operator, and return one of its outputs."""
        outputs = [self._name() for _ in range(_OUTPUTS.get(kind, 1))]
        self.nodes.append(Node(kind, [item.name for item in inputs], outputs, attributes))
        return Value(self, outputs[output], dtype)

    def repeat(
        self, state: list["Value"], step: Callable[..., list["Value"]], goes_on: Callable[..., "Value"]
    ) -> list["Value"]:
        """while goes_on(*state): state = step(*state)"""

        def turn(_index: Value, _going: Value, *before: Value) -> list[Value]:
            after = step(*before)
            return [goes_on(*after), *after]

        return self._loop(self.constant(2**62, np.int64), goes_on(*state), state, turn)

    def concatenate(self, first: "Value", turns: "Value", step: Callable[["Value"], "Value"]) -> "Value":
        """np.concatenate([first, *(step(index) for index in range(turns))])

        The pieces are gathered in a sequence. A loop could stack them itself, but ONNX Runtime before 1.28
        then corrupts its memory if they hold strings.
        """

        def turn(index: Value, going: Value, pieces: Value) -> list[Value]:
            return [going, Tensors.of(pieces.op("SequenceInsert", step(index)))]

        start = Tensors.of(first.op("SequenceConstruct"))
        (pieces,) = self._loop(turns, self.constant(True, bool), [start], turn)
        return pieces.op("ConcatFromSequence", axis=0)

    def _loop(
        self, turns: "Value", going: "Value", state: list["Value"], turn: Callable[..., list["Value"]]
    ) -> list["Value"]:
        given, outer, self.nodes = [turns, going, *state], self.nodes, []
        inputs = [type(item)(self, self._name(), item.dtype) for item in given]
        outputs = [item if isinstance(item, Tensors) else item.op("Identity") for item in turn(*inputs)]
        body, self.nodes = Body(inputs, self.nodes, outputs), outer
        results = [Value(self, self._name(), item.dtype) for item in outputs[1:]]
        self.nodes.append(
            Node("Loop", [item.name for item in given], [item.name for item in results], {"body": body})
        )
        return results


class Value:
    """A tensor in a graph. A plain operand becomes a constant of this tensor's type."""

    def __init__(self, graph: Graph, name: str, dtype: Any) -> None:
        self.graph, self.name, self.dtype = graph, name, dtype

    def _like(self, other: Any) -> "Value":
        return other if isinstance(other, Value) else self.graph.constant(other, self.dtype)

    def op(self, kind: str, *others: Any, dtype: Any = None, **attributes: Any) -> "Value":
        """Apply an operator to this tensor and others."""
        return self.graph.node(kind, self, *map(self._like, others), dtype=dtype or self.dtype, **attributes)

    def along(self, kind: str, *integers: Any, **attributes: Any) -> "Value":
        """Apply an operator whose further inputs are axes, indices or a shape."""
        return self.op(kind, *(self.graph.constant(item, np.int64) for item in integers), **attributes)

    def __add__(self, other: Any) -> "Value":
        return self.op("StringConcat" if self.dtype is str else "Add", other)

    def __sub__(self, other: Any) -> "Value":
        return self.op("Sub", other)

    def __mul__(self, other: Any) -> "Value":
        return self.op("Mul", other)

    def __truediv__(self, other: Any) -> "Value":
        return self.op("Div", other)

    __floordiv__ = __truediv__  # for integers that are not negative

    def __mod__(self, other: Any) -> "Value":
        return self.op("Mod", other)

    def __lt__(self, other: Any) -> "Value":
        return self.op("Less", other, dtype=bool)

    def __or__(self, other: "Value") -> "Value":
        return self.op("Or", other)

    def __invert__(self) -> "Value":
        return self.op("Not")

    def __getitem__(self, index: tuple[slice, slice]) -> "Value":
        """A range of columns, as in `x[:, 2:5]`."""
        columns = index[1]
        return self.along(
            "Slice", [columns.start or 0], [2**62 if columns.stop is None else columns.stop], [1]
        )

    def is_nan(self) -> "Value":
        """Whether each element is NaN."""
        return self.op("IsNaN", dtype=bool)

    def any(self) -> "Value":
        """Whether any element is true."""
        return self.cast(np.int32).op("ReduceMax", keepdims=0).cast(bool)

    def places(self) -> "Value":
        """np.argwhere(self)"""
        return self.op("NonZero", dtype=np.int64).op("Transpose")

    def cast(self, dtype: Any) -> "Value":
        """As another type."""
        return self.op("Cast", dtype=dtype, to=np.dtype(dtype))

    def unless(self, condition: "Value", other: Any) -> "Value":
        """This tensor, with `other` wherever the condition holds."""
        return condition.op("Where", self._like(other), self, dtype=self.dtype)

    def pick(self, table: Any, dtype: Any = np.float32) -> "Value":
        """table[self]"""
        return (table if isinstance(table, Value) else self.graph.constant(table, dtype)).op("Gather", self)

    def columns(self, places: Any) -> "Value":
        """self[:, places]"""
        return self.along("Gather", places, axis=1)

    def expand(self) -> "Value":
        """self[..., None]"""
        return self.along("Unsqueeze", [-1])

    def sum(self, axis: int) -> "Value":
        """The sum over an axis, which is dropped."""
        return self.along("ReduceSum", [axis], keepdims=0)

    def matches(self, pattern: str) -> "Value":
        """Whether each whole string matches."""
        return self.op("RegexFullMatch", dtype=bool, pattern=pattern)

    def look_up(self, keys: Any, codes: Any) -> "Value":
        """The code of each element's key, or 0."""
        if not len(keys):
            return self.op("Shape", dtype=np.int64).op("ConstantOfShape", value=np.zeros(1, np.int64))
        return self.op(
            "LabelEncoder",
            dtype=np.int64,
            keys_tensor=np.asarray(keys, object if self.dtype is str else self.dtype),
            values_tensor=np.asarray(codes, np.int64),
            default_tensor=np.zeros(1, np.int64),
        )


class Tensors(Value):
    """A sequence of tensors."""

    @classmethod
    def of(cls, value: Value) -> "Tensors":
        """The output of an operator that gives a sequence."""
        return cls(value.graph, value.name, value.dtype)


def join(values: list[Value]) -> Value:
    """Tensors side by side, along their second axis."""
    return values[0].op("Concat", *values[1:], axis=1)
