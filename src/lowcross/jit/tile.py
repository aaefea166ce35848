"""Runs a network forwards or backwards on a tile of rows, which stays in one core's cache throughout.

The network is a program that `training.program` writes: each row of it is an instruction and its operands.
An operand is a place in one of four flat arrays.

    tiles     this thread's activations and their gradients, each TILE rows of a width padded with zeros
    weights   the dense weights
    panels    a copy of each matrix and of its transpose, as products read them: LANES outputs at a time
    sums      this thread's sums of the weights' gradients, laid out like the weights
"""

import numpy as np
from numpy import float32, ndarray, uint32

from lowcross.jit.amx import HAS_AMX, amx_outer, amx_product
from lowcross.jit.compiler import inner
from lowcross.jit.dense import noise
from lowcross.jit.intrinsics import matrix
from lowcross.jit.product import LANES, ROWS, VECTOR, multiply_patch, pair
from lowcross.network.spec import NORM_EPSILON

TILE = 64  # rows
# A tile's rows lie `width | SKEW` apart, an odd number of cache lines, so they do not evict each other.
SKEW = 16
(
    PAIR_COLUMNS,
    PAIR_ROWS,
    PRODUCT,
    PAIRED_PRODUCT,
    OUTER,
    PAIRED_OUTER,
    GATE,
    GATE_BACKWARD,
    ACTIVATE,
    ACTIVATE_BACKWARD,
    NORMALISE,
    NORMALISE_BACKWARD,
    HEAD,
    HEAD_BACKWARD,
    CLEAR,
) = range(15)


@inner
def clear(x: ndarray, first_row: int) -> None:
    """Fill a tile with zeros, from one row on."""
    for i in range(first_row, len(x)):
        for j in range(x.shape[1]):
            x[i, j] = 0


