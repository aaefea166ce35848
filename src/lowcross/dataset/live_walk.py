"""Walks a job's rows in time order, so that each has the live features that a server would give it."""

from copy import copy

import numpy as np

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.split import TEST, TRAIN
from lowcross.errors import InputError, listing
from lowcross.features.kinds.base import Feature
from lowcross.features.kinds.live import HistoryFeature, LiveFeature
from lowcross.live.columns import LiveColumns
from lowcross.live.coverage import Extent, covered, with_period
from lowcross.live.memory import LiveMemory, read_events, require_times
from lowcross.live.spec import CLOCK, HISTORY, LiveSpec, uniform
from lowcross.live.state import Records, State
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
    if spec.history:
        features.append(HistoryFeature(HISTORY, "--history", spec.history, forced=True))
    return features


def walk_log(log: ClickLog, spec: LiveSpec, earlier: LiveMemory | None = None) -> None:
    """Add the live columns to the log's sources, and leave in `log.live` what the model will remember."""
    if clashes := [name for name in spec.columns if log.source.has(name)]:
        raise InputError(
            f"{log.source.name} has {listing(clashes)}, which is a live feature's name. Rename it."
        )
    if log.settings.weight:
        logger.warning("live features count every row once, whatever its --weight.")
    start = earlier.state_before(log.training_times) if earlier else None
    timeline = Timeline(State(spec) if start is None else start, log.scratch)
    # The walk may have to start before the earlier model's end. The new model still keeps all its events.
    kept = copy(earlier.state) if earlier and not earlier.precedes(log.training_times) else None
    periods, first_rows, trained, given = earlier.periods if earlier else [], {}, Extent(), Extent()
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
            trained.add(seconds[trains & labelled])
            if part != TEST or log.everything_trains:  # Rows given with --test are only measured.
                given.add(seconds[labelled])
                if kept is not None:
                    kept.observe(
                        Records.of(spec, values, clicks).select(labelled & ~covered(periods, seconds))
                    )
    trained_until, period = trained.period()[1], given.period()
    copies = timeline.walk(log.progress, [trained_until, period[1]])
    timeline.state = State(spec, copies[period[1]]) if kept is None else kept
    before_validation = copies[trained_until] if trained_until < timeline.state.newest else None
    log.live = LiveMemory(timeline.state, before_validation, with_period(periods, period))
    log.sources = {
        part: ExtendedSource(source, LiveColumns(timeline, first_rows[part]))
        for part, source in log.sources.items()
    }


def _lags(spec: LiveSpec, seconds: np.ndarray) -> np.ndarray:
    """How long events have been cut off for each row. So the network learns what to do when none come."""
    draws = uniform(seconds, 1) / STALE_SHARE
    longest = max(spec.span / 2, 4 * spec.patience)
    return np.where(draws < 1, spec.patience * (longest / spec.patience) ** draws.clip(max=1), 0)
