"""The trained network as plain arithmetic. Scoring on any device and the ONNX export all run this.

Tensors need only `+`, `*` and slicing of columns, and an `Ops` supplies the rest. BatchNorm is a fixed
scale and shift by now, so it is folded into the weights beside it.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Protocol, assert_never

import numpy as np

from lowcross.arrays import Arrays
from lowcross.network import blocks
from lowcross.network.operations import follow
from lowcross.network.spec import ATTENTION, CURVES, NORM_EPSILON, TABLE, WHITENING, NetworkSpec
from lowcross.schema.layout import RowLayout

Tensor = Any  # a NumPy array, a PyTorch tensor or a value in an ONNX graph
Step = Callable[..., Tensor]


class Ops(Protocol):
    """The arithmetic of one backend. Each method takes weights as NumPy arrays, and prepares them once."""

    def constant(self, array: np.ndarray) -> Tensor:
        """The array as a tensor."""

    def embedding(self, layout: RowLayout, table: np.ndarray, knots: np.ndarray) -> Step:
        """(ids, values) -> x0: the dense values, then each field's mean table row plus its curve's point."""

    def attention(self, table: np.ndarray, weights: np.ndarray) -> Step:
        """(a list's ids, a candidate's embedding) -> its rows, pooled as in `attention.attend`."""

    def linear(self, weight: np.ndarray, bias: np.ndarray, relu: bool = False) -> Step:
        """x -> x·weight + bias, perhaps followed by ReLU."""

    def cross(self, weight: np.ndarray, bias: np.ndarray) -> Step:
        """(x0, h, x) -> x0 * (h·weight + bias) + x"""
        term = self.linear(weight, bias)
        return lambda x0, h, x: x0 * term(h) + x

    def layer_norm(self, gain: np.ndarray, bias: np.ndarray) -> Step:
        """x -> LayerNorm(x)."""

    def concat(self, parts: list[Tensor]) -> Tensor:
        """The tensors side by side."""


def forward(spec: NetworkSpec, weights: Arrays, ops: Ops) -> Step:
    """The network as a function: (ids, values) -> logits of shape (rows, labels)."""
    embed, rest = halves(spec, weights, ops)
    return lambda ids, values: rest(embed(ids, values))


def halves(spec: NetworkSpec, weights: Arrays, ops: Ops) -> tuple[Step, Step]:
    """The same as two functions: (ids, values) -> x0, and x0 -> logits."""
    embed, *steps = [_step(name, block, weights, ops) for name, block, _ in spec.operations]
    return embed, lambda x0: follow(spec.operations[1:], steps, embeddings=x0, positions=None)


def batch_norm(weights: Arrays, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the shift that a trained BatchNorm applies."""
    scale = weights.get(f"{prefix}.weight", 1) / np.sqrt(weights[f"{prefix}.running_var"] + NORM_EPSILON)
    return scale, weights.get(f"{prefix}.bias", 0) - weights[f"{prefix}.running_mean"] * scale


def _step(name: str, block: blocks.Block, weights: Arrays, ops: Ops) -> Step:
    match block:
        case blocks.EmbeddingSpec():
            return _embeddings(block, weights, ops)
        case blocks.BatchNormSpec():
            return _normalise(weights, name, ops)
        case blocks.CrossSpec():
            return _stack(
                [_cross_layer(f"{name}.layers.{i}", block, weights, ops) for i in range(block.layers)]
            )
        case blocks.VectorCrossSpec():
            pairs = zip(weights[f"{name}.weight"], weights[f"{name}.bias"], strict=True)
            return _stack([_vector_layer(weight, bias, ops) for weight, bias in pairs])
        case blocks.TowerSpec():
            return _chain([_tower_layer(name, i, block, weights, ops) for i in range(len(block.sizes))])
        case blocks.HeadSpec():
            return _head(block, weights[f"{name}.weight"], weights[f"{name}.bias"], ops)
        case blocks.PairwiseSpec():
            return _pairwise(block, weights[name], ops)
        case blocks.PositionSpec():  # Scores are for the reference position, whose term is zero.
            return lambda logits, _positions: logits
    assert_never(block)


def _chain(steps: Sequence[Step]) -> Step:
    return lambda x: reduce(lambda out, step: step(out), steps, x)


