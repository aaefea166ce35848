"""Kernels that read and update the embedding table. Their twins are in `kernels.reference`."""

import numpy as np
from numba import prange
from numpy import float32, ndarray

from lowcross.jit.compiler import Threaded, load, prefetch, serial, store

AHEAD = 8  # how many items ahead of its use a table row is prefetched


@serial
def _filled(ids: ndarray, i: int, start: int, end: int) -> float32:
    """How many of a field's slots hold an id in row i, and at least one."""
    count = 0
    for slot in range(start, end):
        count += ids[i, slot] >= 0
    return float32(max(count, 1))


@Threaded
def gather(table: ndarray, scale: float, ids: ndarray, starts: ndarray, dense: ndarray, x0: ndarray) -> None:
    """Fill x0 with the dense values, then with each field's mean embedding."""
    size = table.shape[1]
    first = x0.shape[1] - (len(starts) - 1) * size
    for i in prange(len(x0)):
        for slot in range(ids.shape[1]):
            prefetch(table, max(ids[min(i + 1, len(x0) - 1), slot], 0))
        for j in range(first):
            x0[i, j] = store(x0, dense[i, j])
        for j in range(np.uint64(first), np.uint64(x0.shape[1])):
            x0[i, j] = 0
        for field in range(len(starts) - 1):
            share = float32(scale) / _filled(ids, i, starts[field], starts[field + 1])
            at = np.uint64(first + field * size)  # unsigned: no check for negative indices, so it vectorises
            for slot in range(starts[field], starts[field + 1]):
                row = ids[i, slot]
                if row >= 0:
                    for j in range(np.uint64(size)):
                        x0[i, at + j] = store(x0, load(x0[i, at + j]) + share * table[row, j])


@Threaded
def add_curves(knots: ndarray, positions: ndarray, offsets: ndarray, x0: ndarray) -> None:
    """Add to x0, at each number's offset, the point between the two knots around its position."""
    for i in prange(len(x0)):
        for curve in range(len(knots)):
            low = min(int(positions[i, curve]), knots.shape[1] - 2)
            part, at = positions[i, curve] - float32(low), np.uint64(offsets[curve])
            for j in range(np.uint64(knots.shape[2])):
                point = knots[curve, low, j] + part * (knots[curve, low + 1, j] - knots[curve, low, j])
                x0[i, at + j] = store(x0, load(x0[i, at + j]) + point)


@Threaded
def curves_backward(grad: ndarray, positions: ndarray, offsets: ndarray, grad_knots: ndarray) -> None:
    """Share each row's gradient between the two knots that it lay between."""
    for curve in prange(len(grad_knots)):
        at = np.uint64(offsets[curve])
        for i in range(len(grad)):
            low = min(int(positions[i, curve]), grad_knots.shape[1] - 2)
            part = positions[i, curve] - float32(low)
            for j in range(np.uint64(grad_knots.shape[2])):
                grad_knots[curve, low, j] += (float32(1) - part) * load(grad[i, at + j])
            for j in range(np.uint64(grad_knots.shape[2])):
                grad_knots[curve, low + 1, j] += part * load(grad[i, at + j])


@Threaded
def spread(grad: ndarray, ids: ndarray, starts: ndarray, out: ndarray) -> None:
    """Give each slot its share of its field's gradient. `out` is (rows, slots, size)."""
    size = out.shape[2]
    first = grad.shape[1] - (len(starts) - 1) * size
    for i in prange(len(grad)):
        for field in range(len(starts) - 1):
            share = float32(1) / _filled(ids, i, starts[field], starts[field + 1])
            at = np.uint64(first + field * size)
            for slot in range(starts[field], starts[field + 1]):
                weight = share if ids[i, slot] >= 0 else float32(0)
                for j in range(np.uint64(size)):
                    out[i, slot, j] = weight * load(grad[i, at + j])


@serial
def merge_repeats(ids: ndarray, grads: ndarray) -> int:
    """Sum the gradients of equal ids, moving ids and sums to the front. Returns how many there are."""
    bits = int(np.log2(len(ids) + 1)) + 2
    places = np.full(1 << bits, -1, np.int32)  # a hash table from an id to its place at the front
    count = 0
    for i in range(len(ids)):
        row = ids[i]
        if row < 0:
            continue
        probe = ((row * 0x9E3779B1) & 0xFFFFFFFF) >> (32 - bits)
        while places[probe] >= 0 and ids[places[probe]] != row:
            probe = (probe + 1) & (len(places) - 1)
        place = places[probe]
        if place < 0:
            places[probe], ids[count] = count, row
            for j in range(grads.shape[1]):
                grads[count, j] = grads[i, j]
            count += 1
        else:
            for j in range(grads.shape[1]):
                grads[place, j] += grads[i, j]
    return count


@Threaded
def update_rows(
    table: ndarray, lag: ndarray, squares: ndarray, rows: ndarray, grads: ndarray, factors: tuple
) -> None:
    """Step each of the distinct `rows`. `factors` is the gradients' scale and a `RowStep`, in float32."""
    grad_scale, rate, beta, epsilon, lag_rate = factors
    for i in prange(len(rows)):
        coming = rows[min(i + AHEAD, len(rows) - 1)]
        prefetch(table, coming)
        prefetch(lag, coming)
        prefetch(squares, coming)
        row, total = rows[i], float32(0)
        for j in range(table.shape[1]):
            total += grads[i, j] * grads[i, j]
        squares[row] = beta * squares[row] + total * grad_scale * grad_scale / float32(table.shape[1])
        stride = rate * grad_scale / (np.sqrt(squares[row]) + epsilon)
        for j in range(table.shape[1]):
            table[row, j] -= stride * grads[i, j]
        for j in range(lag.shape[1]):
            lag[row, j] += lag_rate * stride * grads[i, j]
