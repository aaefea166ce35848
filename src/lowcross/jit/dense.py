"""Element-wise kernels of the network and the optimiser. Their twins are in `kernels.reference`.

PyTorch calls them on whole batches, and `jit.tile` on a tile, whose rows are longer than the weights.
"""

import numpy as np
from numba import prange
from numpy import float32, ndarray, uint32

from lowcross.jit.compiler import BLOCK, Threaded
from lowcross.jit.intrinsics import load, noise, store


@Threaded
def gate(x0: ndarray, term: ndarray, bias: ndarray, x: ndarray | None, out: ndarray) -> None:
    """out = x0 * (term + bias) + x. An x of None means `out`: given twice, it would not be vectorised."""
    for i in prange(len(x0)):
        for j in range(len(bias)):
            before = out[i, j] if x is None else x[i, j]
            out[i, j] = store(out, load(x0[i, j]) * (load(term[i, j]) + bias[j]) + load(before))


@Threaded
def gate_backward(
    grad: ndarray,
    x0: ndarray,
    term: ndarray,
    bias: ndarray,
    grad_x0: ndarray,
    add: bool,
    first: bool,
    sums: ndarray,
) -> None:
    """Write or add x0's gradient, replace the term by its gradient, and sum that by block of rows.

    The `first` layer's x is x0 itself, so there the residual adds one to the gate.
    """
    residual = float32(first)
    for block in prange(len(sums)):
        for i in range(block * BLOCK, min(len(x0), (block + 1) * BLOCK)):
            for j in range(len(bias)):
                earlier = load(grad_x0[i, j]) if add else float32(0)
                through_gate = load(grad[i, j]) * (load(term[i, j]) + bias[j] + residual)
                grad_x0[i, j] = store(grad_x0, earlier + through_gate)
            for j in range(len(bias)):
                value = load(grad[i, j]) * load(x0[i, j])
                term[i, j] = store(term, value)
                sums[block, j] += value


@Threaded
def activate(x: ndarray, bias: ndarray, dropout: float, seed: int) -> None:
    """x = dropout(relu(x + bias)). The mask is a hash of the seed and the element's place."""
    threshold, scale = uint32(dropout * 2**32), float32(1 / (1 - dropout))
    for i in prange(len(x)):
        start = uint32(seed + i * len(bias))
        for j in range(len(bias)):
            value = load(x[i, j]) + bias[j]
            x[i, j] = store(
                x, float32(0) if (value < 0) | (noise(start + uint32(j)) < threshold) else value * scale
            )


@Threaded
def activate_backward(grad: ndarray | None, y: ndarray, dropout: float, out: ndarray, sums: ndarray) -> None:
    """The gradient passes where the output `y` is positive. Also sums it by block of rows.

    A `grad` of None means `out`.
    """
    scale = float32(1 / (1 - dropout))
    for block in prange(len(sums)):
        for i in range(block * BLOCK, min(len(y), (block + 1) * BLOCK)):
            for j in range(sums.shape[1]):
                incoming = out[i, j] if grad is None else grad[i, j]
                value = load(incoming) * (scale if load(y[i, j]) > 0 else float32(0))
                out[i, j] = store(out, value)
                sums[block, j] += value


@Threaded
def add_dots(x: ndarray, weight: ndarray, logits: ndarray) -> None:
    """logits += x·weight.T."""
    for i in prange(len(x)):
        for output in range(len(weight)):
            total = float32(0)
            for j in range(weight.shape[1]):
                total += load(x[i, j]) * weight[output, j]
            logits[i, output] += total


@Threaded
def dots_backward(
    grad: ndarray, x: ndarray, weight: ndarray, grad_x: ndarray, add: bool, sums: ndarray
) -> None:
    """Write or add x's gradient, and sum the weight's by block of rows: (blocks * outputs, width)."""
    for block in prange(len(sums) // len(weight)):
        for i in range(block * BLOCK, min(len(x), (block + 1) * BLOCK)):
            for output in range(len(weight)):
                factor, adding = grad[i, output], add or output > 0
                for j in range(weight.shape[1]):
                    earlier = load(grad_x[i, j]) if adding else float32(0)
                    grad_x[i, j] = store(grad_x, earlier + factor * weight[output, j])
                for j in range(weight.shape[1]):
                    sums[block * len(weight) + output, j] += factor * load(x[i, j])


@Threaded
def adam(
    weight: ndarray,
    mean: ndarray,
    square: ndarray,
    average: ndarray,
    grad: ndarray,
    grad_scale: float32,
    step: ndarray,
) -> None:
    """One step of Adam and of the weights' moving average. `step` is an `AdamStep` in float32."""
    rate, beta1, beta2, epsilon = step[0], step[1], step[2], step[3]
    l2, shrink, blend = step[4], step[5], step[6]
    for i in prange(len(weight)):
        g = grad[i] * grad_scale + l2 * weight[i]
        mean[i] = g + beta1 * (mean[i] - g)
        square[i] = g * g + beta2 * (square[i] - g * g)
        weight[i] = weight[i] * shrink - rate * mean[i] / (np.sqrt(square[i]) + epsilon)
        if blend:  # Otherwise `average` may be `weight`, and `prange` assumes that no arrays overlap.
            average[i] += blend * (weight[i] - average[i])
