"""Walks a log of any order and size in time order, and keeps what each row saw.

The log is cut into runs, which are sorted one by one and written to a temporary file. The walk then takes
one stretch of time from all runs at once, so each run is read, and its results are written, from end to end.
"""

import threading
import weakref
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np

from lowcross.arrays import Arrays
from lowcross.live.identities import UNNUMBERED
from lowcross.live.records import OUTCOME, READS_OUTCOMES, READS_SHOWINGS, SHOWING, LateOutcomes, Records
from lowcross.live.spec import LiveSpec, Readings, Values
from lowcross.live.state import LiveState
from lowcross.progress import Progress
from lowcross.threads import prefetched

RUN_ROWS = 1 << 16
WINDOW_RECORDS = 1 << 16  # that are walked at a time
_WINDOW_SAMPLES = 256  # A window spans this many of the sampled moments.
_MILLISECOND = 0.001
_IN_MEMORY = 32 << 20  # bytes; a shorter log never reaches the disk


class _Run(NamedTuple):
    first_row: int
    rows: int
    records: int
    offset: int  # of its records in their file


class _Window(NamedTuple):
    """The records of one stretch of time."""

    runs: list[_Run]  # that have some of them
    parts: list[np.ndarray]  # the records of each of those runs
    records: np.ndarray  # the parts, one after another
    order: np.ndarray  # of the records in time


class _Results:
    """What the rows saw in one of their readings. Each run's results lie together, in the walk's order."""

    def __init__(
        self, reading: int, arrays: dict[str, tuple[str, tuple[int, ...]]], scratch: Path | None
    ) -> None:
        self.reading, self._names = reading, list(arrays)
        self._type = np.dtype([("row", "i8"), *arrays.items()])
        self._file = SpooledTemporaryFile(_IN_MEMORY, dir=str(scratch) if scratch else None)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._written = Counter[_Run]()
        self._lock, self._last_runs = threading.Lock(), dict[_Run, np.ndarray]()

    def write(self, window: _Window, seen: Readings) -> None:
        """Append what a window's rows saw to their runs' results."""
        rows = window.records["row"][window.records["kinds"] == self.reading]
        results = np.empty(len(rows), self._type)
        results["row"] = rows
        for name in self._names:
            results[name] = getattr(seen, name)
        ends = np.cumsum([(part["kinds"] == self.reading).sum() for part in window.parts])
        for run, part in zip(window.runs, np.split(results, ends[:-1]), strict=True):
            self._file.seek((run.first_row + self._written[run]) * self._type.itemsize)
            self._file.write(part.view(np.uint8).data)
            self._written[run] += len(part)

    def read(self, runs: list[_Run], rows: np.ndarray) -> Arrays:
        """The results of the rows of these rising numbers."""
        parts = [np.empty(0, self._type)]
        for run in runs:
            start, stop = np.searchsorted(rows, [run.first_row, run.first_row + run.rows])
            if start < stop:
                results = self._of_run(run)
                parts.append(results.take(results["row"][rows[start:stop] - run.first_row]))
        return {name: np.concatenate([part[name] for part in parts]) for name in self._names}

    def _of_run(self, run: _Run) -> np.ndarray:
        """A run's results as they were written, in which `row` now tells where each row's result lies."""
        with self._lock:
            if run not in self._last_runs:
                self._file.seek(run.first_row * self._type.itemsize)
                self._file.readinto((results := np.empty(run.rows, self._type)).view(np.uint8).data)
                results["row"][results["row"] - run.first_row] = np.arange(run.rows)
                # A thread may still be busy with the run before.
                self._last_runs = dict([*list(self._last_runs.items())[-1:], (run, results)])
            return self._last_runs[run]


class Walked(ABC):
    """What each row of a log saw in a walk through it."""

    spec: LiveSpec

    @abstractmethod
    def readings(self, rows: np.ndarray) -> Readings:
        """What the rows of these rising numbers saw."""


