"""Decides which rows train, validate and test. The split comes before anything is fitted."""

import re

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError
from lowcross.live.spec import uniform
from lowcross.tables import times

TRAIN, VALID, TEST = range(3)
PART_NAMES = ("train", "valid", "test")
_GOLDEN = (5**0.5 - 1) / 2


def choose_cuts(
    written: str | None, parts: int, sampled_times: np.ndarray | None, time_form: str
) -> tuple[np.ndarray, float]:
    """Where each later part begins, as a time or as a row's draw; and the share of the rows that train.

    `written` is the user's --split, and `parts` is 2 if the test rows come from elsewhere, or else 3.
    """
    shares = _shares(written or "8:1:1", by_time=sampled_times is not None)
    if shares is None:
        cuts, _ = times.seconds(pa.array([item.strip() for item in (written or "").split(",")]), time_form)
        if sampled_times is None or len(cuts) > 2 or np.isnan(cuts).any() or (np.diff(cuts) <= 0).any():
            raise InputError(
                f"--split {written!r} is not understood. Give shares such as 8:1:1 or, with --time, the times"
                " at which validation and test begin, such as 2024-03-01,2024-03-08."
            )
        cuts = cuts[: parts - 1]
    else:
        shares = np.trim_zeros(shares[:parts], "b")
        cuts = np.cumsum(shares)[:-1] / shares.sum()
        if sampled_times is None:
            return cuts, float(cuts[0])
        cuts = _time_quantiles(sampled_times, cuts)
    return cuts, float((sampled_times < cuts[0]).mean())


def draw_rows(clicked: np.ndarray, drawn: np.ndarray) -> np.ndarray:
    """A number in [0, 1) for each row. `drawn` holds each class's last one, and is updated.

    Steps of the golden ratio spread any stretch of a class evenly, so the split is stratified and close
    to exact, in one pass and whatever the order of the log.
    """
    draws = np.empty(len(clicked))
    for label in (0, 1):
        members = np.flatnonzero(clicked == label)
        if len(members):
            draws[members] = (drawn[label] + _GOLDEN * np.arange(1, len(members) + 1)) % 1
            drawn[label] = draws[members[-1]]
    return draws


def draw_requests(keys: np.ndarray, seed: int, otherwise: np.ndarray) -> np.ndarray:
    """A number in [0, 1) that equal keys share. A row without a key keeps its own."""
    return np.where(keys != 0, uniform(np.full(len(keys), seed), keys), otherwise)


def _shares(written: str, by_time: bool) -> np.ndarray | None:
    """Two or three shares, or None if the text should be cut-off times."""
    if not re.fullmatch(r" *\d*\.?\d+ *([:,/] *\d*\.?\d+ *){1,2}", written):
        return None
    shares = np.array(re.split("[:,/]", written), float)
    if by_time and ":" not in written and not np.isclose(shares.sum(), 1):
        return None
    if not shares[:2].all():
        raise InputError(f"--split {written} leaves no rows to train or to validate on. Try 8:1:1 or 9:1.")
    return shares


def _time_quantiles(sampled: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """Times that cut near the shares. Equal times stay together, and each part gets one if it can."""
    distinct, counts = np.unique(sampled, return_counts=True)
    if len(distinct) < 2:
        raise InputError("the --time column has a single value, so it cannot split the rows. Leave it out.")
    before = (np.cumsum(counts) - counts) / len(sampled)
    places = np.abs(before - shares[:, None]).argmin(axis=1)[: len(distinct) - 1]
    places[0] = np.clip(places[0], 1, len(distinct) - len(places))
    places[1:] = np.maximum(places[1:], places[0] + 1)
    return np.asarray(distinct[places])
