"""Walks a job's rows in time order, so that each has the live features that a server would give it."""

from copy import copy
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from lowcross.dataset.click_log import ClickLog
from lowcross.errors import InputError, listing, megabytes
from lowcross.features.kinds.base import Feature
from lowcross.features.kinds.live import HistoryFeature, LiveFeature
from lowcross.live.catalogue import Catalogue
from lowcross.live.coverage import Extent
from lowcross.live.memory import LiveMemory
from lowcross.live.records import OUTCOME, SHOWING, Records
from lowcross.live.spec import CLOCK, HISTORY, LiveSpec, uniform
from lowcross.live.state import LiveState
from lowcross.live.timeline import Timeline, Walked
from lowcross.pipeline.outcomes import late_outcomes
from lowcross.progress import logger
from lowcross.schema.findings import Finding, finding
from lowcross.tables import times
from lowcross.threads import prefetched

STALE_SHARE = 0.06  # of the training rows, which are shown an outdated state


def live_features(spec: LiveSpec, history: int) -> list[Feature]:
    """The features that read the live columns. `history` is how many of a user's items are embedded."""
    spans = ", ".join(map(times.span_name, spec.half_lives))
    reason = f"recent counts and click rates, with half-lives of {spans}"
    features: list[Feature] = [LiveFeature(name, reason, spec.statistics) for name in spec.key_columns]
    if spec.positives:
        named = zip(spec.key_columns, spec.signals.values(), strict=True)
        features = [LiveFeature(name, "what retrieval knows of it", signals) for name, signals in named]
    features += [
        LiveFeature(name, "showings of the last minutes", spec.showing_statistics)
        for name in spec.shown_columns
    ]
    features.append(LiveFeature(CLOCK, "how long events have been overdue", ["overdue"]))
    if history:
        features.append(HistoryFeature(HISTORY, "--history", history, forced=True))
    return features


class Walk(NamedTuple):
    """The outcome of a walk through a log."""

    timeline: Walked  # what each row saw
    live: LiveMemory  # what the model will remember

    def findings(self) -> list[Finding]:
        """Tells if the state had too little memory."""
        state = self.live.state
        evidence = (
            f"the live state has reached its limit of {megabytes(state.spec.memory)}, and has forgotten"
            f" {state.forgotten:,} keys to keep {len(state):,}."
        )
        advice = "A model with a larger --live-memory is usually more accurate."
        return [finding("live-memory", evidence, advice)] if state.forgotten else []

    def keeping(self, showings: bool, history: bool) -> "Walk":
        """The walk, of which the model remembers showings and histories only if it reads them."""
        old = self.live
        half_lives = old.spec.showing_half_lives if showings else []
        spec = replace(old.spec, showing_half_lives=half_lives, history=old.spec.history * history)
        if spec == old.spec:
            return self
        trained = old.trained and old.trained | LiveState(spec).unused_tables()
        return Walk(self.timeline, LiveMemory(LiveState(spec, old.state.arrays()), trained))


def walk_log(log: ClickLog, spec: LiveSpec, earlier: LiveMemory | None = None) -> Walk:
    """Walk on from what an `earlier` model remembers, if there is one."""
    if clashes := [name for name in spec.columns if log.files.header.has(name)]:
        raise InputError(f"{log.name} has {listing(clashes)}, which is a live feature's name. Rename it.")
    if log.settings.weight:
        logger.warning("live features count every row once, whatever its --weight.")
    timeline, trained, given = Timeline(spec, log.scratch), Extent(), Extent()
    # The walk may have to start before the earlier model's end. The new model still keeps all its events.
    kept = copy(earlier.state) if earlier and not earlier.precedes(log.split.training_times) else None
    delivery = None if kept is None else kept.new_delivery()
    is_spooled = spec.event in (*log.pipeline.event, *log.pipeline.request) or not log.settings.drop
    has_ids = is_spooled and all(rows.readable([spec.event]) for rows in log.sources.values())
    batches = log.batches(log.pipeline, [*spec.needs, *[spec.event] * has_ids], "Reading events")
    completed, named = (log.pipeline.complete(batch, spec.needs) for batch in batches), Catalogue(spec, 0, {})
    for batch, values in prefetched((batch, spec.event_values(batch.chunk)) for batch in completed):
        seconds, clicks = values[spec.time], log.labels.clicks(batch.labels)
        counted = spec.counted(values, clicks, spec.negative_rate)
        late = late_outcomes(batch.chunk, log.labels, batch.labels, seconds + spec.delay)
        timeline.add(values, clicks, counted, _lags(spec, seconds) * batch.trains, late)
        trained.add(seconds[counted & batch.trains])
        given.add(seconds[counted & ~log.only_measured(batch)])
        if spec.recommends:
            named.name(batch.chunk, Records.of(spec, values, clicks * ~log.only_measured(batch)[:, None]))
        if kept is not None:
            events = Records.of(spec, values, clicks).as_kind(SHOWING | OUTCOME * counted)
            kept.observe(events.select(~log.only_measured(batch)), delivery)
    trained_until, period = trained.period()[1], given.period()
    start = earlier.state_before(log.split.training_times) if earlier else None
    walked = LiveState(spec) if start is None else start
    copies = timeline.walk(walked, log.progress, [trained_until, *[period[1]] * (kept is None)])
    state = (
        kept if kept is not None else LiveState(spec, copies[period[1]]) if period[1] in copies else walked
    )
    before_validation = None
    if trained_until < state.newest:
        before_validation = copies.get(trained_until) or walked.arrays()
    state.catalogue.name_like(named)
    timeline.complete(state, period[1])
    return Walk(timeline, LiveMemory(state, before_validation))


def _lags(spec: LiveSpec, seconds: np.ndarray) -> np.ndarray:
    """How long events have been cut off for each row. So the network learns what to do when none come."""
    draws = uniform(seconds, 1) / STALE_SHARE
    longest = max(spec.span / 2, 4 * spec.usual_wait)
    return np.where(draws < 1, spec.usual_wait * (longest / spec.usual_wait) ** draws.clip(max=1), 0)
