"""Kernels that set a row beside the other rows of its request, and beside its user's history."""

import numpy as np
from numpy import float32, float64, ndarray, uint32

from lowcross.jit.compiler import in_place, inner, serial

_BUCKETS = 4096  # of the index of a history's terms
# Scaling by quantiles would set 1 and 1.0000001 far apart, and processors differ in which of them they give.
# So cosines are summed in float64, and then rounded to so many steps.
_STEPS = 1 << 16


@in_place
def compare_rows(
    values: ndarray, order: ndarray, bounds: ndarray, smallest: int, largest: int, sums: ndarray, out: ndarray
) -> None:
    """Write each row's ranks, its distances from the mean, the size of its request and a 1 into `out`.

    Between two `bounds`, `order` holds the rows of one request, which is skipped if it is too small or large.
    `values` is (rows, n), `out` is (rows, 2n + 2) and starts at zero, and `sums` is room for n numbers.
    """
    columns = values.shape[1]
    middling = np.sqrt(smallest * largest)  # So the 0 of a row that stands alone lies among the usual sizes.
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
            result[2 * columns] = np.log(count / middling) / 2
            result[2 * columns + 1] = 1


@inner
def _summarise(cosines: ndarray, count: int, out: ndarray) -> None:
    """The mean, the best, the mean of the best three and the newest of some cosines, or zeros for none."""
    total, first, second, third = 0.0, -1.0, -1.0, -1.0
    for place in range(count):
        total += cosines[place]
    for place in range(count):
        cosine = cosines[place]
        if cosine > third:
            first, second, third = max(first, cosine), max(second, min(first, cosine)), min(second, cosine)
    if count:
        best = first + (second if count > 1 else 0) + (third if count > 2 else 0)
        for place, value in enumerate((total / count, first, best / min(count, 3), cosines[0])):
            out[place] = np.rint(value * _STEPS) / _STEPS


@serial
def liken_vectors(
    rows: ndarray,
    starts: ndarray,
    spans: ndarray,
    vectors: ndarray,
    item_spans: ndarray,
    item_vectors: ndarray,
    out: ndarray,
) -> None:
    """Summarise the cosines between each row's candidate and the items of its history.

    History h belongs to the rows from `rows[h]` on, and has the items from `starts[h]` on. The spans say
    where the vector of each candidate and of each item lies. Vectors have length 1.
    """
    cosines = np.empty(len(item_spans))
    for history in range(len(rows) - 1):
        count = starts[history + 1] - starts[history]
        for row in range(rows[history], rows[history + 1]):
            candidate = vectors[spans[row, 0]]
            for place in range(count):
                item, cosine = item_vectors[item_spans[starts[history] + place, 0]], 0.0
                for axis in range(len(candidate)):
                    cosine += float64(candidate[axis]) * item[axis]
                cosines[place] = cosine
            _summarise(cosines, count, out[row])


@serial
def liken_terms(
    rows: ndarray,
    starts: ndarray,
    spans: ndarray,
    terms: ndarray,
    weights: ndarray,
    item_spans: ndarray,
    item_terms: ndarray,
    item_weights: ndarray,
    out: ndarray,
) -> None:
    """The same for sparse vectors, which are the hashes of some terms and their weights.

    A history becomes an inverted index, so a candidate meets only the items with which it shares a term.
    """
    most = 1  # terms in a history
    for history in range(len(rows) - 1):
        size = 1
        for item in range(starts[history], starts[history + 1]):
            size += item_spans[item, 1] - item_spans[item, 0]
        most = max(most, size)
    # Each bucket is a chain of postings, which count from 1: its term, its item's place, and the next one.
    heads, postings = np.zeros(_BUCKETS, np.int32), np.empty((most, 3), np.int32)
    cosines = np.empty(len(item_spans))
    for history in range(len(rows) - 1):
        count, used = starts[history + 1] - starts[history], 0
        for place in range(count):
            for at in range(item_spans[starts[history] + place, 0], item_spans[starts[history] + place, 1]):
                bucket, used = item_terms[at] & _BUCKETS - 1, used + 1
                postings[used, 0], postings[used, 1], postings[used, 2] = at, place, heads[bucket]
                heads[bucket] = used
        for row in range(rows[history], rows[history + 1]):
            for place in range(count):
                cosines[place] = 0
            for at in range(spans[row, 0], spans[row, 1]):
                posting = uint32(heads[terms[at] & _BUCKETS - 1])
                while posting:
                    other = uint32(postings[posting, 0])
                    if item_terms[other] == terms[at]:
                        cosines[uint32(postings[posting, 1])] += float64(weights[at]) * item_weights[other]
                    posting = uint32(postings[posting, 2])
            _summarise(cosines, count, out[row])
        for at in range(1, used + 1):
            heads[item_terms[postings[at, 0]] & _BUCKETS - 1] = 0
