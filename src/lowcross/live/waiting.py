"""Holds the outcomes of recorded requests until their delay has passed."""

import heapq
from itertools import count

import numpy as np

from lowcross.arrays import Arrays
from lowcross.live.records import OUTCOME, Records


class Waiting:
    """A click comes within seconds, and a non-click only after the delay. They must count together."""

    def __init__(self, like: Records, stored: Arrays) -> None:
        self._heap: list[tuple[float, int, Records]] = []  # by the time of each part's oldest row
        self._numbers = count()
        if "waiting.times" in stored:
            outcomes = Records(*(stored[f"waiting.{name}"] for name in Records._fields))
            for array, pattern in zip(outcomes, like, strict=True):
                if (array.dtype, array.shape) != (pattern.dtype, (len(outcomes.times), *pattern.shape[1:])):
                    raise ValueError("the waiting outcomes do not fit their description")
            self.add(outcomes.as_kind(OUTCOME))

    @property
    def oldest(self) -> float:
        return self._heap[0][0] if self._heap else np.inf

    def add(self, outcomes: Records) -> None:
        """Hold more."""
        if len(outcomes.times):
            heapq.heappush(self._heap, (float(outcomes.times.min()), next(self._numbers), outcomes))

    def release(self, until: float) -> Records:
        """Give up the outcomes of the rows that were shown up to this time. There must be some."""
        parts = []
        while self.oldest <= until:
            parts.append(heapq.heappop(self._heap)[2])
        outcomes = Records.joined(parts)
        self.add(outcomes.select(outcomes.times > until))
        return outcomes.select(outcomes.times <= until)

    def outcomes(self) -> Records | None:
        """A copy of all that it holds."""
        return Records.joined(part for *_, part in self._heap) if self._heap else None

    def arrays(self) -> Arrays:
        """The same, as they are stored."""
        outcomes = self.outcomes()
        return {f"waiting.{name}": array for name, array in outcomes._asdict().items()} if outcomes else {}
