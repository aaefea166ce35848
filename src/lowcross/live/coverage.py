"""Finds the stretch of time that a log covers, apart from its stray times."""

import numpy as np

from lowcross.tables.times import DAY

MOST_LATE = 0.05  # the share of a log that may be older than the state that it goes on from
_SAMPLED = 1000  # times that are sampled from each chunk
_EXTREMES = 100  # times that are kept from each end of a chunk


class Extent:
    """The times of one log, of which it keeps a sample and the extremes."""

    def __init__(self) -> None:
        self._sample, self._extremes = [np.empty(0)], [np.empty(0)]

    def add(self, seconds: np.ndarray) -> None:
        """Take more times."""
        ordered = np.sort(seconds)
        self._sample.append(ordered[:: 1 + len(ordered) // _SAMPLED].copy())
        self._extremes += [ordered[:_EXTREMES].copy(), ordered[-_EXTREMES:].copy()]

    @property
    def sample(self) -> np.ndarray:
        return np.concatenate(self._sample)

    def period(self) -> list[float]:
        """The first and the last time, apart from a few strays that lie far from the rest."""
        if not len(sample := self.sample):
            return [-np.inf, -np.inf]
        return list(usual_period(sample, *self._extremes))

    def first_stray(self, newest: float, span: float) -> float:
        """The time from which a few rows lie far after the rest, and after a state's `newest` event."""
        if not len(sample := self.sample):
            return np.inf
        bulk = max(float(np.quantile(sample, 1 - MOST_LATE, method="lower")), newest)
        seconds = np.concatenate([sample, *self._extremes])
        seconds = np.append(bulk, np.sort(seconds[seconds > bulk]))
        after_gaps = seconds[1:][np.diff(seconds) > max(span / 2, DAY)]
        return float(after_gaps.min(initial=np.inf))


def usual_period(sample: np.ndarray, *more: np.ndarray) -> tuple[float, float]:
    """The first and the last of an even sample of times and of some more, apart from far strays."""
    low, high = np.quantile(sample, [0.02, 0.98], method="nearest")
    seconds = np.concatenate([sample, *more])
    usual = seconds[np.abs(seconds - (low + high) / 2) <= high - low]
    return float(usual.min()), float(usual.max())
