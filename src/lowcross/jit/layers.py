"""Linear layers on a tile of rows, for `jit.step`. Widths are padded with zeros to a multiple of LANES.

A layer is a row of integers, with the columns below. Its weights stay where the optimiser keeps them, in one
flat vector, and are copied for each step into `packed`: panels of LANES outputs, then those of the transpose.
Each worker adds up gradients in its own `sums`: a padded (inputs, outputs) matrix, then the bias.
`buffers` holds two rows, of int32 if products are in bfloat16 and else of float32.
"""

import numpy as np
from numpy import ndarray, uint64

from lowcross.jit.compiler import serial
from lowcross.jit.product import LANES, ROWS, multiply_patch, operand, patches

INPUTS, OUTPUTS, WEIGHT, INPUT_STRIDE, OUTPUT_STRIDE, BIAS, PACKED, SUMS = range(8)  # BIAS is -1 for none.


@serial
def padded(width: int) -> int:
    """The width of a tile that holds so many columns."""
    return -(-width // LANES) * LANES


@serial
def matrix(memory: ndarray, rows: int, columns: int) -> ndarray:
    """The start of a flat array, as a matrix."""
    return memory[: rows * columns].reshape((rows, columns))


@serial
def pack(
    layer: ndarray,
    weights: ndarray,
    packed: ndarray,
    scratch: ndarray,
    buffer: ndarray,
    share: int,
    shares: int,
) -> None:
    """Copy this worker's share of a layer's panels."""
    for side in range(2):
        inputs, outputs = layer[INPUTS + side], layer[OUTPUTS - side]
        down, across = uint64(layer[INPUT_STRIDE + side]), uint64(layer[OUTPUT_STRIDE - side])
        panel, source = matrix(scratch, padded(inputs), LANES), weights[layer[WEIGHT] :]
        for first in range((share + side) % shares * LANES, outputs, shares * LANES):
            count = min(LANES, outputs - first)
            for i in range(inputs if count == LANES else 0, len(panel)):
                for j in range(LANES):
                    panel[i, j] = 0
            for i in range(uint64(inputs)):
                for j in range(uint64(count)):
                    panel[i, j] = source[i * down + (uint64(first) + j) * across]
            ready = operand(panel, buffer, 0)
            place = packed[layer[PACKED] + (side * padded(outputs) + first) * len(ready) :]
            for i in range(uint64(len(ready))):
                for j in range(uint64(LANES)):
                    place[i * uint64(LANES) + j] = ready[i, j]


@serial
def apply(
    layer: ndarray, side: int, packed: ndarray, x: ndarray, out: ndarray, add: bool, buffers: ndarray
) -> None:
    """out = x·weight, or on side 1 x·weight.T. With `add`, that is added to `out`."""
    left = operand(x, buffers[0], 1)
    for first in range(0, out.shape[1], LANES):
        panel = matrix(
            packed[layer[PACKED] + (side * out.shape[1] + first) * left.shape[1] :], left.shape[1], LANES
        )
        columns = out[:, first : first + LANES]
        for row in range(0, len(x), ROWS):
            multiply_patch(left, panel, columns, row, 0, add)


@serial
def add_gradients(layer: ndarray, x: ndarray, grad: ndarray, sums: ndarray, buffers: ndarray) -> None:
    """Add to the layer's sums, given its input and the gradient of its output."""
    own = matrix(sums[layer[SUMS] :], x.shape[1] + 1, grad.shape[1])
    patches(operand(x, buffers[0], 0).T, operand(grad, buffers[1], 0), own[:-1], True)
    bias = own[-1]
    for i in range(len(grad) if layer[BIAS] >= 0 else 0):
        for j in range(len(bias)):
            bias[j] += grad[i, j]


@serial
def collect(layer: ndarray, sums: ndarray, grads: ndarray, share: int, shares: int) -> None:
    """Move all workers' sums to the optimiser's gradients, for this worker's share of the inputs."""
    inputs, outputs, width = layer[INPUTS], uint64(layer[OUTPUTS]), padded(layer[OUTPUTS])
    total = np.empty(outputs, np.float32)
    for i in range((inputs + 1) * share // shares, (inputs + 1) * (share + 1) // shares):
        is_bias = i == inputs
        if is_bias and layer[BIAS] < 0:
            break
        start, first = (
            uint64(layer[SUMS] + (padded(inputs) if is_bias else i) * width),
            layer[BIAS] if is_bias else layer[WEIGHT] + i * layer[INPUT_STRIDE],
        )
        for worker in range(len(sums)):
            for j in range(outputs):
                total[j] = sums[worker, start + j] + (total[j] if worker else np.float32(0))
            for j in range(outputs):
                sums[worker, start + j] = 0
        stride = uint64(1 if is_bias else layer[OUTPUT_STRIDE])
        for j in range(outputs):
            grads[uint64(first) + j * stride] += total[j]
