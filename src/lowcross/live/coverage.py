"""Keeps track of which stretches of time a state holds the events of."""

import numpy as np

Periods = list[list[float]]  # each with its first and its last time
MOST_LATE = 0.05  # the share of a log that may be older than the state that it goes on from
_MOST_PERIODS = 1000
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


def usual_period(sample: np.ndarray, *more: np.ndarray) -> tuple[float, float]:
    """The first and the last of an even sample of times and of some more, apart from far strays."""
    low, high = np.quantile(sample, [0.02, 0.98], method="nearest")
    seconds = np.concatenate([sample, *more])
    usual = seconds[np.abs(seconds - (low + high) / 2) <= high - low]
    return float(usual.min()), float(usual.max())


def covered(periods: Periods, seconds: np.ndarray) -> np.ndarray:
    """Whether each time lies in one of the periods."""
    starts, ends = np.array([[-np.inf, -np.inf], *periods]).T
    return np.asarray(seconds <= ends[np.searchsorted(starts, seconds, "right") - 1])


def with_period(periods: Periods, new: list[float]) -> Periods:
    """The periods in order, with overlapping ones joined. If there are too many, the oldest two are too."""
    joined: Periods = []
    for start, end in sorted([*periods, new]):
        if joined and start <= joined[-1][1]:
            joined[-1][1] = max(joined[-1][1], end)
        elif np.isfinite(start):
            joined.append([start, end])
    if len(joined) > _MOST_PERIODS:
        joined[:2] = [[joined[0][0], joined[1][1]]]
    return joined
