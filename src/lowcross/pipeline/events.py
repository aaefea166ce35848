"""Reads a labelled log as events: to replay it, or to move a model's live state on."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from lowcross.arrays import unique
from lowcross.errors import InputError, listing
from lowcross.features.label import Labels, is_labelled
from lowcross.features.sampling import kept_share
from lowcross.live.coverage import Extent
from lowcross.live.memory import LiveMemory
from lowcross.live.records import LateOutcomes, Records
from lowcross.live.spec import Values
from lowcross.live.state import LiveState
from lowcross.live.timeline import Timeline
from lowcross.pipeline.outcomes import late_outcomes
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.resends import Timing, find_resends
from lowcross.pipeline.tally import Tally
from lowcross.progress import Progress, logger
from lowcross.schema.findings import announce
from lowcross.tables.source import Source
from lowcross.tables.spool import SpooledSource
from lowcross.threads import prefetched

_FEWEST_CLICKS = 20  # from which a log can be seen to lack its non-clicks


class Replay(NamedTuple):
    """What each row of a log saw of the rows before it."""

    timeline: Timeline
    is_old: bool  # whether the rows are as old as the training rows, so that the walk began without events


def event_columns(pipeline: Pipeline, labels: Labels, source: Source) -> list[str]:
    """The columns that a source's events are read from."""
    assert pipeline.live
    if not any(map(source.has, labels.columns)):
        source.find(labels.columns[0], ", the label that live features count")
    ids = source.readable(dict.fromkeys([pipeline.live.event, *pipeline.event]))
    return [*pipeline.live.needs, *filter(source.has, labels.columns), *ids]


def event_timing(pipeline: Pipeline) -> Timing | None:
    """How a model with live features reads its events' times."""
    spec = pipeline.live
    return Timing(spec.needs, lambda chunk: spec.event_values(chunk)[spec.time]) if spec else None


def replay(
    pipeline: Pipeline,
    labels: Labels,
    memory: LiveMemory,
    source: Source,
    progress: Progress,
    negative_rate: float = 1.0,
) -> Replay:
    """Walk a log in time order, from the fullest of the model's states that is older than the log."""
    spec, names = memory.spec, event_columns(pipeline, labels, source)
    if spec.positives:
        raise InputError(
            "this model learned from positives alone, so only `recommend --replay` and `evaluate` replay a"
            " log. Its report explains its scores, and so does `recommend --reasons`."
        )
    source.find(labels.columns[0], ", the label that live features count")
    if lacking := [name for name in labels.columns if name not in names]:
        logger.warning(f"{source.name} lacks {listing(lacking)}, so their live features get no events.")

    resends = find_resends(pipeline, labels, source, event_timing(pipeline))

    def read() -> Iterator[tuple[Values, np.ndarray, np.ndarray, LateOutcomes | None]]:
        for batch in progress.track("Reading events", pipeline.read(source, names)):
            values = spec.event_values(batch.chunk)
            # A copy is no event, and sees what its original saw.
            copies, values[spec.time] = resends.restore(batch.places, values[spec.time])
            outcomes = labels.read(batch.chunk)
            late = late_outcomes(batch.chunk, labels, outcomes, values[spec.time] + spec.delay)
            yield values, labels.clicks(outcomes), copies, late

    timeline, extent = Timeline(spec), Extent()
    for values, clicks, copies, late in prefetched(read()):
        timeline.add(values, clicks, spec.counted(values, clicks, negative_rate) & ~copies, late=late)
        extent.add(values[spec.time])
    start = memory.state_before(extent.sample)
    timeline.walk(LiveState(spec) if start is None else start, progress)
    return Replay(timeline, start is None)


