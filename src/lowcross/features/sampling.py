"""Tells a log that kept only some of its non-clicks from a whole one, by its own click rate."""

import math
from collections.abc import Iterable


def kept_share(clicks: float, non_clicks: float, whole_odds: float, rates: Iterable[float]) -> float:
    """The share of non-clicks that a log kept: 1, or whichever of the `rates` makes its labels likelier.

    Args:
        whole_odds: The odds of a click in a whole log. They are those in training's log, times its rate.
        rates: Those that the log may have been sampled at, such as training's --negative-rate.
    """

    def log_likelihood(rate: float) -> float:
        odds = whole_odds / rate
        return clicks * math.log(odds) - (clicks + non_clicks) * math.log1p(odds)

    return max([1.0, *rates], key=log_likelihood)
