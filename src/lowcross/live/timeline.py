"""Walks a log of any order and size in time order, and keeps what each row saw.

The log is cut into runs, which are sorted one by one and written to a temporary file. The walk then takes
one stretch of time from all runs at once, so each run is read, and its results are written, from end to end.
"""

import threading
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np

from lowcross.arrays import Arrays
from lowcross.live.spec import LiveSpec, Readings, Values
from lowcross.live.state import LiveState, Records
from lowcross.progress import Progress
from lowcross.threads import prefetched

RUN_ROWS = 1 << 16
WINDOW_RECORDS = 1 << 16  # that are walked at a time
_WINDOW_SAMPLES = 256  # A window spans this many of the sampled moments.
_IN_MEMORY = 32 << 20  # bytes; a shorter log never reaches the disk


class _Run(NamedTuple):
    first_row: int
    rows: int
    records: int
    offset: int  # of its records in their file


class _Window(NamedTuple):
    """The records of one stretch of time."""

    runs: list[int]  # the index of each run that has some of them
    parts: list[np.ndarray]  # the records of each of those runs
    records: np.ndarray  # the parts, one after another
    order: np.ndarray  # of the records in time


class Timeline:
    """Takes a log's rows in their own order with `add`, and after `walk` gives each one's `readings`."""

    def __init__(self, spec: LiveSpec, scratch: Path | None = None) -> None:
        self.spec = spec
        self.rows = 0
        self._runs: list[_Run] = []
        self._waiting: list[np.ndarray] = []
        self._moments: list[np.ndarray] = []  # a sample, by which the stretches are chosen
        self._lock, self._last_runs = threading.Lock(), dict[_Run, np.ndarray]()
        spooled = partial(SpooledTemporaryFile, _IN_MEMORY, dir=str(scratch) if scratch else None)
        self._records, self._results = spooled(), spooled()
        weakref.finalize(self, self._results.close)
        keys, labels = len(spec.keys), len(spec.base_rates)
        kinds: list[Any] = ["?", "f8", ("i8", (keys,)), ("f4", (labels,)), "i8"]
        self._record = np.dtype([("moment", "f8"), ("row", "i8"), *zip(Records._fields, kinds, strict=True)])
        kinds = [("f4", (keys, len(spec.statistics))), ("f4", (1,)), ("i8", (spec.history,))]
        self._result = np.dtype([("row", "i8"), *zip(Readings._fields, kinds, strict=True)])

    def add(
        self, values: Values, clicks: np.ndarray, counted: np.ndarray, lags: np.ndarray | float = 0
    ) -> None:
        """Take more rows. Each is a reading, and those that are `counted` are events too.

        A row reads the events that are at least the delay, and its lag, older than itself.
        """
        events = Records.of(self.spec, values, clicks)
        records = np.empty(len(clicks), self._record)
        for name, array in events._asdict().items():
            records[name] = array
        records["moment"] = events.times
        records["row"] = self.rows + np.arange(len(clicks))
        self._waiting.append(records[counted])
        # A reading never shares its moment with an event, and never sees one of its own time.
        moments = np.nextafter(events.times - self.spec.delay - lags, np.inf)
        records["moment"] = np.minimum(moments, np.nextafter(events.times, -np.inf))
        records["is_event"] = False
        self._waiting.append(records)
        self.rows += len(clicks)
        if self.rows - self._written_rows() >= RUN_ROWS:
            self._write_run()

    def _written_rows(self) -> int:
        return self._runs[-1].first_row + self._runs[-1].rows if self._runs else 0

    def _write_run(self) -> None:
        records = np.concatenate(self._waiting)
        records = records.take(np.argsort(records["moment"]))
        self._waiting = []
        first = self._written_rows()
        self._runs.append(_Run(first, self.rows - first, len(records), self._records.tell()))
        self._records.write(records.view(np.uint8).data)
        self._moments.append(records["moment"][:: max(WINDOW_RECORDS // _WINDOW_SAMPLES, 1)].copy())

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
        records = np.concatenate([part.view(np.uint8) for part in parts]).view(self._record)
        return _Window(runs, parts, records, np.argsort(records["moment"], kind="stable"))

    def walk(self, state: LiveState, progress: Progress, pauses: Sequence[float] = ()) -> dict[float, Arrays]:
        """Move a state through the whole log. Returns a copy of it at each of the moments in `pauses`."""
        if self.rows > self._written_rows():
            self._write_run()
        progress.start("Replaying events", self.rows)
        copies = {}

        def walked() -> Iterator[tuple[_Window, Readings]]:
            for window in prefetched(self._windows(pauses)):
                if isinstance(window, float):
                    copies[window] = state.arrays()
                else:
                    records = Records(*(window.records[name] for name in Records._fields))
                    yield window, state.walk(records, window.order)

        filled = [run.first_row for run in self._runs]
        for window, seen in prefetched(walked()):  # Reading, walking and writing run side by side.
            self._write_results(window, seen, filled)
            progress.advance(len(seen.overdue))
        self._records.close()
        return copies

    def _write_results(self, window: _Window, seen: Readings, filled: list[int]) -> None:
        """Append what a window's rows saw to their runs' results. `filled` holds each run's next place."""
        results = np.empty(len(seen.overdue), self._result)
        results["row"] = window.records["row"][~window.records["is_event"]]
        for name, array in seen._asdict().items():
            results[name] = array
        ends = np.cumsum([(~part["is_event"]).sum() for part in window.parts])
        for index, part in zip(window.runs, np.split(results, ends[:-1]), strict=True):
            self._results.seek(filled[index] * self._result.itemsize)
            self._results.write(part.view(np.uint8).data)
            filled[index] += len(part)

    def readings(self, rows: np.ndarray) -> Readings:
        """What the rows of these rising numbers saw. Asking in order is quickest."""
        parts = [np.empty(0, self._result)]
        for run in self._runs:
            start, stop = np.searchsorted(rows, [run.first_row, run.first_row + run.rows])
            if start < stop:
                results, places = self._results_of(run), rows[start:stop] - run.first_row
                parts.append(results.take(results["row"][places]))
        return Readings(*(np.concatenate([part[name] for part in parts]) for name in Readings._fields))

    def _results_of(self, run: _Run) -> np.ndarray:
        """A run's results as they were written, in which `row` now tells where each row's result lies."""
        with self._lock:
            if run not in self._last_runs:
                self._results.seek(run.first_row * self._result.itemsize)
                self._results.readinto((results := np.empty(run.rows, self._result)).view(np.uint8).data)
                results["row"][results["row"] - run.first_row] = np.arange(run.rows)
                # A thread may still be busy with the run before.
                self._last_runs = dict([*list(self._last_runs.items())[-1:], (run, results)])
            return self._last_runs[run]
