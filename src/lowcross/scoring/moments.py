"""Makes metrics within groups compare rows as they would have been ranked at one moment.

Over time, each click raises a user's later scores and each non-click lowers them. Compared across time, a
click therefore seems to lose to the rows that follow it, although no ranking was ever wrong.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lowcross.arrays import Arrays
from lowcross.model.scorer import Scorer
from lowcross.pipeline.batch import ALONE
from lowcross.pipeline.circumstances import joint_keys, keyed_columns
from lowcross.pipeline.pipeline import Pipeline
from lowcross.scoring.metrics import numbered

_BLOCK_BYTES = 16 << 20
_LEAST_STEPS = 20  # changes of a score, before anything is said of what it follows


class Lists(NamedTuple):
    """For each row, the rows that it is ranked among, and the unit that intervals take to be independent."""

    numbers: np.ndarray
    units: np.ndarray
    are_requests: bool

    def span_time(self, times: np.ndarray, delay: float) -> bool:
        """Whether more than a few rows came late enough to know the label of another in their list."""
        starts = np.full(self.numbers.max() + 1, np.inf)
        np.fmin.at(starts, self.numbers, times)
        return bool((times - starts[self.numbers] > delay).mean() > 0.01)


def ranked_lists(groups: np.ndarray | None, requests: np.ndarray | None) -> Lists | None:
    """The requests, if there are any and each lies within a group, as with users. Otherwise the groups."""
    if requests is not None:
        requests = numbered(np.where(requests == ALONE, np.arange(len(requests)), requests))
    if requests is None or (np.bincount(requests) == 1).sum() > len(requests) / 2:
        return None if groups is None else Lists(numbered(groups), numbered(groups), False)
    if groups is None:
        return Lists(requests, requests, True)
    both, units = numbered(joint_keys(groups, requests)), numbered(groups)
    return Lists(both, units, True) if both.max() <= 1.1 * requests.max() else Lists(units, units, False)


# Given a sample of rows and their lists' numbers, the scores that rank each list at one moment, or NaN.
Rescorer = Callable[[Arrays, np.ndarray], np.ndarray]


def logits_at_one_moment(
    pipeline: Pipeline,
    scorer: Scorer,
    encoded: Arrays,
    rows: np.ndarray,
    lists: np.ndarray,
    times: np.ndarray,
) -> np.ndarray:
    """Score some rows again, so that no live feature knows a label of its row's own list.

    Each row reads each live key as the first row of its list with that key did. So in a user's list, the
    user's counts stay as they were at the start, while each item's are those of its own time.

    Args:
        encoded: The `codes`, `values` and `live_keys` of the `rows`, and perhaps of others.
    """
    assert pipeline.live
    order, donors = np.argsort(times, kind="stable"), {}
    for name, keys in zip(keyed_columns(pipeline.live), encoded["live_keys"][rows].T, strict=True):
        if name in scorer.encoder.places:
            pairs = joint_keys(keys, lists)
            _, first, pair = np.unique(pairs[order], return_index=True, return_inverse=True)
            donors[name] = np.empty_like(rows)
            donors[name][order] = rows[order[first[pair]]]
    size, logits = max(_BLOCK_BYTES // scorer.encoder.layout.row_bytes, 1), []
    for block in (slice(start, start + size) for start in range(0, len(rows), size)):
        codes, values = encoded["codes"][rows[block]], encoded["values"][rows[block]]
        for name, donor in donors.items():
            slots, columns = scorer.encoder.places[name]
            codes[:, slots] = encoded["codes"][donor[block, None], slots]
            values[:, columns] = encoded["values"][donor[block, None], columns]
        logits.append(scorer.logits(codes, values))
    return np.concatenate(logits)


def column_at_one_moment(
    scores: np.ndarray, labels: np.ndarray, lists: np.ndarray, times: np.ndarray
) -> np.ndarray:
    """What a column of scores would have been at one moment, as far as its steps over time tell.

    A score that only goes up after clicks and down after non-clicks is a running click rate, which gives all
    of a list's rows the same score at any moment. One that follows the earlier labels in part cannot be
    known, and is NaN. Any other is taken as it is.
    """
    order = np.lexsort((times, lists))
    order = order[~np.isnan(labels[order])]
    ordered, owners = scores[order], lists[order]
    starts = np.flatnonzero(np.r_[True, (np.diff(ordered) != 0) | (np.diff(owners) != 0)])
    steps = np.flatnonzero(np.diff(owners[starts]) == 0)  # from one stretch of equal scores to the next
    if len(steps) < _LEAST_STEPS:
        return scores
    rates = np.add.reduceat(labels[order], starts) / np.diff(starts, append=len(order))
    rises, before, after = (
        values - values.mean(dtype=np.float64)
        for values in (np.sign(np.diff(ordered[starts]))[steps], rates[steps], rates[steps + 1])
    )
    if rises @ before > 0.5 * np.linalg.norm(rises) * np.linalg.norm(before):
        return np.zeros_like(scores)
    # A score that knows no labels looks the same backward in time, and then these terms cancel.
    terms = rises * (before + after)
    return np.full_like(scores, np.nan) if terms.sum() > 3 * np.linalg.norm(terms) else scores
