"""A linear layer for scoring. Each row's sums run in one fixed order, so no score depends on its batch."""

import numpy as np
from numpy import ndarray, uint64

from lowcross.jit.compiler import serial
from lowcross.jit.product import LANES, ROWS, multiply_patch

_CACHE_LINE = 64  # bytes


def pack(weight: ndarray) -> ndarray:
    """Cut an (inputs, outputs) matrix into panels of LANES outputs, each starting on a cache line."""
    inputs, outputs = weight.shape
    size = inputs * (outputs + -outputs % LANES)
    memory = np.zeros(size + _CACHE_LINE // 4, np.float32)
    start = -memory.ctypes.data % _CACHE_LINE // 4
    panels = memory[start : start + size].reshape(-1, inputs, LANES)
    for index, panel in enumerate(panels):
        part = weight[:, index * LANES : (index + 1) * LANES]
        panel[:, : part.shape[1]] = part
    return panels


@serial
def linear(x: ndarray, panels: ndarray, bias: ndarray, floor: np.float32) -> ndarray:
    """max(x·weight + bias, floor), where `panels` is the packed weight."""
    out = np.empty((len(x), len(bias)), np.float32)
    patch = np.empty((ROWS, LANES), np.float32)
    whole = len(x) - len(x) % ROWS
    last_rows = np.zeros((ROWS, x.shape[1]), np.float32)  # padded, so that they fill a patch too
    for i in range(len(x) - whole):
        for j in range(x.shape[1]):
            last_rows[i, j] = x[whole + i, j]
    for index in range(len(panels)):
        first, count = uint64(index * LANES), uint64(min(LANES, len(bias) - index * LANES))
        for row in range(0, len(x), ROWS):
            multiply_patch(x[row:] if row < whole else last_rows, panels[index], patch, 0, 0, False)
            for i in range(min(ROWS, len(x) - row)):
                for j in range(count):
                    value = patch[i, j] + bias[first + j]
                    out[row + i, first + j] = floor if value < floor else value
    return out
