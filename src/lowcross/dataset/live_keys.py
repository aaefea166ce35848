"""Chooses a log's live features by general rules: their keys, their half-lives and their clock."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from lowcross.arrays import unique
from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.clock import Clock
from lowcross.dataset.pairs import LEAST_EVIDENCE, Errors, first_label
from lowcross.errors import InputError
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.kinds.lists import ListFeature
from lowcross.live.spec import EVENT_ID, SPARE_EVENT_ID, LiveSpec, hashes, mixed
from lowcross.pipeline.content import LIVE_ITEMS
from lowcross.schema.settings import Settings
from lowcross.tables import times
from lowcross.tables.chunk import Chunk

HALF_LIVES = 4
SHOWING_MINUTES = (1, 5, 30)  # the half-lives of showings
USER_PAIRS, ITEM_PAIRS = 3, 2  # the most other columns that each is paired with
_MOST_SCREENED = 60  # columns


def choose_live(
    log: ClickLog,
    columns: Mapping[str, Column],
    sample: Chunk,
    clicks: np.ndarray,
    showings: bool,
    history: int,
) -> LiveSpec:
    """The live features for a log, from a sample of its training rows."""
    settings, moments = log.settings, np.sort(log.split.training_times)
    assert log.clock
    timing = timed_spec(settings, log.clock, moments)
    keys = _keys(log, columns, sample, first_label(clicks))
    used = {name: columns.get(name) for key in keys for name in key}
    return replace(
        timing,
        keys=keys,
        base_rates=((np.nansum(clicks, axis=0) + 0.5) / (np.isfinite(clicks).sum(axis=0) + 1)).tolist(),
        history=history,
        showing_half_lives=[60.0 * minutes for minutes in SHOWING_MINUTES if showings],
        separators={name: c.separator for name, c in used.items() if isinstance(c, ListFeature)},
        numbers=[name for name, column in used.items() if column and column.role == "numeric"],
        event=(event := _event_column(log)),
        event_is_request=event in log.pipeline.request and event not in log.pipeline.event,
        coarse=_is_coarse(log, sample, moments),
    )


def history_length(settings: Settings, is_likened: bool) -> int:
    """How many of a user's items are kept: for --history, and for likening a candidate to them."""
    return max(settings.history, LIVE_ITEMS * is_likened)


def timed_spec(settings: Settings, clock: Clock, moments: np.ndarray) -> LiveSpec:
    """Live features without any key yet, for training rows of these rising times."""
    span = float(np.ptp(np.quantile(moments, [0.005, 0.995])))
    if span <= 2 * settings.delay:
        raise InputError(
            f"the training rows span {times.span_name(span)}, so with a --delay of"
            f" {times.span_name(settings.delay)}"
            " they have no past to learn from. Give a shorter --delay, in the unit of the time column."
        )
    return LiveSpec(
        time=clock.column,
        time_form=clock.form,
        zone=settings.timezone,
        user=settings.user,
        item=settings.item,
        keys=[],
        delay=settings.delay,
        half_lives=_half_lives(moments, settings.delay, span),
        usual_wait=_usual_wait(moments, settings.delay),
        span=span,
        base_rates=[0.5],
        history=0,
        memory=settings.live_memory,
        negative_rate=settings.negative_rate,
    )


def _event_column(log: ClickLog) -> str:
    """The column of an event's own id, or else of its request's. If the log has neither, a sender may."""
    settings, (first, *companions) = log.settings, log.pipeline.event or [""]
    is_enough = (settings.user and settings.item) or {*companions} <= {settings.user, settings.item}
    if first and first != settings.time and is_enough:
        return first
    if settings.item and len(request := log.pipeline.request) == 1 and settings.time not in request:
        return request[0]
    return SPARE_EVENT_ID if log.files.header.has(EVENT_ID) else EVENT_ID


def _is_coarse(log: ClickLog, sample: Chunk, moments: np.ndarray) -> bool:
    """Whether the times tell only the hour or the day, and users meet an item again within that."""
    if (moments % 900).any():
        return False
    names = filter(None, [log.settings.user, log.settings.item, log.settings.time])
    return len(unique(mixed(*(hashes(sample, str(name)) for name in names)))) < len(sample)


def _half_lives(moments: np.ndarray, delay: float, span: float) -> list[float]:
    """From the shortest over which the log can tell of a change, up to half of its span, in equal ratios."""
    pace = float(np.median(np.diff(np.unique(moments))))
    shortest = min(max(3 * delay, 10 * pace, span / 1e5), span / 32)
    return np.geomspace(shortest, span / 2, HALF_LIVES).tolist()


def _usual_wait(moments: np.ndarray, delay: float) -> float:
    """A wait for the newest known event that few rows exceed, with room for a server's batching."""
    seen = np.searchsorted(moments, np.minimum(moments - delay, np.nextafter(moments, -np.inf)), "right")
    waits = (moments - moments[seen - 1])[seen > 0]
    return max(5 * delay, float(np.quantile(waits, 0.99)))


def _keys(log: ClickLog, columns: Mapping[str, Column], sample: Chunk, labels: np.ndarray) -> list[list[str]]:
    """The user, the item and their pair; then each with the columns that it shows most taste for."""
    user, item = log.settings.user, log.settings.item
    owners = {name: _codes(hashes(sample, name)) for name in (user, item) if name}
    keys = [[name] for name in owners]
    if len(owners) == 2:
        keys.append(list(owners))
    coarse: dict[str, np.ndarray] = {}
    for name, column in columns.items():
        if (
            isinstance(column, Feature)
            and column.role in ("categorical", "numeric", "multi")
            and name not in owners
        ):
            values = _codes(hashes(sample, name, getattr(column, "separator", None)))
            if 0 < values.max() < len(values) / 20 and len(coarse) < _MOST_SCREENED:
                coarse[name] = values
    stacked = np.stack([*owners.values(), *coarse.values()])
    errors = Errors(stacked, labels)
    for place, (owner, ids) in enumerate(owners.items()):
        # A column that is fixed for each id would only repeat the id's own key.
        varied = [
            (index, name)
            for index, (name, values) in enumerate(coarse.items(), len(owners))
            if len(unique(ids * len(ids) + values)) > 1.02 * (ids.max() + 1)
        ]
        pairs = np.array([(place, index) for index, _ in varied], int).reshape(-1, 2)
        evidence = errors.of_pairs(stacked, pairs)
        # A sample holds few rows of each user, so a user's pairs are kept without proof.
        most, least = (USER_PAIRS, -np.inf) if owner == user else (ITEM_PAIRS, LEAST_EVIDENCE)
        best = np.argsort(-evidence, kind="stable")[:most]
        keys += [[owner, varied[index][1]] for index in best if evidence[index] > least]
    return keys


def _codes(values: np.ndarray) -> np.ndarray:
    return np.unique(values, return_inverse=True)[1]
