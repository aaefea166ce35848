"""Kernels that read and update the embedding table, in float32. Their twins are in `kernels.reference`."""

import numpy as np
from numba import prange
from numpy import float32, ndarray, uint64

from lowcross.jit.compiler import BLOCK, Threaded, in_place, inner, serial
from lowcross.jit.intrinsics import add_scaled, prefetch
from lowcross.network.attention import LIKENESS_EPSILON

AHEAD = 8  # how many items ahead of its use a table row is prefetched


@inner
def _share(ids: ndarray, i: int, start: int, end: int) -> float32:
    """Each id's share of a field's mean in row i."""
    if end - start < 2:
        return float32(1)
    count = 0
    for slot in range(start, end):
        count += ids[i, slot] >= 0
    return float32(1) / float32(count + (count == 0))


@inner
def _repeats(ids: ndarray, i: int, start: int, end: int) -> bool:
    """Whether a field holds the same ids in row i as in the row before."""
    differences = 0
    for slot in range(uint64(start), uint64(end if ids[i, start] == ids[i - 1, start] else start + 1)):
        differences += ids[i, slot] != ids[i - 1, slot]
    return differences == 0


@Threaded
def gather(
    table: ndarray, scale: float, ids: ndarray, starts: ndarray, values: ndarray, dense: int, x0: ndarray
) -> None:
    """Fill x0 with the first `dense` values, then with each field's mean embedding."""
    size = table.shape[1]
    for block in prange(-(-len(ids) // BLOCK)):
        for i in range(int(block) * BLOCK, min(len(ids), (int(block) + 1) * BLOCK)):
            for slot in range(ids.shape[1] if i + 1 < len(ids) else 0):
                prefetch(table, ids[i + 1, slot])
            for j in range(dense):
                x0[i, j] = values[i, j]
            # Unsigned indices need no check, so they vectorise.
            for j in range(uint64(dense), uint64(x0.shape[1])):
                x0[i, j] = 0
            for field in range(len(starts) - 1):
                start, end, column = starts[field], starts[field + 1], dense + field * size
                if end - start > 1 and i % BLOCK and _repeats(ids, i, start, end):  # as within a request
                    add_scaled(x0, i, column, 1, x0, i - 1, column, size)
                    continue
                share = float32(scale) * _share(ids, i, start, end)
                for slot in range(start, end):
                    if ids[i, slot] >= 0:
                        add_scaled(x0, i, column, share, table, ids[i, slot], 0, size)


@serial
def attend(table: ndarray, ids: ndarray, candidates: ndarray, weights: ndarray, out: ndarray) -> None:
    """Pool each row's list. Its twin is `network.attention.attend`."""
    size, likeness = table.shape[1], np.empty(ids.shape[1], float32)
    for i in range(len(ids)):
        length = highest = total = pooled_likeness = float32(0)
        for j in range(size):
            length += candidates[i, j] * candidates[i, j]
            out[i, j] = 0
        for slot in range(ids.shape[1]):
            if ids[i, slot] >= 0:
                row, dot, square = table[ids[i, slot]], float32(0), float32(0)
                for j in range(size):
                    dot += row[j] * candidates[i, j]
                    square += row[j] * row[j]
                likeness[slot] = dot / np.sqrt((square + LIKENESS_EPSILON) * (length + LIKENESS_EPSILON))
                score = likeness[slot] * weights[0]
                highest = score if slot == 0 or score > highest else highest
        for slot in range(ids.shape[1]):
            if ids[i, slot] >= 0:
                share = np.exp(likeness[slot] * weights[0] - highest)
                total += share
                pooled_likeness += share * likeness[slot]
                add_scaled(out, i, 0, share, table, ids[i, slot], 0, size)
        for j in range(size):
            out[i, j] = (out[i, j] + pooled_likeness * weights[1 + j]) / total


@inner
def _between(knots: ndarray, values: ndarray, i: int, curve: int) -> tuple[int, float32]:
    """The knot below row i's position on a curve, and the part of the way to the next one."""
    position = values[i, values.shape[1] - len(knots) + curve]
    low = int(position) if position < knots.shape[1] - 2 else knots.shape[1] - 2
    return low, position - float32(low)


@Threaded
def add_curves(knots: ndarray, values: ndarray, offsets: ndarray, x0: ndarray) -> None:
    """Add to x0, at each number's offset, the point between the two knots around its position."""
    for i in prange(len(values)):
        for curve in range(len(knots)):
            low, part = _between(knots, values, np.int64(i), curve)
            add_scaled(x0, i, offsets[curve], float32(1) - part, knots[curve], low, 0, knots.shape[2])
            add_scaled(x0, i, offsets[curve], part, knots[curve], low + 1, 0, knots.shape[2])


@in_place
def curves_backward(grad: ndarray, values: ndarray, offsets: ndarray, grad_knots: ndarray) -> None:
    """Share each row's gradient between the two knots that it lay between."""
    size = grad_knots.shape[2]
    for i in range(len(values)):
        for curve in range(len(grad_knots)):
            low, part = _between(grad_knots, values, i, curve)
            add_scaled(grad_knots[curve], low, 0, float32(1) - part, grad, i, offsets[curve], size)
            add_scaled(grad_knots[curve], low + 1, 0, part, grad, i, offsets[curve], size)


@Threaded
def spread(grad: ndarray, ids: ndarray, starts: ndarray, out: ndarray) -> None:
    """Add to each slot its share of its field's gradient. `out` is (rows * slots, size)."""
    size = out.shape[1]
    dense = grad.shape[1] - (len(starts) - 1) * size
    for i in prange(len(grad)):
        for field in range(len(starts) - 1):
            share = _share(ids, np.int64(i), starts[field], starts[field + 1])
            for slot in range(starts[field], starts[field + 1]):
                if ids[i, slot] >= 0:
                    add_scaled(
                        out, np.int64(i) * ids.shape[1] + slot, 0, share, grad, i, dense + field * size, size
                    )


def places_for(ids: int) -> int:
    """The size of the hash table with which `sum_by_id` takes so many ids."""
    return 1 << (ids + ids // 2).bit_length()


@in_place
def sum_by_id(
    grad: ndarray,
    ids: ndarray,
    starts: ndarray,
    owners: ndarray,
    owner: int,
    places: ndarray,
    rows: ndarray,
    sums: ndarray,
) -> int:
    """From the gradient of x0's embeddings, list the distinct table `rows` and the `sums` of their gradients.

    It takes the fields of one `owner`. Returns how many rows it has listed.
    """
    size, count = sums.shape[1], 0
    dense = grad.shape[1] - (len(starts) - 1) * size
    for at in range(len(places)):
        places[at] = -1
    for i in range(len(ids)):
        for field in range(len(starts) - 1):
            if owners[field] != owner:
                continue
            share = _share(ids, i, starts[field], starts[field + 1])
            for slot in range(starts[field], starts[field + 1]):
                row = ids[i, slot]
                if row < 0:
                    continue
                at = row * 0x9E3779B97F4A7C1 >> 32 & len(places) - 1
                while places[at] >= 0 and rows[places[at]] != row:
                    at = at + 1 & len(places) - 1
                if places[at] < 0:
                    places[at], rows[count] = count, row
                    for j in range(size):
                        sums[count, j] = 0
                    count += 1
                add_scaled(sums, places[at], 0, share, grad, i, dense + field * size, size)
    return count


@Threaded
def update_rows(
    table: ndarray,
    lag: ndarray,
    squares: ndarray,
    rows: ndarray,
    grads: ndarray,
    grad_scale: float32,
    step: ndarray,
) -> None:
    """Step each of the distinct `rows`. `step` is a `RowStep` in float32."""
    rate, beta, epsilon, lag_rate = step[0], step[1], step[2], step[3]
    size = table.shape[1]
    for i in prange(len(rows)):
        if i + AHEAD < len(rows):
            coming = rows[np.int64(i) + AHEAD]
            prefetch(table, coming)
            prefetch(lag, coming)
            prefetch(squares, coming)
        row, total = rows[i], float32(0)
        for j in range(size):
            total += grads[i, j] * grads[i, j]
        squares[row] = beta * squares[row] + total * grad_scale * grad_scale / float32(size)
        stride = rate * grad_scale / (np.sqrt(squares[row]) + epsilon)
        add_scaled(table, row, 0, -stride, grads, i, 0, size)
        add_scaled(lag, row, 0, lag_rate * stride, grads, i, 0, lag.shape[1])