class Timeline(Walked):
    """Takes a log's rows in their own order with `add`, and after `walk` gives each one's `readings`."""

    def __init__(self, spec: LiveSpec, scratch: Path | None = None) -> None:
        self.spec = spec
        self.rows = 0
        self.end = -np.inf  # the moment of the last event
        self._runs: list[_Run] = []
        self._waiting: list[np.ndarray] = []
        self._late: list[np.ndarray] = []
        self._moments: list[np.ndarray] = []  # a sample, by which the stretches are chosen
        self._records = SpooledTemporaryFile(_IN_MEMORY, dir=str(scratch) if scratch else None)  # noqa: SIM115
        keys, labels = len(spec.keys), len(spec.base_rates)
        types: list[Any] = ["i1", "f8", ("i8", (keys,)), ("f4", (labels,)), "i8", ("i8", (2,))]
        self._record = np.dtype([("moment", "f8"), ("row", "i8"), *zip(Records._fields, types, strict=True)])
        outcomes = {"statistics": ("f4", (keys, len(spec.statistics))), "overdue": ("f4", (1,))}
        self._results = [_Results(READS_OUTCOMES, outcomes | {"histories": ("i8", (spec.history,))}, scratch)]
        if spec.shown_keys:
            shape = len(spec.shown_keys), len(spec.showing_statistics)
            self._results.append(_Results(READS_SHOWINGS, {"showings": ("f4", shape)}, scratch))

    def add(
        self,
        values: Values,
        clicks: np.ndarray,
        counted: np.ndarray,
        lags: np.ndarray | float = 0,
        late: LateOutcomes | None = None,
    ) -> None:
        """Take more rows. Each is a reading and a showing, and those that are `counted` are outcomes too.

        A row reads the showings that are at least its lag older, and the outcomes a delay older still.
        """
        events = Records.of(self.spec, values, clicks)
        records = np.empty(len(clicks), self._record)
        for name, array in events._asdict().items():
            records[name] = array
        records["moment"] = events.times
        records["row"] = self.rows + np.arange(len(clicks))
        records["kinds"] = SHOWING | OUTCOME * counted
        if late:
            records["clicks"] = late.first
            self._add_late(records[late.rows], late, counted[late.rows])
        self._waiting.append(records.compress(counted | bool(self.spec.shown_keys)))
        for results in self._results:
            readings, delay = self._joined([records]), self.spec.delay * (results.reading == READS_OUTCOMES)
            # A reading never shares its moment with an event, and never sees one of its own time.
            moments = np.nextafter(events.times - delay - lags, np.inf)
            readings["moment"] = np.minimum(moments, np.nextafter(events.times, -np.inf))
            readings["kinds"] = results.reading
            self._waiting.append(readings)
        self.rows += len(clicks)
        if self.rows - self._written_rows() >= RUN_ROWS:
            self._write_run()

    def _add_late(self, records: np.ndarray, late: LateOutcomes, counted: np.ndarray) -> None:
        """Each completes its row's event, for the rows that are shown after it has happened."""
        records["moment"] = late.times - self.spec.delay + _MILLISECOND
        records["kinds"], records["clicks"] = OUTCOME, late.clicks
        self._waiting.append(records[counted])
        self._late.append(records[counted])

    def complete(self, state: LiveState, moment: float) -> None:
        """Give a copy of the state at this moment the outcomes that were yet to come for its events."""
        for late in self._late:
            pending = late[(late["times"] <= moment) & (late["moment"] > moment)]
            state.observe(
                Records(*(pending[name] for name in Records._fields)), state.ledger.delivery(UNNUMBERED)
            )

    def _written_rows(self) -> int:
        return self._runs[-1].first_row + self._runs[-1].rows if self._runs else 0

    def _write_run(self) -> None:
        records = self._joined(self._waiting)
        records = records.take(np.argsort(records["moment"]))
        self._waiting = []
        self.end = records["moment"][records["kinds"] & (SHOWING | OUTCOME) > 0].max(initial=self.end)
        first = self._written_rows()
        self._runs.append(_Run(first, self.rows - first, len(records), self._records.tell()))
        self._records.write(records.view(np.uint8).data)
        self._moments.append(records["moment"][:: max(WINDOW_RECORDS // _WINDOW_SAMPLES, 1)].copy())

    def _joined(self, parts: list[np.ndarray]) -> np.ndarray:
        """As bytes, since NumPy would copy records a field at a time."""
        return np.concatenate([part.view(np.uint8) for part in parts]).view(self._record)

    def _read_records(self, run: _Run, start: int, stop: int) -> np.ndarray:
        self._records.seek(run.offset + start * self._record.itemsize)
        return np.frombuffer(self._records.read((stop - start) * self._record.itemsize), self._record)

    def _windows(self, pauses: Sequence[float]) -> Iterator[_Window | float]:
        """The windows in time order. Each of the `pauses` follows the last record up to that moment."""
        sample = np.sort(np.concatenate([[np.inf], *self._moments]))
        edges = np.union1d(sample[::-_WINDOW_SAMPLES], pauses)
        # For each edge and run: how many records lie before the edge, and how many up to and including it.
        before, through = np.zeros((2, len(edges), len(self._runs)), np.int64)
        for index, run in enumerate(self._runs):
            moments = self._read_records(run, 0, run.records)["moment"].copy()
            before[:, index] = moments.searchsorted(edges, "left")
            through[:, index] = moments.searchsorted(edges, "right")
        done = np.zeros(len(self._runs), np.int64)
        for edge, starts, stops in zip(edges, before, through, strict=True):
            if runs := np.flatnonzero(starts > done).tolist():
                yield self._load(runs, done, starts)
            # Any number of records may lie on the edge. Their order does not matter, so each run goes alone.
            for index in np.flatnonzero(stops > starts).tolist():
                yield self._load([index], starts, stops)
            if edge in pauses:
                yield float(edge)
            done = stops

    def _load(self, runs: list[int], starts: np.ndarray, stops: np.ndarray) -> _Window:
        """A range of records from each of these runs. `starts` and `stops` have an entry for every run."""
        parts = [self._read_records(self._runs[index], starts[index], stops[index]) for index in runs]
        records = self._joined(parts)
        return _Window(
            [self._runs[index] for index in runs],
            parts,
            records,
            np.argsort(records["moment"], kind="stable"),
        )

    def walk(self, state: LiveState, progress: Progress, pauses: Sequence[float] = ()) -> dict[float, Arrays]:
        """Move a state through the whole log. Returns a copy of it at each pause before the `end`."""
        if self.rows > self._written_rows():
            self._write_run()
        progress.start("Replaying events", self.rows)
        copies, delivery = {}, state.new_delivery()

        def walked() -> Iterator[tuple[_Window, Readings]]:
            for window in prefetched(self._windows([pause for pause in pauses if pause < self.end])):
                if isinstance(window, float):
                    copies[window] = state.arrays()
                else:
                    records = Records(*(window.records[name] for name in Records._fields))
                    # A late outcome is no further row of its name, but completes the one that came before.
                    numbers = np.where(records.kinds == OUTCOME, UNNUMBERED, delivery.number)
                    yield window, state.walk(records, window.order, delivery._replace(number=numbers))

        for window, seen in prefetched(walked()):  # Reading, walking and writing run side by side.
            for results in self._results:
                results.write(window, seen)
            progress.advance(len(seen.overdue))
        self._records.close()
        return copies

    def readings(self, rows: np.ndarray) -> Readings:
        """What the rows of these rising numbers saw. Asking in order is quickest."""
        arrays: Arrays = {"showings": np.empty((len(rows), 0, 0), np.float32)}
        for results in self._results:
            arrays |= results.read(self._runs, rows)
        return Readings(**arrays)
