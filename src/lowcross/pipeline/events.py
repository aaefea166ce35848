"""Reads a labelled log as events: to replay it, or to move a model's live state on."""

import time
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from lowcross.errors import InputError, listing
from lowcross.features.label import Labels, is_labelled
from lowcross.live.coverage import MOST_LATE, Extent, covered
from lowcross.live.memory import LiveMemory
from lowcross.live.spec import Values
from lowcross.live.state import LiveState, Records
from lowcross.live.timeline import Timeline
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.resends import Timing, find_resends
from lowcross.pipeline.tally import Tally
from lowcross.progress import Progress, logger
from lowcross.schema.findings import announce
from lowcross.tables.source import Source
from lowcross.tables.spool import SpooledSource
from lowcross.threads import prefetched


class Replay(NamedTuple):
    """What each row of a log saw of the rows before it."""

    timeline: Timeline
    is_old: bool  # whether the rows are as old as the training rows, so that the walk began without events


def event_columns(pipeline: Pipeline, labels: Labels, source: Source) -> list[str]:
    """The columns that a source's events are read from."""
    assert pipeline.live
    source.find(labels.columns[0], ", the label that live features count")
    return [*pipeline.live.needs, *filter(source.has, labels.columns), *source.readable(pipeline.event)]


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
    if lacking := [name for name in labels.columns if name not in names]:
        logger.warning(f"{source.name} lacks {listing(lacking)}, so their live features get no events.")

    resends = find_resends(pipeline, labels, source, event_timing(pipeline))

    def read() -> Iterator[tuple[Values, np.ndarray, np.ndarray]]:
        for batch in progress.track("Reading events", pipeline.read(source, names)):
            values = spec.event_values(batch.chunk)
            # A copy is no event, and sees what its original saw.
            copies, values[spec.time] = resends.restore(batch.places, values[spec.time])
            yield values, labels.clicks(labels.read(batch.chunk)), copies

    timeline, extent = Timeline(spec), Extent()
    for values, clicks, copies in prefetched(read()):
        timeline.add(values, clicks, spec.counted(values, clicks, negative_rate) & ~copies)
        extent.add(values[spec.time])
    start = memory.state_before(extent.sample)
    timeline.walk(LiveState(spec) if start is None else start, progress)
    return Replay(timeline, start is None)


def observe(
    pipeline: Pipeline,
    labels: Labels,
    memory: LiveMemory,
    source: Source,
    progress: Progress,
    negative_rate: float = 1.0,
) -> dict[str, Any]:
    """Take in a labelled log, all or nothing."""
    names = event_columns(pipeline, labels, source)
    spooled = SpooledSource(source, source.chunks(pipeline.raw_columns(names, source.has)))
    tally, extent = Tally(pipeline), Extent()
    blank = checksum = known = 0
    for batch in progress.track("Checking events", pipeline.read(spooled, names)):
        events = memory.events(batch.chunk, labels, time.time())
        tally.add(batch)
        extent.add(events.times)
        checksum += _checksum(events)
        blank += int((~is_labelled(labels.read(batch.chunk))).sum())
        known += int(covered(memory.periods, events.times).sum())
    source.report_omissions(blank)
    digest = zlib.crc32(str(checksum % 2**64).encode())
    if digest in memory.observed and tally.rows > blank:
        raise InputError(f"the model has observed the rows of {source.name} before. Give only new rows.")
    if known > MOST_LATE * tally.rows:
        logger.warning(
            f"{known:,} rows are from times whose events the model holds."
            " If they were among those, they now count twice."
        )
    batches = progress.track("Observing events", pipeline.read(spooled, names))
    memory.observe(
        (memory.events(batch.chunk, labels, None, negative_rate) for batch in batches),
        digest,
        extent.period(),
    )
    sizes = {"rows": tally.rows - blank, "keys": len(memory.state), "state_bytes": memory.state.nbytes}
    return sizes | {"findings": announce(tally.findings())} | tally.summary()


def _checksum(events: Records) -> int:
    """A sum over the events, so neither their order nor their split into chunks changes it modulo 2^64."""
    return int((events.keys.sum(axis=1) * (events.times.view(np.int64) | 1)).view(np.uint64).sum())
