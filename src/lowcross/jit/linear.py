"""A linear layer for scoring. Each row's sums run in one fixed order, so no score depends on its batch.

Inputs are summed a block at a time. Where all rows agree in a block, as the candidates of one request do in
its context, that block is multiplied only once.
"""

import numpy as np
from numpy import ndarray

from lowcross.arrays import aligned_zeros
from lowcross.jit.compiler import in_place, inner
from lowcross.jit.intrinsics import add_scaled, matrix
from lowcross.jit.product import LANES, ROWS, multiply_patch

_FEW_OUTPUTS = LANES // 4  # So few would leave most of a panel empty, and are taken one at a time.
_BLOCK = 64  # inputs
_GROUP = 128  # rows, whose sums stay in the cache until they are finished
_NO_GATE = np.empty((0, 0), np.float32)


class Linear:
    """x -> x·weight + bias, perhaps followed by ReLU."""

    def __init__(self, weight: ndarray, bias: ndarray, relu: bool = False) -> None:
        inputs, outputs = weight.shape
        self._bias, self._floor = np.array(bias, np.float32), np.float32(0 if relu else -np.inf)
        self._rows = (
            np.array(weight.T, np.float32, order="C") if outputs <= _FEW_OUTPUTS and not relu else None
        )
        self._panels = aligned_zeros((-(-outputs // LANES), inputs, LANES))
        for index, panel in enumerate(self._panels):
            part = weight[:, index * LANES : (index + 1) * LANES]
            panel[:, : part.shape[1]] = part

    def __call__(self, x: ndarray) -> ndarray:
        if self._rows is None:
            return self.gated(_NO_GATE, x, _NO_GATE)
        _dots(
            np.ascontiguousarray(x),
            self._rows,
            self._bias,
            out := np.empty((len(x), len(self._bias)), np.float32),
        )
        return out

    def gated(self, gate: ndarray, x: ndarray, residual: ndarray) -> ndarray:
        """gate * (x·weight + bias) + residual"""
        out = np.empty((len(x), len(self._bias)), np.float32)
        spare = np.empty(ROWS * x.shape[1] + (_GROUP + ROWS) * (len(self._panels) + 1) * LANES, np.float32)
        gate, x, residual = map(np.ascontiguousarray, (gate, x, residual))
        _multiply(
            x,
            self._panels,
            self._bias,
            self._floor,
            gate,
            residual,
            spare,
            np.empty(-(-x.shape[1] // _BLOCK), bool),
            out,
        )
        return out


@in_place
def _dots(x: ndarray, rows: ndarray, bias: ndarray, out: ndarray) -> None:
    for i in range(len(x)):
        for output in range(len(rows)):
            total = np.float32(0)
            for j in range(x.shape[1]):
                total += x[i, j] * rows[output, j]
            out[i, output] = total + bias[output]


@in_place
def _multiply(
    x: ndarray,
    panels: ndarray,
    bias: ndarray,
    floor: np.float32,
    gate: ndarray,
    residual: ndarray,
    spare: ndarray,
    shared: ndarray,
    out: ndarray,
) -> None:
    inputs, outputs = x.shape[1], len(bias)
    sums = matrix(spare, ROWS * (inputs + LANES), _GROUP, (len(panels) + 1) * LANES)
    for first in range(0, len(x), _GROUP):
        group = x[first : first + _GROUP]
        _sum_products(group, panels, spare, shared, sums)
        for i in range(len(group)):
            if len(gate):
                for j in range(outputs):
                    out[first + i, j] = gate[first + i, j] * (sums[i, j] + bias[j]) + residual[first + i, j]
            else:
                for j in range(outputs):
                    value = sums[i, j] + bias[j]
                    out[first + i, j] = floor if value < floor else value


@inner
def _sum_products(x: ndarray, panels: ndarray, spare: ndarray, shared: ndarray, sums: ndarray) -> None:
    inputs, whole = x.shape[1], len(x) - len(x) % ROWS
    last_rows, once = matrix(spare, 0, ROWS, inputs), matrix(spare, ROWS * inputs, ROWS, LANES)
    for i in range(ROWS if whole < len(x) else 0):  # The last rows are padded, so that they fill a patch too.
        for j in range(inputs):
            last_rows[i, j] = x[whole + i, j] if whole + i < len(x) else 0
    for block in range(len(shared)):
        shared[block] = len(x) > ROWS and _agree(x, block * _BLOCK)
    for index in range(len(panels)):
        for block in range(len(shared)):
            start = block * _BLOCK
            panel = matrix(panels, (index * inputs + start) * LANES, min(_BLOCK, inputs - start), LANES)
            for row in range(0, ROWS if shared[block] else len(x), ROWS):
                left = (
                    matrix(x, row * inputs + start, ROWS, inputs)
                    if row < whole
                    else matrix(last_rows, start, ROWS, inputs)
                )
                patch = (
                    once
                    if shared[block]
                    else matrix(sums, row * sums.shape[1] + index * LANES, ROWS, sums.shape[1])
                )
                multiply_patch(left, panel, patch, 0, 0, block > 0 and not shared[block])
            for i in range(len(x) if shared[block] else 0):
                for j in range(0 if block else LANES):
                    sums[i, index * LANES + j] = 0
                add_scaled(sums, i, index * LANES, 1, once, 0, 0, LANES)


@inner
def _agree(x: ndarray, start: int) -> bool:
    """Whether all rows hold the same in a block of columns."""
    block = matrix(x, start, len(x), x.shape[1])
    for i in range(1, len(x)):
        differences = 0
        for j in range(min(_BLOCK, x.shape[1] - start)):
            differences += block[i, j] != block[0, j]
        if differences:
            return False
    return True