@inner
def _pair_columns(tiles: ndarray, out: int, x: int, width: int) -> None:
    """Round a tile to bfloat16, with each column beside the one VECTOR further on."""
    for i in range(TILE):
        source, target = x + i * (width | SKEW), out + i * (width // 2 | SKEW)
        for j in range(0, width // 2, VECTOR):
            pair(tiles, source + 2 * j, source + 2 * j + VECTOR, tiles, target + j)


@inner
def _pair_rows(tiles: ndarray, out: int, x: int, width: int) -> None:
    """The same with each row beside the one VECTOR further down."""
    stride = width | SKEW
    for i in range(TILE // 2):
        source = x + (i + i // VECTOR * VECTOR) * stride
        for j in range(0, width, VECTOR):
            pair(tiles, source + j, source + j + VECTOR * stride, tiles, out + i * stride + j)


@inner
def _product(
    x: ndarray, panels: ndarray, weight: int, inputs: int, out: ndarray, outputs: int, add: int
) -> None:
    """out = x·weight, or with `add` out += x·weight."""
    for first in range(0, outputs, LANES):
        panel, columns = (
            matrix(panels, weight + first * inputs, inputs, LANES),
            matrix(out, first, TILE, out.shape[1]),
        )
        for row in range(0, TILE, ROWS):
            multiply_patch(x, panel, columns, row, 0, add > 0)


@inner
def _outer(
    x: ndarray, inputs: int, grad: ndarray, outputs: int, sums: ndarray, weight: int, _spare: ndarray
) -> None:
    """Add x.T·grad to a weight's sums."""
    transposed = x.T
    for first in range(0, outputs, LANES):
        columns, panel = (
            matrix(grad, first, len(grad), grad.shape[1]),
            matrix(sums, weight + first * inputs, inputs, LANES),
        )
        for row in range(0, inputs, ROWS):
            multiply_patch(transposed, columns, panel, row, 0, True)


_paired_product, _paired_outer = (amx_product, amx_outer) if HAS_AMX else (_product, _outer)


@inner
def _gate(out: ndarray, x0: ndarray, term: ndarray, x: ndarray, bias: ndarray) -> None:
    """out = x0 * (term + bias) + x"""
    for i in range(TILE):
        for j in range(bias.shape[1]):
            out[i, j] = x0[i, j] * (term[i, j] + bias[0, j]) + x[i, j]


@inner
def _gate_backward(
    grad: ndarray, x0: ndarray, term: ndarray, grad_x0: ndarray, bias: ndarray, grad_bias: ndarray, first: int
) -> None:
    """Add to x0's and the bias's gradients, and replace the term by its own. If `first`, x is x0."""
    for i in range(TILE):
        for j in range(bias.shape[1]):
            grad_x0[i, j] += grad[i, j] * (term[i, j] + bias[0, j] + float32(first))
        for j in range(bias.shape[1]):
            term[i, j] = grad[i, j] * x0[i, j]
            grad_bias[0, j] += term[i, j]


@inner
def _activate(x: ndarray, bias: ndarray, threshold: int, seed: int) -> None:
    """x = dropout(relu(x + bias)). An element is dropped if 32 random bits fall below the threshold."""
    scale = float32(1 / (1 - threshold / 2**32))
    for i in range(TILE):
        start = uint32(seed + i * bias.shape[1])
        for j in range(bias.shape[1]):
            value = x[i, j] + bias[0, j]
            x[i, j] = (
                float32(0) if (value < 0) | (noise(start + uint32(j)) < uint32(threshold)) else value * scale
            )


@inner
def _activate_backward(grad: ndarray, y: ndarray, grad_bias: ndarray, threshold: int) -> None:
    """The gradient passes where the output `y` is positive."""
    scale = float32(1 / (1 - threshold / 2**32))
    for i in range(TILE):
        for j in range(grad_bias.shape[1]):
            grad[i, j] *= scale if y[i, j] > 0 else float32(0)
            grad_bias[0, j] += grad[i, j]


@inner
def _normalise(out: ndarray, x: ndarray, scales: ndarray, affine: ndarray) -> None:
    """LayerNorm, whose gain and bias are the rows of `affine`. x becomes its normalised self."""
    width = affine.shape[1]
    for i in range(TILE):
        mean = variance = float32(0)
        for j in range(width):
            mean += x[i, j]
        mean /= float32(width)
        for j in range(width):
            variance += (x[i, j] - mean) * (x[i, j] - mean)
        scale = scales[i, 0] = float32(1 / np.sqrt(variance / width + NORM_EPSILON))
        for j in range(width):
            x[i, j] = (x[i, j] - mean) * scale
            out[i, j] = x[i, j] * affine[0, j] + affine[1, j]


@inner
def _normalise_backward(
    grad: ndarray, x: ndarray, scales: ndarray, affine: ndarray, grad_affine: ndarray
) -> None:
    width = affine.shape[1]
    for i in range(TILE):
        mean = along = float32(0)
        for j in range(width):
            grad_affine[0, j] += grad[i, j] * x[i, j]
            grad_affine[1, j] += grad[i, j]
        for j in range(width):
            mean += grad[i, j] * affine[0, j]
            along += grad[i, j] * affine[0, j] * x[i, j]
        mean, along, scale = mean / float32(width), along / float32(width), scales[i, 0]
        for j in range(width):
            grad[i, j] = (grad[i, j] * affine[0, j] - mean - x[i, j] * along) * scale


@inner
def _head(logits: ndarray, x: ndarray, weight: ndarray) -> None:
    """logits = x·weight.T, for a weight with too few rows to fill a panel."""
    for i in range(TILE):
        for label in range(len(weight)):
            total = float32(0)
            for j in range(weight.shape[1]):
                total += x[i, j] * weight[label, j]
            logits[i, label] = total


@inner
def _head_backward(
    grad: ndarray, x: ndarray, grad_x: ndarray, weight: ndarray, grad_weight: ndarray, add: int
) -> None:
    for i in range(TILE):
        for label in range(len(weight)):
            factor, adding = grad[i, label], add + label > 0
            for j in range(weight.shape[1]):
                grad_x[i, j] = (grad_x[i, j] if adding else float32(0)) + factor * weight[label, j]
                grad_weight[label, j] += factor * x[i, j]


@inner
def run(
    program: ndarray,
    tiles: ndarray,
    weights: ndarray,
    panels: ndarray,
    sums: ndarray,
    paired_tiles: ndarray,
    paired_panels: ndarray,
    seed: int,
    row: int,
) -> None:
    """Follow a program. The paired arrays are views of the plain ones, and `row` is the tile's first."""
    for line in range(len(program)):
        kind, n, m = program[line, 0], program[line, 1], program[line, 2]  # n is the first operand's width.
        a, b, c, d, weight = (
            program[line, 3],
            program[line, 4],
            program[line, 5],
            program[line, 6],
            program[line, 7],
        )
        stride, other_stride = n | SKEW, m | SKEW
        first, second = matrix(tiles, a, TILE, stride), matrix(tiles, b, TILE, stride)
        third, fourth = matrix(tiles, c, TILE, stride), matrix(tiles, d, TILE, stride)
        other = matrix(tiles, b, TILE, other_stride)  # the second operand, where that has the width m
        if kind == PAIR_COLUMNS:
            _pair_columns(tiles, b, a, n)
        elif kind == PAIR_ROWS:
            _pair_rows(tiles, b, a, n)
        elif kind == PRODUCT:
            _product(first, panels, weight, n, other, m, c)
        elif kind == PAIRED_PRODUCT:
            _paired_product(matrix(paired_tiles, a, TILE, stride), paired_panels, weight, n, other, m, c)
        elif kind == OUTER:
            _outer(first, n, other, m, sums, weight, tiles)
        elif kind == PAIRED_OUTER:
            x, grad = (
                matrix(paired_tiles, a, TILE // 2, stride),
                matrix(paired_tiles, b, TILE // 2, other_stride),
            )
            _paired_outer(x, n, grad, m, sums, weight, paired_tiles)
        elif kind == GATE:
            _gate(first, second, third, fourth, matrix(weights, weight, 1, n))
        elif kind == GATE_BACKWARD:
            _gate_backward(
                first, second, third, fourth, matrix(weights, weight, 1, n), matrix(sums, weight, 1, n), m
            )
        elif kind == ACTIVATE:
            _activate(first, matrix(weights, weight, 1, n), m, seed + b + row * n)
        elif kind == ACTIVATE_BACKWARD:
            _activate_backward(first, second, matrix(sums, weight, 1, n), m)
        elif kind == NORMALISE:
            _normalise(first, second, matrix(tiles, c, TILE, 1), matrix(weights, weight, 2, m))
        elif kind == NORMALISE_BACKWARD:
            affine, grad_affine = matrix(weights, weight, 2, m), matrix(sums, weight, 2, m)
            _normalise_backward(first, second, matrix(tiles, c, TILE, 1), affine, grad_affine)
        elif kind == HEAD:
            _head(matrix(tiles, b, TILE, m), first, matrix(weights, weight, m, n))
        elif kind == HEAD_BACKWARD:
            head, grad_head = matrix(weights, weight, m, n), matrix(sums, weight, m, n)
            _head_backward(matrix(tiles, b, TILE, m), first, third, head, grad_head, d)
        elif kind == CLEAR:
            clear(first, m)
