"""Walks a log of any order and size in time order, and keeps what each row saw.

The log is cut into runs, which are sorted one by one and written to a temporary file. The walk then takes
one stretch of time from all runs at once, so each run is read, and its results are written, from end to end.
"""

import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np

from lowcross.arrays import Arrays
from lowcross.live.spec import Values
from lowcross.live.state import Readings, Records, State
from lowcross.progress import Progress
from lowcross.threads import prefetched

RUN_ROWS = 1 << 16
WINDOW_RECORDS = 1 << 16  # that are walked at a time
_IN_MEMORY = 32 << 20  # bytes; a shorter log never reaches the disk


class _Run(NamedTuple):
    first_row: int
    rows: int
    records: int
    offset: int  # of its records in their file


class Timeline:
    """Takes a log's rows in their own order with `add`, and after `walk` gives each one's `readings`."""

    def __init__(self, state: State, scratch: Path | None = None) -> None:
        self.state, self.spec, spec = state, state.spec, state.spec
        self.rows, self._runs = 0, list[_Run]()
        self._waiting: list[np.ndarray] = []
        self._moments: list[np.ndarray] = []  # a sample, by which the stretches are chosen
        self._last_run: tuple[_Run, np.ndarray] | None = None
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
        records["moment"], records["row"] = events.times, self.rows + np.arange(len(clicks))
        self._waiting.append(records[counted])
        # A reading never shares its moment with an event, and never sees one of its own time.
        moments = np.nextafter(events.times - self.spec.delay - lags, np.inf)
        records["moment"], records["is_event"] = (
            np.minimum(moments, np.nextafter(events.times, -np.inf)),
            False,
        )
        self._waiting.append(records)
        self.rows += len(clicks)
        if self.rows - self._written_rows() >= RUN_ROWS:
            self._write_run()

    def _written_rows(self) -> int:
        return self._runs[-1].first_row + self._runs[-1].rows if self._runs else 0

    def _write_run(self) -> None:
        records, first = np.concatenate(self._waiting), self._written_rows()
        records, self._waiting = records.take(np.argsort(records["moment"])), []
        self._runs.append(_Run(first, self.rows - first, len(records), self._records.tell()))
        self._records.write(records.view(np.uint8).data)
        self._moments.append(records["moment"][:: max(WINDOW_RECORDS // 256, 1)].copy())

    def _read_records(self, run: _Run, start: int, stop: int) -> np.ndarray:
        self._records.seek(run.offset + start * self._record.itemsize)
        return np.frombuffer(self._records.read((stop - start) * self._record.itemsize), self._record)

    def _windows(self, pauses: Sequence[float]) -> Iterator[list[tuple[Any, ...]] | float]:
        """The pieces of runs to walk together, each as the run's index and a range of its records.

        Each of the `pauses` comes too, once every record up to that moment has.
        """
        edges = np.union1d(np.sort(np.concatenate([[np.inf], *self._moments]))[::-256], pauses)
        bounds = np.zeros((2 * len(edges) + 1, len(self._runs)), np.int64)
        for index, run in enumerate(self._runs):
            moments = self._read_records(run, 0, run.records)["moment"].copy()
            bounds[1::2, index], bounds[2::2, index] = (
                moments.searchsorted(edges, s) for s in ("left", "right")
            )
        for window, (starts, stops) in enumerate(pairwise(bounds)):
            pieces = [(index, starts[index], stops[index]) for index in np.flatnonzero(stops > starts)]
            # Records at an edge share one moment. There may be any number, and their order does not matter.
            yield from ([piece] for piece in pieces) if window % 2 else filter(None, [pieces])
            if window % 2 and edges[window // 2] in pauses:
                yield float(edges[window // 2])

    def _load(self, pieces: list[tuple[Any, ...]] | float) -> tuple[Any, ...] | float:
        """A window's pieces, their records apart and together, and the order of those in time."""
        if isinstance(pieces, float):
            return pieces
        parts = [self._read_records(self._runs[index], start, stop) for index, start, stop in pieces]
        records = np.concatenate([part.view(np.uint8) for part in parts]).view(self._record)
        return pieces, parts, records, np.argsort(records["moment"], kind="stable")

    def walk(self, progress: Progress, pauses: Sequence[float] = ()) -> dict[float, Arrays]:
        """Move the state through the whole log. Returns a copy of it at each of the moments in `pauses`."""
        if self.rows > self._written_rows():
            self._write_run()
        progress.start("Replaying events", self.rows)
        filled, copies = [run.first_row for run in self._runs], {}

        def visit(window: tuple[Any, ...] | float) -> tuple[Any, ...]:
            if isinstance(window, float):
                copies[window] = self.state.arrays()
                return ()
            pieces, parts, records, order = window
            return (
                pieces,
                parts,
                records,
                self.state.walk(Records(*(records[name] for name in Records._fields)), order),
            )

        # Reading, walking and writing each go on while the others do.
        for pieces, parts, records, seen in filter(
            None, prefetched(map(visit, prefetched(map(self._load, self._windows(pauses)))))
        ):
            results = np.empty(len(seen.overdue), self._result)
            for name, array in (("row", records["row"][~records["is_event"]]), *seen._asdict().items()):
                results[name] = array
            ends = np.cumsum([(~part["is_event"]).sum() for part in parts])
            for (index, _, _), own in zip(pieces, np.split(results, ends[:-1]), strict=True):
                self._results.seek(filled[index] * self._result.itemsize)
                self._results.write(own.view(np.uint8).data)
                filled[index] += len(own)
            progress.advance(len(results))
        self._records.close()
        return copies

    def readings(self, start: int, stop: int) -> Readings:
        """What these rows saw. Asking in order is quickest."""
        runs = [run for run in self._runs if run.first_row < stop and start < run.first_row + run.rows]
        parts = [self._in_order(run)[max(start - run.first_row, 0) : stop - run.first_row] for run in runs]
        parts = parts or [np.empty(0, self._result)]
        return Readings(*(np.concatenate([part[name] for part in parts]) for name in Readings._fields))

    def _in_order(self, run: _Run) -> np.ndarray:
        if self._last_run is None or self._last_run[0] != run:
            self._results.seek(run.first_row * self._result.itemsize)
            results = np.frombuffer(self._results.read(run.rows * self._result.itemsize), self._result)
            self._last_run = run, results.take(np.argsort(results["row"]))
        return self._last_run[1]
