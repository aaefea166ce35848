"""What a model remembers of past events, and the ways in which that is used, moved and stored."""

import json
import time
import zlib
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import asdict
from pathlib import Path

import numpy as np
from safetensors import safe_open

from lowcross.arrays import Arrays, save_arrays
from lowcross.errors import InputError, listing
from lowcross.features.label import Labels, is_labelled
from lowcross.live.coverage import Extent, Periods, covered, with_period
from lowcross.live.spec import LiveSpec, Values
from lowcross.live.state import Records, State
from lowcross.live.timeline import Timeline
from lowcross.progress import Progress, logger
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source
from lowcross.threads import prefetched

FILE = "live.safetensors"
_KEPT_DIGESTS = 1000
_MOST_LATE = 0.05  # the share of a log that may be older than the state that it goes on from


class LiveMemory:
    """The `state` holds every event that the model was given.

    The state after the training rows alone is kept too, so that the validation rows can be replayed.
    Once rows are observed, the state at the end of training takes its place.
    """

    def __init__(
        self, state: State, trained: Arrays | None, periods: Periods, observed: Sequence[int] = ()
    ) -> None:
        self.spec, self.state, self.trained = state.spec, state, trained
        self.periods = [[float(start), float(end)] for start, end in periods]  # of the logs that it holds
        self.observed = list(observed)  # a digest of each log that `observe` has taken since

    def save(self, folder: Path) -> None:
        """Write the one file."""
        trained = {f"trained.{name}": array for name, array in (self.trained or {}).items()}
        description = json.dumps(
            {"spec": asdict(self.spec), "periods": self.periods, "observed": self.observed}
        )
        save_arrays(self.state.arrays() | trained, folder / FILE, {"live": description})

    @classmethod
    def load(cls, folder: Path) -> "LiveMemory | None":
        """Read what `save` wrote, if it did."""
        if not (folder / FILE).exists():
            return None
        with safe_open(folder / FILE, "np") as file:
            description = json.loads(file.metadata()["live"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        trained = {
            name.removeprefix("trained."): array
            for name, array in arrays.items()
            if name.startswith("trained.")
        }
        return cls(State(LiveSpec(**description.pop("spec")), arrays), trained or None, **description)

    def state_before(self, seconds: np.ndarray) -> State | None:
        """A copy of the fullest state that is older than the rows of these times, if there is one."""
        if self.precedes(seconds):
            return copy(self.state)
        if self.trained and (seconds <= self.trained["newest"]).sum() <= _MOST_LATE * len(seconds):
            return State(self.spec, self.trained)
        return None

    def precedes(self, seconds: np.ndarray) -> bool:
        """Whether rows of these times come after all of the model's events, but for a few late ones."""
        return bool((seconds <= self.state.newest).sum() <= _MOST_LATE * len(seconds))

    def replay(
        self, source: Source, labels: Labels, negative_rate: float, progress: Progress
    ) -> tuple[Timeline, np.ndarray]:
        """A labelled log, ready to be walked from a state that has no events, and a sample of its times."""
        timeline, extent = Timeline(State(self.spec)), Extent()
        for chunk, values, clicks in read_events(self.spec, source, labels, progress):
            require_times(self.spec, chunk, values)
            timeline.add(values, clicks, self.spec.counted(values, clicks, negative_rate))
            extent.add(values[self.spec.time])
        return timeline, extent.sample

    def events(self, chunk: Chunk, labels: Labels, now: float | None, negative_rate: float = 1.0) -> Records:
        """The events among some rows. With `now`, the time of day, one that lies in the future is refused."""
        values = self.spec.values(chunk)
        clicks = labels.clicks(labels.read(chunk))
        require_times(self.spec, chunk, values)
        if now:
            future = np.flatnonzero(values[self.spec.time] > _horizon(self.spec, self.state.newest, now))
            if len(future):
                problem = "lies in the future. Check the sender's clock and zone."
                raise chunk.error(self.spec.time, future[0], problem)
        return Records.of(self.spec, values, clicks).select(self.spec.counted(values, clicks, negative_rate))

    def observe(self, source: Source, labels: Labels, negative_rate: float, progress: Progress) -> int:
        """Take in a labelled log, all or nothing. Returns how many rows had a label."""

        def read(task: str) -> Iterator[Chunk]:
            return progress.track(task, source.chunks([*self.spec.needs, *labels.among(source)]))

        rows = blank = checksum = known = 0
        extent = Extent()
        for chunk in read("Checking events"):
            events = self.events(chunk, labels, time.time())
            checksum += _checksum(events)
            rows += len(chunk)
            blank += int((~is_labelled(labels.read(chunk))).sum())
            known += int(covered(self.periods, events.times).sum())
            extent.add(events.times)
        source.report_omissions(blank)
        digest = zlib.crc32(str(checksum % 2**64).encode())
        if digest in self.observed and rows > blank:
            raise InputError(f"the model has observed the rows of {source.name} before. Give only new rows.")
        if known > _MOST_LATE * rows:
            logger.warning(
                f"{known:,} rows are from times whose events the model holds."
                " If they were among those, they now count twice."
            )
        if not self.observed:
            self.trained = self.state.arrays()
        for chunk in read("Observing events"):
            self.state.observe(self.events(chunk, labels, None, negative_rate))
        self.observed = [*self.observed, digest][-_KEPT_DIGESTS:]
        self.periods = with_period(self.periods, extent.period())
        return rows - blank


def _checksum(events: Records) -> int:
    """A sum over the events, so neither their order nor their split into chunks changes it modulo 2^64."""
    return int((events.keys.sum(axis=1) * (events.times.view(np.int64) | 1)).view(np.uint64).sum())


def read_events(
    spec: LiveSpec, source: Source, labels: Labels, progress: Progress
) -> Iterator[tuple[Chunk, Values, np.ndarray]]:
    """Each chunk of a labelled log, with its keys' values and its clicks."""
    if lacking := [name for name in labels.columns if not source.has(name)]:
        source.find(labels.columns[0], ", the label that live features count")
        logger.warning(f"{source.name} lacks {listing(lacking)}, so their live features get no events.")
    chunks = progress.track("Reading events", source.chunks([*spec.needs, *labels.among(source)]))
    return prefetched((chunk, spec.values(chunk), labels.clicks(labels.read(chunk))) for chunk in chunks)


def require_times(spec: LiveSpec, chunk: Chunk, values: Values) -> None:
    """Refuse rows that have no place in time."""
    if len(bad := np.flatnonzero(~np.isfinite(values[spec.time]))):
        raise chunk.error(
            spec.time, bad[0], "is not a time. An event needs the time at which its row was shown."
        )


def _horizon(spec: LiveSpec, newest: float, now: float) -> float:
    """The latest time that an event can have."""
    latest = now + (15 if spec.naive else 1) * 3600  # Local clocks are up to 14 hours ahead of UTC.
    if spec.time_form == "number" or newest > latest:  # This log does not keep to the real clock.
        return newest + 2 * spec.span
    return latest
