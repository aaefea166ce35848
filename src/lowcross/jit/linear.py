"""A linear layer for scoring. Each row's sums run in one fixed order, so no score depends on its batch."""

import numpy as np
from numpy import ndarray

from lowcross.arrays import aligned_zeros
from lowcross.jit.compiler import in_place
from lowcross.jit.intrinsics import matrix
from lowcross.jit.product import LANES, ROWS, multiply_patch

_FEW_OUTPUTS = LANES // 4  # So few would leave most of a panel empty, and are taken one at a time.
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
        out, spare = (
            np.empty((len(x), len(self._bias)), np.float32),
            np.empty(ROWS * (LANES + x.shape[1]), np.float32),
        )
        _multiply(np.ascontiguousarray(x), self._panels, self._bias, self._floor, gate, residual, spare, out)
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
    out: ndarray,
) -> None:
    inputs, outputs, whole = x.shape[1], len(bias), len(x) - len(x) % ROWS
    patch, last_rows = matrix(spare, 0, ROWS, LANES), matrix(spare, ROWS * LANES, ROWS, inputs)
    for i in range(ROWS if whole < len(x) else 0):  # The last rows are padded, so that they fill a patch too.
        for j in range(inputs):
            last_rows[i, j] = x[whole + i, j] if whole + i < len(x) else 0
    for index in range(len(panels)):
        first, count = index * LANES, min(LANES, outputs - index * LANES)
        for row in range(0, len(x), ROWS):
            multiply_patch(
                matrix(x, row * inputs, ROWS, inputs) if row < whole else last_rows,
                panels[index],
                patch,
                0,
                0,
                False,
            )
            corner, shift = row * outputs + first, matrix(bias, first, 1, count)
            results, factors = matrix(out, corner, ROWS, outputs), matrix(gate, corner, ROWS, outputs)
            addends = matrix(residual, corner, ROWS, outputs)
            for i in range(min(ROWS, len(x) - row)):
                if len(gate):
                    for j in range(count):
                        results[i, j] = factors[i, j] * (patch[i, j] + shift[0, j]) + addends[i, j]
                else:
                    for j in range(count):
                        value = patch[i, j] + shift[0, j]
                        results[i, j] = floor if value < floor else value
