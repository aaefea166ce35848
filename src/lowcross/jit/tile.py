"""Runs a network forwards or backwards on a tile of rows, which stays in one core's cache throughout.

The network is a program that `network.program` writes: each row of it is an instruction and its operands.
An operand is a place in one of four flat arrays.

    tiles     this thread's activations and their gradients, each TILE rows of a width padded with zeros
    weights   the dense weights
    panels    a copy of each matrix and of its transpose, as products read them: LANES outputs at a time
    sums      this thread's sums of the weights' gradients, laid out like the weights
"""

import numpy as np
from numpy import float32, ndarray

from lowcross.jit.amx import HAS_AMX, amx_outer, amx_product, may_use_amx
from lowcross.jit.compiler import BLOCK, inner
from lowcross.jit.dense import activate, activate_backward, add_dots, dots_backward, gate, gate_backward
from lowcross.jit.intrinsics import matrix
from lowcross.jit.product import HAS_FAST_PAIRS, LANES, ROWS, VECTOR, multiply_patch, pair, transpose_square
from lowcross.jit.sparse import sparse_outer, sparse_product
from lowcross.network.spec import NORM_EPSILON

TILE = BLOCK  # rows
SQUARE = LANES * LANES  # The dense weights are stored, and divided among workers, in squares of this size.
# Two bfloat16 in one word. Where pairs are never used, no code is made for them.
PAIR = np.int32 if HAS_FAST_PAIRS or HAS_AMX else np.float32
# A tile's rows lie `width | SKEW` apart, an odd number of cache lines, so they do not evict each other.
SKEW = 16
(
    PAIR_COLUMNS,
    PAIR_ROWS,
    PRODUCT,
    PAIRED_PRODUCT,
    SPARSE_PRODUCT,
    OUTER,
    PAIRED_OUTER,
    SPARSE_OUTER,
    GATE,
    GATE_BACKWARD,
    ACTIVATE,
    ACTIVATE_BACKWARD,
    NORMALISE,
    NORMALISE_BACKWARD,
    DOTS,
    DOTS_BACKWARD,
) = range(16)
ADDING, FIRST_LAYER = 1, 2  # the flags of GATE_BACKWARD

_gate, _gate_backward = gate.serial, gate_backward.serial
_activate, _activate_backward = activate.serial, activate_backward.serial
_add_dots, _dots_backward = add_dots.serial, dots_backward.serial


def takes_bf16() -> bool:
    """Whether a program can multiply in bfloat16 here. Where it can, that is faster than float32."""
    return HAS_FAST_PAIRS or may_use_amx()


@inner
def fill_panels(
    weights: ndarray, panels: ndarray, transposes: ndarray, paired: bool, square: int, spare: ndarray
) -> None:
    """Copy one square of a matrix, and its transpose, to where products read them."""
    start, transposed = square * SQUARE, (len(transposes) + transposes[square]) * SQUARE
    if paired:
        transpose_square(weights, start, LANES, spare, 0)
        for at in range(0, SQUARE // 2, VECTOR):
            pair(weights, start + at, start + at + SQUARE // 2, panels, start // 2 + at)
            pair(spare, at, at + SQUARE // 2, panels, transposed // 2 + at)
    else:
        transpose_square(weights, start, LANES, panels, transposed)
        source, target = matrix(weights, start, 1, SQUARE), matrix(panels, start, 1, SQUARE)
        for at in range(SQUARE):
            target[0, at] = source[0, at]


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
def run(
    program: ndarray, tiles: ndarray, weights: ndarray, panels: ndarray, sums: ndarray, seed: int, row: int
) -> None:
    """Follow a program. The seed, and the number of the tile's first `row`, decide what dropout drops."""
    paired_tiles, paired_panels = tiles.view(PAIR), panels.view(PAIR)
    for line in range(len(program)):
        kind, n, m = program[line, 0], program[line, 1], program[line, 2]  # n is the first operand's width.
        a, b, c, d = program[line, 3], program[line, 4], program[line, 5], program[line, 6]
        weight, stride, other_stride = program[line, 7], n | SKEW, m | SKEW
        first, second = matrix(tiles, a, TILE, stride), matrix(tiles, b, TILE, stride)
        third, fourth = matrix(tiles, c, TILE, stride), matrix(tiles, d, TILE, stride)
        other = matrix(tiles, b, TILE, other_stride)  # the second operand, where that has the width m
        bias, grad_bias = matrix(weights, weight, 1, n)[0], matrix(sums, weight, 1, n)
        if kind == PAIR_COLUMNS:
            _pair_columns(tiles, b, a, n)
        elif kind == PAIR_ROWS:
            _pair_rows(tiles, b, a, n)
        elif kind == PRODUCT:
            _product(first, panels, weight, n, other, m, c)
        elif kind == PAIRED_PRODUCT:
            _paired_product(matrix(paired_tiles, a, TILE, stride), paired_panels, weight, n, other, m, c)
        elif kind == SPARSE_PRODUCT:
            sparse_product(first, panels, weight, n, other, m, c, tiles)
        elif kind == SPARSE_OUTER:
            sparse_outer(first, n, other, m, sums, weight, tiles)
        elif kind == OUTER:
            _outer(first, n, other, m, sums, weight, tiles)
        elif kind == PAIRED_OUTER:
            x = matrix(paired_tiles, a, TILE // 2, stride)
            _paired_outer(
                x, n, matrix(paired_tiles, b, TILE // 2, other_stride), m, sums, weight, paired_tiles
            )
        elif kind == GATE:
            _gate(second, third, bias, fourth, first)
        elif kind == GATE_BACKWARD:
            _gate_backward(first, second, third, bias, fourth, m & ADDING > 0, m & FIRST_LAYER > 0, grad_bias)
        elif kind == ACTIVATE:
            _activate(first, bias, m / 2**32, seed + b + row * n)
        elif kind == ACTIVATE_BACKWARD:
            _activate_backward(None, second, m / 2**32, first, grad_bias)
        elif kind == NORMALISE:
            _normalise(first, second, matrix(tiles, c, TILE, 1), matrix(weights, weight, 2, m))
        elif kind == NORMALISE_BACKWARD:
            affine, grad_affine = matrix(weights, weight, 2, m), matrix(sums, weight, 2, m)
            _normalise_backward(first, second, matrix(tiles, c, TILE, 1), affine, grad_affine)
        elif kind == DOTS:
            _add_dots(first, matrix(weights, weight, m, n), matrix(tiles, b, TILE, m))
        elif kind == DOTS_BACKWARD:
            head, grad_head = matrix(weights, weight, m, n), matrix(sums, weight, m, n)
            _dots_backward(matrix(tiles, b, TILE, m), first, head, third, d > 0, grad_head)
