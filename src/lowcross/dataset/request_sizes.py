"""Judges whether a log's requests are as they were shown, or were reshaped by what happened in them.

A log may give a clicked row the time of its click, or add a row for the click. The size of a row's request
then tells its label, and so does any comparison with the request's other rows.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lowcross.dataset.facts import RowFacts
from lowcross.features.comparison import ALONE
from lowcross.features.label import Labels
from lowcross.pipeline.requests import at_one_moment

_SAMPLE_ROWS = 200_000
_LEAST_POSITIVES = 20  # that must be found, or be missing, before anything is said


class RequestSizes(NamedTuple):
    """What the sizes of a log's requests show."""

    parted: bool = False  # whether rows of one id but of different times are different requests
    leak: str = ""  # how they tell the labels, if they do
    lateness: float = 0.0  # the seconds by which clicked rows follow their requests, if many exceed the delay


def judge_sizes(
    facts: Iterable[RowFacts], rows: int, labels: Labels, timed: bool, delay: float
) -> RequestSizes:
    """Look at a sample of whole requests, among so many rows."""
    ids, times, clicks = _sample(facts, rows // _SAMPLE_ROWS + 1, labels, timed)
    _, requests, sizes = np.unique(at_one_moment(ids, times), return_inverse=True, return_counts=True)
    alone, id_sizes = sizes[requests] == 1, np.unique(ids, return_counts=True)[1]
    # Where nearly every row has a time of its own, those are the times of scrolling or of logging.
    parted = timed and bool((~alone).sum() >= id_sizes[id_sizes > 1].sum() / 2)
    if labels[0].numeric or not len(ids):
        return RequestSizes(parted)
    opens = np.diff(ids, prepend=~ids[0]) != 0
    follows = alone & ~opens
    waits = times - times[np.maximum.accumulate(np.where(follows, 0, np.arange(len(ids))))]
    is_overdue = _are_positives(clicks, overdue := waits > delay)
    # A late click seldom comes first among the rows of its id, whereas a request of one row often does.
    later_moments = len(sizes) - len(id_sizes)
    seldom_first = 4 * (clicks & alone)[opens].mean() * later_moments < clicks[follows].sum()
    if seldom_first and (is_overdue or _are_positives(clicks, follows)):
        leak = "positive rows have later times than the other rows of their request"
        return RequestSizes(False, leak, float(np.quantile(waits[overdue], 0.99)) if is_overdue else 0.0)
    if _are_positives(clicks, alone):
        return RequestSizes(parted, "the rows that stand alone in their request are mostly positives")
    if size := _size_without_positives(requests, sizes, clicks):
        return RequestSizes(parted, f"no request of size {size} has a positive, as if each click added a row")
    return RequestSizes(parted)


def _sample(facts: Iterable[RowFacts], stride: int, labels: Labels, timed: bool) -> list[np.ndarray]:
    """The ids, the times and the first labels of some requests' rows, in the order of id and time."""
    pieces = []
    for rows in facts:
        times = rows.times if timed else np.zeros(len(rows.times))
        drawn = np.flatnonzero((rows.requests != ALONE) & (rows.requests % stride == 0) & np.isfinite(times))
        pieces.append((rows.requests[drawn], times[drawn], labels.clicks(rows.labels[drawn])[:, 0] > 0))
    ids, times, clicks = map(np.concatenate, zip(*pieces, strict=True))
    order = np.lexsort((times, ids))
    return [ids[order], times[order], clicks[order]]


def _are_positives(clicks: np.ndarray, rows: np.ndarray) -> bool:
    """Whether these rows hold many of the positives, and are more than halfway to holding nothing else."""
    if rows.all() or clicks[rows].sum() < max(_LEAST_POSITIVES, 0.05 * clicks.sum()):
        return False
    return bool(clicks[rows].mean() > (1 + clicks[~rows].mean()) / 2)


def _size_without_positives(requests: np.ndarray, sizes: np.ndarray, clicks: np.ndarray) -> int:
    """The smallest size of request that should have many positives, if it has none. Otherwise 0."""
    positives = np.bincount(requests, clicks)
    # A positive may be as likely in each row, or in each request. The lower count holds either way.
    expected = np.bincount(sizes, np.minimum(sizes * clicks.mean(), (positives > 0).mean()))
    size = int(np.argmax(expected >= _LEAST_POSITIVES))
    return 0 if positives[sizes == size].any() else size
