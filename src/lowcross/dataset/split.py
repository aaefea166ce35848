"""Decides which rows train, validate and test, and each row's fold. This comes before anything is fitted.

The rows of one request always share their part and their fold.
"""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from lowcross.dataset.clock import Clock
from lowcross.dataset.facts import Facts, RowFacts
from lowcross.errors import InputError
from lowcross.features.comparison import ALONE
from lowcross.live.coverage import usual_period
from lowcross.live.spec import uniform
from lowcross.schema.settings import Settings
from lowcross.tables import times

TRAIN, VALID, TEST = range(3)
PART_NAMES = ("train", "valid", "test")
FOLDS = 20  # of a log without times
MAX_PERIODS = 1000
_SHORT_LOG_PERIODS = 8  # into which a log of under three days is cut
_GOLDEN = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class Split:
    """How a log was split."""

    cuts: np.ndarray  # where each later part begins, as a time or as a row's random draw
    training_times: np.ndarray  # a sample, which is empty if the log has no clock
    span: tuple[float, float]  # the first and the last time of the log, strays aside
    period: float | None  # the length of a fold, if the log has a clock
    sizes: np.ndarray  # the rows in each part


def split_rows(
    facts: Mapping[int, Facts], settings: Settings, clock: Clock | None, scratch: Path | None
) -> tuple[Split, dict[int, Facts]]:
    """The split, and the facts of each source with its rows' parts and folds."""
    sampled = facts[TRAIN].sampled_times if clock else np.empty(0)
    cuts = np.empty(0) if VALID in facts else choose_cuts(settings, 2 if TEST in facts else 3, sampled, clock)
    split = Split(
        cuts, sampled[np.searchsorted(cuts, sampled, "right") == TRAIN], (0, 0), None, np.zeros(3, int)
    )
    if clock:
        if not len(split.training_times):
            raise InputError(f"no rows are older than --split {settings.split}. Give a later time.")
        span = usual_period(np.concatenate([source.sampled_times for source in facts.values()]))
        split = replace(split, span=span, period=_period(split.training_times, settings, clock))
    dealt = {
        part: Facts(
            _by_time(rows, part, split) if clock else _at_random(rows, part, cuts, settings.seed), scratch
        )
        for part, rows in facts.items()
    }
    sizes = sum(
        (np.bincount(rows.parts, minlength=3) for source in dealt.values() for rows in source), split.sizes
    )
    if not sizes[TRAIN]:
        raise InputError("no rows are left to train on. Check --split.")
    return replace(split, sizes=sizes), dealt


def choose_cuts(settings: Settings, parts: int, sampled_times: np.ndarray, clock: Clock | None) -> np.ndarray:
    """Where each later part begins. `parts` is 2 if the test rows come from elsewhere, or else 3."""
    written = settings.split or "8:1:1"
    shares = _shares(written, by_time=clock is not None)
    if shares is None:
        cuts, _ = times.seconds(
            pa.array([item.strip() for item in written.split(",")]),
            clock.form if clock else "ymd",
            settings.timezone,
        )
        if clock is None or len(cuts) > 2 or np.isnan(cuts).any() or (np.diff(cuts) <= 0).any():
            raise InputError(
                f"--split {written!r} is not understood. Give shares such as 8:1:1 or, with --time, the times"
                " at which validation and test begin, such as 2024-03-01,2024-03-08."
            )
        return cuts[: parts - 1]
    shares = np.trim_zeros(shares[:parts], "b")
    cuts = np.cumsum(shares)[:-1] / shares.sum()
    return _time_quantiles(sampled_times, cuts) if clock else cuts


def _period(training_times: np.ndarray, settings: Settings, clock: Clock) -> float:
    """A day, or one unit of a plain number, unless that would give too few periods or too many."""
    first, last = usual_period(training_times)
    unit = settings.period or (1 if clock.form == "number" else times.DAY)
    if not settings.period and last > first and last // unit - first // unit < 2:
        return (last - first) / _SHORT_LOG_PERIODS
    return float(unit * max(1, np.ceil((last - first) / unit / MAX_PERIODS)))


def _by_time(facts: Facts, part: int, split: Split) -> Iterator[RowFacts]:
    """A row goes by the time of its request's last row. One without a time counts as the oldest."""
    assert split.period
    requests, ends = _last_times(
        np.concatenate(arrays) for arrays in zip(*(_last_times(rows[:2]) for rows in facts), strict=True)
    )
    for rows in facts:
        moments = np.nan_to_num(rows.times, nan=split.span[0])
        together = rows.requests != ALONE
        moments[together] = np.fmax(
            moments[together], ends[np.searchsorted(requests, rows.requests[together])]
        )
        parts = (
            np.searchsorted(split.cuts, moments, "right") if part == TRAIN else np.full(len(moments), part)
        )
        folds = moments.clip(*split.span) // split.period - split.span[0] // split.period
        yield rows._replace(parts=parts.astype(np.int8), folds=folds.astype(np.int32))


def _last_times(rows: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For some rows' requests and times: the distinct requests in order, and the last time of each."""
    requests, seconds = rows
    distinct, places = np.unique(requests[requests != ALONE], return_inverse=True)
    np.fmax.at(ends := np.full(len(distinct), np.nan), places, seconds[requests != ALONE])
    return distinct, ends


def _at_random(facts: Facts, part: int, cuts: np.ndarray, seed: int) -> Iterator[RowFacts]:
    last_draws, randoms = (
        np.random.default_rng(seed).random(2),
        [np.random.default_rng(seed + p) for p in range(3)],
    )
    for rows in facts:
        parts, folds = np.full(len(rows.labels), part, np.int8), np.empty(len(rows.labels))
        if part == TRAIN:
            draws = draw_requests(rows.requests, seed, draw_rows(rows.labels[:, 0] > 0, last_draws))
            parts[:] = np.searchsorted(cuts, draws, "right")
        for number, random in enumerate(randoms):
            folds[parts == number] = random.random((parts == number).sum())
        folds = draw_requests(rows.requests, seed + 0.5, folds)
        yield rows._replace(parts=parts, folds=(folds * FOLDS).astype(np.int32))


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


def draw_requests(keys: np.ndarray, seed: float, otherwise: np.ndarray) -> np.ndarray:
    """A number in [0, 1) that the rows of a request share. A row that is alone keeps the one that it has."""
    return np.where(keys != ALONE, uniform(np.full(len(keys), seed), keys), otherwise)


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