def _stack(layers: Sequence[Step]) -> Step:
    return lambda x0: reduce(lambda x, layer: layer(x0, x), layers, x0)


def _product(weight: np.ndarray, ops: Ops) -> Step:
    return ops.linear(weight, np.zeros(weight.shape[1], np.float32))


def _normalise(weights: Arrays, prefix: str, ops: Ops) -> Step:
    scale, shift = map(ops.constant, batch_norm(weights, prefix))
    return lambda x: x * scale + shift


def _embeddings(block: blocks.EmbeddingSpec, weights: Arrays, ops: Ops) -> Step:
    knots = weights[CURVES].cumsum(axis=1) * np.float32(block.curve_scale)
    embed = ops.embedding(block.layout, weights[TABLE], knots)
    attentions = [ops.attention(weights[TABLE], row) for row in weights.get(ATTENTION, ())]
    whiten = _product(weights[WHITENING], ops) if block.whitened else None

    def make_x0(ids: Tensor, values: Tensor) -> Tensor:
        if whiten:
            values = ops.concat([whiten(values[:, : block.whitened]), values[:, block.whitened :]])
        x0 = embed(ids, values)
        for (slots, columns, _, candidate), attend in zip(block.attended, attentions, strict=True):
            pooled = attend(ids[:, slots], x0[:, candidate])
            x0 = ops.concat([x0[:, : columns.start], pooled, x0[:, columns.stop :]])
        return x0

    return make_x0


def _tower_layer(prefix: str, index: int, tower: blocks.TowerSpec, weights: Arrays, ops: Ops) -> Step:
    weight, bias = weights[f"{prefix}.layers.{index}.weight"].T, weights[f"{prefix}.layers.{index}.bias"]
    if tower.batch_norm:
        scale, shift = batch_norm(weights, f"{prefix}.norms.{index}")
        weight, bias = weight * scale, bias + shift
    return ops.linear(weight, bias, relu=True)


def _cross_layer(prefix: str, cross: blocks.CrossSpec, weights: Arrays, ops: Ops) -> Step:
    down = [_product(weights[f"{prefix}.down"], ops)] if cross.rank else []
    up, bias = weights[f"{prefix}.up" if cross.rank else f"{prefix}.weight"], weights[f"{prefix}.bias"]
    norms = []
    if cross.batch_norm and cross.batch_norm_after:
        norms.append(_normalise(weights, f"{prefix}.batch_norm", ops))
    elif cross.batch_norm:
        scale, shift = batch_norm(weights, f"{prefix}.batch_norm")
        up, bias = up * scale, bias * scale + shift
    if cross.layer_norm:
        norms.append(
            ops.layer_norm(weights[f"{prefix}.layer_norm.weight"], weights[f"{prefix}.layer_norm.bias"])
        )
    project, gate, normalise = _chain(down), ops.cross(up, bias), _chain(norms)
    return lambda x0, x: normalise(gate(x0, project(x), x))


def _vector_layer(weight: np.ndarray, bias: np.ndarray, ops: Ops) -> Step:
    dot, shift = _product(weight[:, None], ops), ops.constant(bias)
    return lambda x0, x: x0 * dot(x) + shift + x


def _head(head: blocks.HeadSpec, weight: np.ndarray, bias: np.ndarray, ops: Ops) -> Step:
    parts = [_product(part, ops) for part in np.split(weight.T, np.cumsum(head.widths)[:-1])]
    shift = ops.constant(bias)
    return lambda *inputs: sum((part(x) for part, x in zip(parts, inputs, strict=True)), shift)


def _pairwise(block: blocks.PairwiseSpec, factors: np.ndarray, ops: Ops) -> Step:
    """The sum of products is the square of the embeddings' sum, less the sum of their squares."""
    size, layout = block.size, block.layout
    adding = np.zeros((layout.width(size), size), np.float32)
    adding[layout.dense :] = np.tile(np.eye(size), (len(layout.embedded), 1))
    column = np.tile(factors, (size, 1))
    add, plus, minus = (_product(weight, ops) for weight in (adding, column, -adding @ column))
    return lambda logits, x0: logits + (plus((total := add(x0)) * total) + minus(x0 * x0))
