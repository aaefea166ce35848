"""A trained network as plain arithmetic, with BatchNorm folded into the weights beside it.

It needs `@`, `*` and `+`, and the two `Operations`. So the same steps score a few rows in NumPy,
which is spared PyTorch's cost for each call, and write the ONNX graph.
"""

from collections.abc import Callable
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from lowcross.nn.cross import CrossNet, VectorCrossNet
from lowcross.nn.embeddings import Embeddings
from lowcross.nn.network import Network
from lowcross.nn.norm import BatchNorm
from lowcross.nn.tower import Tower

Step = Callable[..., Any]


class Operations(NamedTuple):
    """What arithmetic signs cannot say."""

    relu: Step
    layer_norm: Step  # (x, gain, bias, epsilon)


def _layer_norm(x: np.ndarray, gain: np.ndarray, bias: np.ndarray, epsilon: float) -> Any:
    return (x - x.mean(axis=1, keepdims=True)) / np.sqrt(x.var(axis=1, keepdims=True) + epsilon) * gain + bias


NUMPY = Operations(lambda x: np.maximum(x, 0), _layer_norm)


@torch.no_grad()
def frozen_embeddings(module: Embeddings) -> Step:
    """(ids, values) -> x0, all NumPy arrays."""
    from lowcross.kernels.cpu import sparse

    table, starts, knots, offsets = _arrays(module.table, module.starts, module.knots(), module.offsets)
    whitening = None if module.whitening is None else module.whitening.numpy()

    def embed(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        x0 = np.empty((len(ids), module.width), np.float32)
        sparse.gather(table, module.scale, ids, starts, values, x0)
        if whitening is not None:
            x0[:, : len(whitening)] = values[:, : len(whitening)] @ whitening
        sparse.add_curves(knots, values[:, module.plain :].copy(), offsets, x0)
        return x0

    return embed


@torch.no_grad()
def frozen_logits(network: Network, operations: Operations) -> Step:
    """x0, (rows, width) -> logits, (rows, 1)."""
    norm = _freeze(network.input_norm, operations)
    branches = [_freeze(branch, operations) for branch in network.branches.values()]
    blank = torch.zeros(1, network.embeddings.width)
    widths = [branch(blank).shape[1] for branch in network.branches.values()]
    bias, *heads = _arrays(network.head.bias, *network.head.weight.T.split(widths))
    pairwise = None if network.pairwise is None else _pairwise(network.embeddings, network.pairwise)

    def logits(x0: Any) -> Any:
        x0 = norm(x0)
        total = pairwise(x0) + bias if pairwise else bias
        for branch, head in zip(branches, heads, strict=True):
            total = branch(x0) @ head + total
        return total

    return logits


def _arrays(*tensors: torch.Tensor) -> list[np.ndarray]:
    return [tensor.detach().contiguous().numpy() for tensor in tensors]


def _chain(steps: list[Step]) -> Step:
    return lambda x: reduce(lambda out, step: step(out), steps, x)


def _affine(norm: Any) -> tuple[Any, Any]:
    """A BatchNorm, or None, as a scale and a shift."""
    if norm is None:
        return 1.0, 0.0
    return norm.scale(), (norm.bias if norm.affine else 0) - norm.running_mean * norm.scale()


def _freeze(module: Any, operations: Operations) -> Step:
    if isinstance(module, BatchNorm):
        scale, shift = _arrays(*_affine(module))
        return lambda x: x * scale + shift
    if isinstance(module, Tower):
        norms: Any = module.norms or [None] * len(module.layers)
        return _chain([_dense(*pair, operations) for pair in zip(module.layers, norms, strict=True)])
    if isinstance(module, CrossNet):
        layers = [_cross(layer, operations) for layer in module.layers]
    elif isinstance(module, VectorCrossNet):
        layers = [_vector(*_arrays(w[:, None], b)) for w, b in zip(module.weight, module.bias, strict=True)]
    else:
        assert isinstance(module, nn.Sequential | nn.Identity), f"{module} cannot be frozen"
        return _chain([_freeze(part, operations) for part in module.children()])
    return lambda x0: reduce(lambda x, layer: layer(x0, x), layers, x0)


def _dense(layer: Any, norm: BatchNorm | None, operations: Operations) -> Step:
    scale, shift = _affine(norm)
    weight, bias = _arrays(layer.weight.T * scale, layer.bias + shift)
    return lambda x: operations.relu(x @ weight + bias)


def _vector(weight: np.ndarray, bias: np.ndarray) -> Step:
    return lambda x0, x: x0 * (x @ weight) + bias + x


def _cross(layer: Any, operations: Operations) -> Step:
    scale, shift = _affine(None if layer.norm_after else layer.batch_norm)
    factors = (layer.down, layer.up * scale) if layer.low_rank else (layer.weight * scale,)
    bias, *matrices = _arrays(layer.bias * scale + shift, *factors)
    steps = [_freeze(layer.batch_norm, operations)] if layer.norm_after else []
    if norm := layer.layer_norm:
        weights = _arrays(norm.weight, norm.bias)
        steps.append(lambda x: operations.layer_norm(x, *weights, norm.eps))
    after = _chain(steps)
    return lambda x0, x: after(x0 * (reduce(lambda code, matrix: code @ matrix, matrices, x) + bias) + x)


def _pairwise(embeddings: Embeddings, factor: torch.Tensor) -> Step:
    """The square of the fields' sum, less the sum of their squares."""
    fields = (embeddings.width - embeddings.plain) // embeddings.size
    adding = nn.functional.pad(torch.eye(embeddings.size).repeat(fields, 1), (0, 0, embeddings.plain, 0))
    column = factor.expand(embeddings.size, 1)
    add, plus, minus = _arrays(adding, column, -adding @ column)
    return lambda x0: ((total := x0 @ add) * total) @ plus + (x0 * x0) @ minus
