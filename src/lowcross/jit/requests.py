"""Kernels that set a row beside the other rows of its request, and beside its user's history."""

import numpy as np
from numpy import float32, ndarray

from lowcross.jit.compiler import in_place, inner


@in_place
def compare_rows(
    values: ndarray, order: ndarray, bounds: ndarray, smallest: int, largest: int, sums: ndarray, out: ndarray
) -> None:
    """Write each row's ranks, its distances from the mean, and the size of its request into `out`.

    Between two `bounds`, `order` holds the rows of one request, which is skipped if it is too small or large.
    `values` is (rows, n), `out` is (rows, 2n + 1) and starts at zero, and `sums` is room for n numbers.
    """
    columns = values.shape[1]
    for request in range(len(bounds) - 1):
        start, count = bounds[request], bounds[request + 1] - bounds[request]
        if not smallest <= count <= largest:
            continue
        for column in range(columns):
            sums[column] = 0
        for place in range(start, start + count):
            for column in range(columns):
                sums[column] += values[order[place], column]
        for place in range(start, start + count):
            row, result = values[order[place]], out[order[place]]
            for other in range(start, start + count):
                rival = values[order[other]]
                for column in range(columns):
                    result[column] += float32(row[column] > rival[column]) - float32(
                        row[column] < rival[column]
                    )
            for column in range(columns):
                result[column] /= max(count - 1, 1)
                result[columns + column] = row[column] - sums[column] / count
            result[2 * columns] = np.log(1 + count) / 2


@inner
def _summarise(cosines: ndarray, count: int, out: ndarray) -> None:
    """The mean, the best, the mean of the best three and the newest of some cosines, or zeros for none."""
    total, first, second, third = 0.0, -1.0, -1.0, -1.0
    for place in range(count):
        cosine = cosines[place]
        total += cosine
        first, second, third = (
            max(first, cosine),
            max(second, min(first, cosine)),
            max(third, min(second, cosine)),
        )
    if count:
        best = first + (second if count > 1 else 0) + (third if count > 2 else 0)
        out[0], out[1], out[2], out[3] = total / count, first, best / min(count, 3), cosines[0]


@in_place
def liken_vectors(
    candidates: ndarray, histories: ndarray, vectors: ndarray, cosines: ndarray, out: ndarray
) -> None:
    """Summarise the cosines between each row's candidate and the items of its history.

    Both are given as rows of `vectors`, which have length 1. A history is padded with -1.
    """
    for row in range(len(candidates)):
        candidate, count = vectors[candidates[row]], 0
        for item in histories[row]:
            if item >= 0:
                cosine = float32(0)
                for axis in range(len(candidate)):
                    cosine += candidate[axis] * vectors[item, axis]
                cosines[count] = cosine
                count += 1
        _summarise(cosines, count, out[row])


@in_place
def liken_terms(
    candidates: ndarray,
    histories: ndarray,
    offsets: ndarray,
    terms: ndarray,
    weights: ndarray,
    candidate: ndarray,
    cosines: ndarray,
    out: ndarray,
) -> None:
    """The same for the rows of a sparse matrix. `candidate` holds a zero for each of its columns."""
    for row in range(len(candidates)):
        start, stop, count = offsets[candidates[row]], offsets[candidates[row] + 1], 0
        for place in range(start, stop):
            candidate[terms[place]] = weights[place]
        for item in histories[row]:
            if item >= 0:
                cosine = float32(0)
                for place in range(offsets[item], offsets[item + 1]):
                    cosine += candidate[terms[place]] * weights[place]
                cosines[count] = cosine
                count += 1
        for place in range(start, stop):
            candidate[terms[place]] = 0
        _summarise(cosines, count, out[row])
