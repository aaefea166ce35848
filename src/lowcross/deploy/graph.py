"""A small way to write an ONNX graph as arithmetic."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSETS = {"": 20, "ai.onnx.ml": 4}


def onnx_type(dtype: Any) -> int:
    """ONNX's number for a NumPy type, or for `str`."""
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(object if dtype is str else dtype)))


class Graph:
    """Collects inputs, nodes and constants."""

    def __init__(self) -> None:
        self.inputs: list[onnx.ValueInfoProto] = []
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, np.ndarray] = {}

    def _name(self) -> str:
        return f"lowcross::{len(self.nodes) + len(self.constants)}"

    def input(self, name: str, dtype: Any) -> "Value":
        """An input of shape (rows)."""
        self.inputs.append(helper.make_tensor_value_info(name, onnx_type(dtype), ["rows"]))
        return Value(self, name, dtype)

    def constant(self, content: Any, dtype: Any) -> "Value":
        """A weight, a table or a scalar."""
        name = self._name()
        self.constants[name] = np.asarray(content, object if dtype is str else dtype)
        return Value(self, name, dtype)

    def node(self, kind: str, *inputs: "Value", dtype: Any, **attributes: Any) -> "Value":
        """The first output of an operator."""
        name = self._name()
        outputs = [name, f"{name}:counts"] if kind == "StringSplit" else [name]
        domain = "ai.onnx.ml" if kind == "LabelEncoder" else ""
        self.nodes.append(
            helper.make_node(kind, [item.name for item in inputs], outputs, domain=domain, **attributes)
        )
        return Value(self, name, dtype)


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

    def __matmul__(self, other: Any) -> "Value":
        return self.op("MatMul", other)

    def __lt__(self, other: Any) -> "Value":
        return self.op("Less", other, dtype=bool)

    def __gt__(self, other: Any) -> "Value":
        return self.op("Greater", other, dtype=bool)

    def __or__(self, other: "Value") -> "Value":
        return self.op("Or", other)

    def cast(self, dtype: Any) -> "Value":
        """As another type."""
        return self.op("Cast", dtype=dtype, to=onnx_type(dtype))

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
        keys = np.asarray(keys, object if self.dtype is str else self.dtype)
        if not len(keys):
            return self.op("Shape", dtype=np.int64).op(
                "ConstantOfShape", value=numpy_helper.from_array(np.zeros(1, np.int64))
            )
        tables = {
            "keys_tensor": keys,
            "values_tensor": np.asarray(codes, np.int64),
            "default_tensor": np.zeros(1, np.int64),
        }
        return self.op(
            "LabelEncoder", dtype=np.int64, **{k: numpy_helper.from_array(v) for k, v in tables.items()}
        )


def join(values: list[Value]) -> Value:
    """Tensors side by side, along their second axis."""
    return values[0].op("Concat", *values[1:], axis=1)
