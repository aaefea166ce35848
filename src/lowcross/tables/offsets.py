"""A zone's offsets from UTC over the years, by which wall times and instants become each other.

Arrow's own functions for this need the system's zone database, which slim images and Windows lack.
"""

from bisect import bisect_left
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from lowcross.zones import zone_rules

_EPOCH, _MINUTE = datetime(1970, 1, 1, tzinfo=UTC), timedelta(minutes=1)
# Every sixth day from 1900 to 2100, in minutes. Outside those years, a zone keeps its nearest offset.
_PROBES = range(-25567 * 1440, 47482 * 1440, 6 * 1440)


class Shifts(NamedTuple):
    """The minutes to add to a time: `amounts[0]` at first, and `amounts[i + 1]` from `starts[i]` on."""

    starts: np.ndarray  # in minutes since 1970
    amounts: np.ndarray

    def at(self, seconds: np.ndarray) -> np.ndarray:
        """The shift of each time, in minutes."""
        return np.asarray(self.amounts[np.searchsorted(self.starts * 60, seconds, "right")])

    def apply(self, seconds: np.ndarray) -> np.ndarray:
        """The shifted times."""
        return seconds + 60 * (self.at(seconds) if len(self.starts) else self.amounts[0])


@lru_cache(1024)
def to_wall(zone: str) -> Shifts:
    """From instants to what the zone's clocks show."""
    rules = zone_rules(zone)

    def offset(minute: int) -> int:
        return round(((_EPOCH + minute * _MINUTE).astimezone(rules).utcoffset() or timedelta()) / _MINUTE)

    probes = _PROBES if rules.utcoffset(None) is None else [0]  # A fixed offset needs no date.
    starts, amounts = [], [offset(probes[0])]
    for early, late in pairwise(probes):
        if (amount := offset(late)) != amounts[-1]:
            starts.append(early + bisect_left(range(early, late), True, key=lambda m: offset(m) == amount))
            amounts.append(amount)
    return Shifts(np.array(starts, np.int64), np.array(amounts, np.int64))


@lru_cache(1024)
def to_instant(zone: str) -> Shifts:
    """From what the zone's clocks show to instants.

    A wall time that a change of the clocks repeats or skips has the offset from before that change.
    """
    starts, amounts = to_wall(zone)
    return Shifts(starts + np.maximum(amounts[:-1], amounts[1:]), -amounts)
