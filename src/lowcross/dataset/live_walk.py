"""Walks a job's rows in time order, so that each has the live features that a server would give it."""

import time

import numpy as np

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.split import TEST, TRAIN
from lowcross.errors import InputError, listing
from lowcross.features.kinds.base import Feature
from lowcross.features.kinds.live import HistoryFeature, LiveFeature
from lowcross.live.columns import LiveColumns
from lowcross.live.memory import LiveMemory, horizon, read_events, require_times
from lowcross.live.spec import CLOCK, HISTORY, LiveSpec, uniform
from lowcross.live.state import State
from lowcross.live.timeline import Timeline
from lowcross.progress import logger
from lowcross.tables import times
from lowcross.tables.extended import ExtendedSource

STALE_SHARE = 0.06  # of the training rows, which are shown an outdated state


def live_features(spec: LiveSpec) -> list[Feature]:
    """The features that read the live columns."""
    spans = ", ".join(map(times.span_name, spec.half_lives))
    features: list[Feature] = [
        LiveFeature(name, f"recent counts and click rates, with half-lives of {spans}", spec.statistics)
        for name in spec.key_columns
    ]
    features.append(LiveFeature(CLOCK, "how long events have been overdue", ["overdue"]))
    return features + [HistoryFeature(HISTORY, "--history", spec.history, forced=True)] * bool(spec.history)


def walk_log(log: ClickLog, spec: LiveSpec, earlier: LiveMemory | None = None) -> None:
    """Add the live columns to the log's sources, and leave in `log.live` what the model will remember."""
    if clashes := [name for name in spec.columns if log.source.has(name)]:
        raise InputError(
            f"{log.source.name} has {listing(clashes)}, which is a live feature's name. Rename it."
        )
    timeline = Timeline(earlier.state_before(log.training_times) if earlier else State(spec), log.scratch)
    if earlier and not len(timeline.state):
        logger.info("These rows begin before the --init model's own end, so the live features start afresh.")
    latest = horizon(spec, float(np.quantile(log.training_times, 0.99)), time.time())
    first_rows, trained_until, given_until = {}, -np.inf, -np.inf
    for part, source in log.sources.items():
        first_rows[part] = timeline.rows
        for chunk, values, clicks in read_events(spec, source, log.labels, log.progress):
            labelled = spec.counted(values, clicks, spec.negative_rate)
            seconds = values[spec.time] = np.where(labelled, values[spec.time], log.first_time)
            require_times(spec, chunk, values)
            trains = log.everything_trains | (
                (part == TRAIN) & (np.searchsorted(log.cuts, seconds, "right") == TRAIN)
            )
            timeline.add(values, clicks, labelled, _lags(spec, seconds) * trains)
            trained_until = seconds.max(where=trains & (seconds <= latest), initial=trained_until)
            if part != TEST or log.everything_trains:  # Rows given with --test are only measured.
                given_until = seconds.max(where=seconds <= latest, initial=given_until)
    copies = timeline.walk(log.progress, [trained_until, given_until])
    timeline.state = State(spec, copies[given_until])
    log.live = LiveMemory(
        timeline.state, copies[trained_until] if trained_until < given_until else None, float(given_until)
    )
    log.sources = {
        part: ExtendedSource(source, LiveColumns(timeline, first_rows[part]))
        for part, source in log.sources.items()
    }


def _lags(spec: LiveSpec, seconds: np.ndarray) -> np.ndarray:
    """How long events have been cut off for each row. So the network learns what to do when none come."""
    draws = uniform(seconds, 1) / STALE_SHARE
    longest = max(spec.span / 2, 4 * spec.patience)
    return np.where(draws < 1, spec.patience * (longest / spec.patience) ** draws.clip(max=1), 0)
