"""The trained network as plain arithmetic. Scoring on any device and the ONNX export all run this.

Tensors need only `+`, `*` and slicing of columns, and an `Ops` supplies the rest. BatchNorm is a fixed
scale and shift by now, so it is folded into the weights beside it.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, Protocol

import numpy as np

from lowcross.arrays import Arrays
from lowcross.network.spec import (
    ATTENTION,
    CURVES,
    NORM_EPSILON,
    TABLE,
    WHITENING,
    Block,
    CrossSpec,
    NetworkSpec,
    TowerSpec,
    VectorCrossSpec,
)
from lowcross.schema.layout import Field, RowLayout

Tensor = Any  # a NumPy array, a PyTorch tensor or a value in an ONNX graph
Step = Callable[..., Tensor]


class Ops(Protocol):
    """The operations of one backend. Each takes weights as NumPy arrays, and prepares them once."""

    def constant(self, array: np.ndarray) -> Tensor:
        """The array as a tensor."""

    def embedding(self, layout: RowLayout, table: np.ndarray, knots: np.ndarray) -> Step:
        """(ids, values) -> x0: the dense values, then each field's mean table row plus its curve's point."""

    def attention(self, table: np.ndarray, weights: np.ndarray) -> Step:
        """(a list's ids, a candidate's embedding) -> its rows, pooled as in `kernels.reference.attend`."""

    def linear(self, weight: np.ndarray, bias: np.ndarray, relu: bool = False) -> Step:
        """x -> x·weight + bias, perhaps followed by ReLU."""

    def cross(self, weight: np.ndarray, bias: np.ndarray) -> Step:
        """(x0, h, x) -> x0 * (h·weight + bias) + x"""

    def layer_norm(self, gain: np.ndarray, bias: np.ndarray) -> Step:
        """x -> LayerNorm(x)."""

    def concat(self, parts: list[Tensor]) -> Tensor:
        """The tensors side by side."""


def forward(spec: NetworkSpec, weights: Arrays, ops: Ops) -> Step:
    """The network as a function: (ids, values) -> logits of shape (rows, labels)."""
    make_x0 = _input(spec, weights, ops)
    branches = [_chain([_block(*pair, weights, ops) for pair in spec.blocks(name)]) for name in spec.branches]
    # Each branch meets its own part of the head, so that their outputs need not be joined.
    ends = np.cumsum([spec.output_width(name) for name in spec.branches])
    heads = [_product(part, ops) for part in np.split(weights["head.weight"].T, ends[:-1])]
    terms = [_chain(steps) for steps in zip(branches, heads, strict=True)]
    if spec.pairwise:
        terms.append(_pairwise(spec, weights["pairwise"], ops))
    bias = ops.constant(weights["head.bias"])

    def logits(ids: Tensor, values: Tensor) -> Tensor:
        x0 = make_x0(ids, values)
        return sum((term(x0) for term in terms), bias)

    return logits


def batch_norm(weights: Arrays, prefix: str) -> tuple[np.ndarray, np.ndarray]:
    """The scale and the shift that a trained BatchNorm applies."""
    scale = weights.get(f"{prefix}.weight", 1) / np.sqrt(weights[f"{prefix}.running_var"] + NORM_EPSILON)
    return scale, weights.get(f"{prefix}.bias", 0) - weights[f"{prefix}.running_mean"] * scale


def _chain(steps: Sequence[Step]) -> Step:
    return lambda x: reduce(lambda out, step: step(out), steps, x)


def _product(weight: np.ndarray, ops: Ops) -> Step:
    return ops.linear(weight, np.zeros(weight.shape[1], np.float32))


def _normalise(weights: Arrays, prefix: str, ops: Ops) -> Step:
    scale, shift = map(ops.constant, batch_norm(weights, prefix))
    return lambda x: x * scale + shift


def _input(spec: NetworkSpec, weights: Arrays, ops: Ops) -> Step:
    """(ids, values) -> x0, as `RowLayout` describes them."""
    layout, whitened = spec.layout, spec.whitened
    knots = weights[CURVES].cumsum(axis=1) * np.float32(spec.curve_scale)
    embed = ops.embedding(layout, weights[TABLE], knots)
    for pair, own in zip(spec.attended, weights.get(ATTENTION, ()), strict=True):
        embed = _attending(embed, spec, *pair, ops.attention(weights[TABLE], own), ops)
    whiten = _product(weights[WHITENING], ops) if whitened else None
    normalise = _chain([_normalise(weights, "input_norm", ops)] if spec.input_norm else [])

    def make_x0(ids: Tensor, values: Tensor) -> Tensor:
        if whiten:
            values = ops.concat([whiten(values[:, :whitened]), values[:, whitened:]])
        return normalise(embed(ids, values))

    return make_x0


def _attending(
    embed: Step, spec: NetworkSpec, listed: Field, candidate: Field, attend: Step, ops: Ops
) -> Step:
    """`embed`, with one list pooled by attention in place of the mean."""
    slots, size = spec.layout.slots(listed), spec.embedding_size
    ours, theirs = (spec.layout.x0_columns(item, size)[-size] for item in (listed, candidate))

    def embed_attending(ids: Tensor, values: Tensor) -> Tensor:
        x = embed(ids, values)
        pooled = attend(ids[:, slots.start : slots.stop], x[:, theirs : theirs + size])
        return ops.concat([x[:, :ours], pooled, x[:, ours + size :]])

    return embed_attending


def _block(prefix: str, block: Block, weights: Arrays, ops: Ops) -> Step:
    if isinstance(block, TowerSpec):
        return _chain([_tower_layer(prefix, index, block, weights, ops) for index in range(len(block.sizes))])
    if isinstance(block, VectorCrossSpec):
        pairs = zip(weights[f"{prefix}.weight"], weights[f"{prefix}.bias"], strict=True)
        layers = [_vector_layer(weight, bias, ops) for weight, bias in pairs]
    else:
        layers = [
            _cross_layer(f"{prefix}.layers.{index}", block, weights, ops) for index in range(block.layers)
        ]
    return lambda x0: reduce(lambda x, layer: layer(x0, x), layers, x0)


def _tower_layer(prefix: str, index: int, tower: TowerSpec, weights: Arrays, ops: Ops) -> Step:
    weight, bias = weights[f"{prefix}.layers.{index}.weight"].T, weights[f"{prefix}.layers.{index}.bias"]
    if tower.batch_norm:  # It stands between the product and the bias.
        scale, shift = batch_norm(weights, f"{prefix}.norms.{index}")
        weight, bias = weight * scale, bias + shift
    return ops.linear(weight, bias, relu=True)


def _cross_layer(prefix: str, cross: CrossSpec, weights: Arrays, ops: Ops) -> Step:
    """(x0, x) -> x0 * (x·down·up + bias) + x"""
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


def _pairwise(spec: NetworkSpec, factors: np.ndarray, ops: Ops) -> Step:
    """A factorisation machine's term: the square of the embeddings' sum, less the sum of their squares."""
    size, layout = spec.embedding_size, spec.layout
    adding = np.zeros((spec.width, size), np.float32)
    adding[layout.dense :] = np.tile(np.eye(size), (len(layout.embedded), 1))
    column = np.tile(factors, (size, 1))
    add, plus, minus = (_product(weight, ops) for weight in (adding, column, -adding @ column))
    return lambda x0: plus((total := add(x0)) * total) + minus(x0 * x0)
