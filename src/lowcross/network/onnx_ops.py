"""Runs `forward` on the tensors of a graph, which records the network as ONNX operators."""

from types import SimpleNamespace

import numpy as np

from lowcross.graph import Graph, Value, join
from lowcross.network.attention import attend
from lowcross.network.forward import Ops, Step
from lowcross.network.spec import NORM_EPSILON
from lowcross.schema.layout import KNOTS, Field, RowLayout

# What `attend` asks of PyTorch.
_LIBRARY = SimpleNamespace(
    unsqueeze=lambda x, axis: x.along("Unsqueeze", [axis]),
    sqrt=lambda x: x.op("Sqrt"),
    masked_fill=Value.unless,
    softmax=lambda x, axis: x.op("Softmax", axis=axis),
)


class OnnxOps(Ops):
    """The `Ops` of one graph."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self._rows: Value | None = None

    def constant(self, array: np.ndarray) -> Value:
        return self.graph.constant(array, np.float32)

    def embedding(self, layout: RowLayout, table: np.ndarray, knots: np.ndarray) -> Step:
        def embed(ids: Value, values: Value) -> Value:
            terms = [_field_rows(layout, ids, self._table(table))] if layout.slot_fields else []
            if layout.curves:
                steps = self.constant(knots.reshape(-1, knots.shape[2]))
                points = _curve_points(values[:, layout.curve_columns], steps, len(knots))
                terms.append(_by_field(layout, layout.curves, points))
            dense = [values[:, : layout.dense]] if layout.dense else []
            return join([*dense, sum(terms[1:], terms[0]).op("Flatten", axis=1)] if terms else dense)

        return embed

    def attention(self, table: np.ndarray, weights: np.ndarray) -> Step:
        return lambda ids, candidate: attend(
            _LIBRARY, ids.pick(self._table(table)), ids < 0, candidate, weights
        )

    def _table(self, table: np.ndarray) -> Value:
        """The embedding table, which the file holds only once."""
        self._rows = self._rows or self.constant(table)
        return self._rows

    def linear(self, weight: np.ndarray, bias: np.ndarray, relu: bool = False) -> Step:
        return lambda x: x.op("Gemm", weight, bias).op("Relu") if relu else x.op("Gemm", weight, bias)

    def layer_norm(self, gain: np.ndarray, bias: np.ndarray) -> Step:
        return lambda x: x.op("LayerNormalization", gain, bias, epsilon=NORM_EPSILON)

    def concat(self, parts: list[Value]) -> Value:
        return join(parts)


def _field_rows(layout: RowLayout, ids: Value, table: Value) -> Value:
    """Each embedded field's mean table row, (rows, fields, size). The single ids are looked up together."""
    single = [item for item in layout.embedded if item.slots == 1]
    lists = [item for item in layout.embedded if item.slots > 1]
    parts = [ids.columns([layout.slots(item)[0] for item in single]).pick(table)] if single else []
    parts += [
        _mean_row(ids.columns(list(layout.slots(item))), table).along("Unsqueeze", [1]) for item in lists
    ]
    return _by_field(layout, single + lists, join(parts))


def _by_field(layout: RowLayout, fields: list[Field], vectors: Value) -> Value:
    """The vectors of some fields, in the order of all embedded fields and with zeros for the others."""
    if fields == layout.embedded:
        return vectors
    places = {item: place for place, item in enumerate(fields)}
    present = np.array([[item in places] for item in layout.embedded], np.float32)
    return vectors.columns([places.get(item, 0) for item in layout.embedded]) * present


def _mean_row(ids: Value, table: Value) -> Value:
    """(rows, slots) -> (rows, size). Every row has an id in its first slot."""
    filled = (~(ids < 0)).cast(np.float32).expand()
    return (ids.pick(table) * filled).sum(1) / filled.sum(1)


def _curve_points(positions: Value, knots: Value, curves: int) -> Value:
    """(rows, curves) -> (rows, curves, size). `knots` holds the points of one curve after another."""
    low = positions.op("Floor").op("Min", KNOTS - 2)
    row = low.cast(np.int64) + KNOTS * np.arange(curves)
    left = row.pick(knots)
    return left + (positions - low).expand() * ((row + 1).pick(knots) - left)
