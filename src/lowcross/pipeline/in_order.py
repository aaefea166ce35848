"""Goes through a log of any order and size request by request, with the events that each could know."""

from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lowcross.arrays import unique
from lowcross.features.label import Labels
from lowcross.live.catalogue import Positives
from lowcross.live.memory import LiveMemory
from lowcross.live.records import Records
from lowcross.live.state import LiveState
from lowcross.tables.chunk import Chunk, concatenate
from lowcross.tables.spool import ChunkSpool

SECONDS = "live(seconds)"  # the column of the times as numbers
WINDOW_ROWS, _SAMPLE_ROWS = 1 << 18, 1_000_000


class InOrder:
    """Keeps timed chunks as sorted runs on disk, and gives back one stretch of time after another."""

    def __init__(self, chunks: Iterable[tuple[Chunk, np.ndarray]], scratch: Path | None = None) -> None:
        self.rows, self.first = 0, np.inf
        self._runs = ChunkSpool((self._sorted(*timed) for timed in chunks if len(timed[0])), scratch)

    def _sorted(self, chunk: Chunk, seconds: np.ndarray) -> Chunk:
        self.rows, self.first = self.rows + len(chunk), min(self.first, seconds.min())
        chunk = replace(chunk, columns={**chunk.columns, SECONDS: pa.array(seconds, pa.float64())})
        return chunk.take(np.argsort(seconds, kind="stable"))

    def sampled(self, name: str) -> np.ndarray:
        """A column of numbers, in an even sample of the rows."""
        every = self.rows // _SAMPLE_ROWS + 1
        return np.concatenate([np.empty(0), *(run[name].to_numpy()[::every].copy() for run in self._runs)])

    def __iter__(self) -> Iterator[Chunk]:
        """The rows of one moment always come together."""
        shares = np.arange(WINDOW_ROWS, self.rows, WINDOW_ROWS) / max(self.rows, 1)
        edges = [
            -np.inf,
            *np.unique(np.quantile(self.sampled(SECONDS), shares) if len(shares) else []),
            np.inf,
        ]
        for stretch in pairwise(edges):
            runs = (run.take(np.arange(*run[SECONDS].to_numpy().searchsorted(stretch))) for run in self._runs)
            if parts := [run for run in runs if len(run)]:
                yield concatenate(parts, list(parts[0].columns), parts[0].origin)


class Window(NamedTuple):
    """The requests of a stretch of time, in order. A request is one user's rows of one moment."""

    chunk: Chunk
    events: Records
    bounds: np.ndarray  # where each request's rows begin, and where the last one's end

    @classmethod
    def of(cls, chunk: Chunk, live: LiveMemory, labels: Labels) -> "Window":
        """Sort the rows of a chunk of `InOrder`."""
        events = live.events(chunk, labels)
        order = np.lexsort((events.items, events.keys[:, 0], events.times))
        events = events.select(order)
        begins = (np.diff(events.times) != 0) | (np.diff(events.keys[:, 0]) != 0)
        return cls(chunk.take(order), events, np.flatnonzero(np.r_[True, begins, True]))

    @property
    def firsts(self) -> np.ndarray:
        """Each request's first row."""
        return self.bounds[:-1]

    def request(self, number: int) -> tuple[int, float]:
        """A request's user and time."""
        return self.events.keys[self.bounds[number], 0], self.events.times[self.bounds[number]]

    def taken(self, number: int) -> np.ndarray:
        """The items that the user took in a request."""
        items = Positives.among(self.events.select(slice(*self.bounds[number : number + 2]))).items
        return unique(items[items != 0])


class Replayer:
    """Moves a copy of a live state through a log. `live` is that copy."""

    def __init__(self, memory: LiveMemory, log: InOrder, labels: Labels) -> None:
        self._log, self._labels, spec = log, labels, memory.spec
        start = copy(memory.state) if spec.positives else memory.state_before(log.sampled(SECONDS))
        self.live = LiveMemory(LiveState(spec) if start is None else start, None)
        state = self.live.state
        # A model of positives has only its catalogue, which can go back to any moment, and takes no ledger.
        self._pending: Any = state.catalogue.rewind(self._horizon(log.first)) if spec.positives else None
        self._take: Callable[[Any], None] = state.catalogue.add if spec.positives else state.observe

    def __iter__(self) -> Iterator[Window]:
        for chunk in self._log:
            window = Window.of(chunk, self.live, self._labels)
            events: Any = Positives.among(window.events) if self.live.spec.positives else window.events
            events = events if self._pending is None else events.joined([self._pending, events])
            self._pending = events.select(np.argsort(events.times, kind="stable"))
            yield window
            self.advance(window.events.times[-1])

    def _horizon(self, time: float) -> float:
        return float(min(time - self.live.spec.delay, np.nextafter(time, -np.inf)))

    def advance(self, time: float) -> None:
        """Take in the events that a request of this time can know."""
        if count := self._pending.times.searchsorted(self._horizon(time), "right"):
            self._take(self._pending.select(slice(count)))
            self._pending = self._pending.select(slice(count, None))