@dataclass
class _Survey:
    """Counts the rows of a log that is to be observed."""

    blank: int = 0
    too_old: int = 0  # unknown, and no newer than the events that the ledger has forgotten
    clicks: float = 0  # among the events that are new
    non_clicks: float = 0
    items: set[int] = field(default_factory=set)  # the first few

    def add(self, events: Records, memory: LiveMemory) -> None:
        ledger = memory.state.ledger
        is_new, is_old = ~ledger.holds(events.names), events.times <= ledger.floor
        rows = np.flatnonzero(is_new & ~is_old)
        if not memory.spec.coarse and memory.spec.user and memory.spec.item:  # Equal rows are one event.
            rows = rows[np.unique(events.names[rows].sum(axis=1), return_index=True)[1]]
        clicks = events.clicks[rows, 0]
        if len(self.items) < 2:
            self.items.update(unique(events.items if memory.spec.item else events.keys[:, 0])[:2].tolist())
        self.blank += int((~is_labelled(events.clicks)).sum())
        self.too_old += int((is_new & is_old).sum())
        self.clicks += float(np.nansum(clicks))
        self.non_clicks += float(np.nansum(1 - clicks))

    def negative_rate(self, memory: LiveMemory, name: str, given: float | None) -> float:
        """The share of non-clicks that the log kept. One that kept none would raise every score."""
        rate, training_rate = memory.spec.base_rates[0], memory.spec.negative_rate
        odds = rate / (1 - rate) * training_rate
        kept = given or kept_share(self.clicks, self.non_clicks, odds, [training_rate])
        expected = self.clicks * kept / odds
        # One item may be clicked nearly every time, but not all of them.
        is_telling = self.clicks >= _FEWEST_CLICKS and expected > 10 and len(self.items) > 1
        if is_telling and self.non_clicks < expected / 50:
            raise InputError(
                f"{name} has {self.clicks:,.0f} new clicks and {self.non_clicks:,.0f} non-clicks, where"
                f" training's log had {expected:,.0f} to as many clicks. Every score would rise. Give the"
                " rows that were shown and not clicked too or, if those were sampled, --negative-rate."
            )
        return kept


def observe(
    pipeline: Pipeline,
    labels: Labels,
    memory: LiveMemory,
    source: Source,
    progress: Progress,
    negative_rate: float | None = None,
) -> dict[str, Any]:
    """Take in a labelled log, all or nothing."""
    names = event_columns(pipeline, labels, source)
    spooled = SpooledSource(source, source.chunks(pipeline.raw_columns(names, source.has)))
    tally, extent, survey = Tally(pipeline), Extent(), _Survey()
    for batch in progress.track("Checking events", pipeline.read(spooled, names)):
        events = memory.events(batch.chunk, labels)
        memory.refuse_future(batch.chunk, events.times, time.time())
        tally.add(batch)
        extent.add(events.times)
        survey.add(events, memory)
    source.report_omissions(0)
    rate = (
        1.0
        if labels[0].numeric or memory.spec.positives
        else survey.negative_rate(memory, source.name, negative_rate)
    )
    first_stray, strays = extent.first_stray(memory.state.newest, memory.spec.span), list[str]()

    def log() -> Iterator[Records]:
        for batch in progress.track("Observing events", pipeline.read(spooled, names)):
            events = memory.events(batch.chunk, labels, rate)
            strays.extend(map(batch.chunk.place, np.flatnonzero(events.times >= first_stray).tolist()))
            yield events.select(events.times < first_stray)

    new = memory.observe(log())
    if strays:
        logger.warning(
            f"{len(strays):,} rows lie far after all others, and are left out. One is {strays[0]}."
        )
    if survey.too_old:
        logger.warning(
            f"{survey.too_old:,} rows are older than the events that the model can still tell apart,"
            " and are taken to have been counted."
        )
    if repeated := tally.rows - len(strays) - survey.too_old - new:
        logger.info(f"{repeated:,} rows had been counted before, and count once.")
    sizes = {"keys": len(memory.state), "state_bytes": memory.state.nbytes}
    counts = {"rows": tally.rows - survey.blank - len(strays), "new": new}
    return counts | sizes | {"findings": announce(tally.findings())} | tally.summary()
