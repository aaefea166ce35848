"""What `/metrics` tells of a model: unknown ids, drift, and the age of its events."""

import threading
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from lowcross.features.encoder import Encoded
from lowcross.live.memory import LiveMemory
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.side_tables import UNKNOWN_KEY
from lowcross.progress import logger
from lowcross.schema.layout import UNKNOWN
from lowcross.scoring.drift import Drift
from lowcross.scoring.passes import ScoredBatch
from lowcross.tables.chunk import Chunk

WINDOW_ROWS = 100_000  # Drift is judged on at most this many of the latest rows.
_GATHERED_ROWS = 2000  # Small requests are looked at together, which spares each the fixed cost.
_REQUEST_ROWS = 10  # Each request counts for this many more rows, which bounds how many are kept waiting.


class Counts(NamedTuple):
    """What some rows lacked."""

    ids: np.ndarray  # for each column of ids, those that training never saw
    keys: np.ndarray  # for each side table, the keys that it lacked
    overdue: float  # how much longer than usual there had been no event


class Monitor:
    """Gathers the figures of one model from the rows that it scores. A copy starts afresh."""

    def __init__(self, pipeline: Pipeline, live: LiveMemory | None, judges_drift: bool = True) -> None:
        self._pipeline, self._live, self._judges_drift = pipeline, live, judges_drift
        self.stale, self._overdue = False, 0.0
        encoder = pipeline.encoder
        ids = [f.fields[0] for f in encoder.features.values() if not (f.NUMERIC or f.COMPUTED)]
        self._id_slots = {item.column: encoder.layout.slots(item)[0] for item in ids}
        self._unknown_ids, self._unknown_keys = np.zeros(len(ids), int), np.zeros(len(pipeline.tables), int)
        self._drift = Drift(pipeline)
        self._drifted = set[str]()  # the columns that drifted in the window before this one
        self._waiting: list[Encoded] = []
        self._chunks: list[Chunk] = []
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return Monitor, (self._pipeline, self._live, self._judges_drift)

    def add(self, scored: ScoredBatch) -> None:
        """Take scored rows."""
        spec, keys = self._pipeline.live, np.zeros_like(self._unknown_keys)
        for number, matches in scored.batch.matches.items():
            keys[number] = np.count_nonzero(matches == UNKNOWN_KEY)
        ids = (scored.encoded.codes.T[list(self._id_slots.values())] == UNKNOWN).sum(axis=1)
        self.add_counts(Counts(ids, keys, spec.overdue(scored.batch.chunk).max(initial=0) if spec else 0))
        if self._judges_drift:
            with self._lock:
                self._waiting.append(scored.encoded)
                self._chunks.append(scored.batch.chunk)
                if sum(len(item.codes) + _REQUEST_ROWS for item in self._waiting) >= _GATHERED_ROWS:
                    self._look()

    def add_counts(self, counts: Counts) -> None:
        """Take those of rows that were scored here or elsewhere."""
        with self._lock:
            self._unknown_ids += counts.ids
            self._unknown_keys += counts.keys
        self.note_overdue(counts.overdue)

    def take_counts(self) -> Counts:
        """Give up the counts so far, for another monitor to add."""
        counts = Counts(self._unknown_ids.copy(), self._unknown_keys.copy(), self._overdue)
        self._unknown_ids[:] = self._unknown_keys[:] = 0
        return counts

    def note_overdue(self, seconds: float) -> None:
        """Warn once each time that events stop coming."""
        stale = bool(self._pipeline.live and seconds > self._pipeline.live.usual_wait)
        if stale and not self.stale:
            logger.warning(
                "no event has come for a long time, so the live features are out of date. Send /events."
            )
        self.stale, self._overdue = stale, seconds

    def _look(self) -> None:
        if not self._waiting:
            return
        codes, _, numbers = zip(*self._waiting, strict=True)
        rows = Encoded(np.concatenate(codes), np.empty(0), np.hstack(numbers))
        chunks, self._waiting, self._chunks = self._chunks, [], []
        self._drift.add(rows, *chunks)
        if self._drift.rows >= WINDOW_ROWS:
            self._drifted = set(self._drift.columns())
            self._drift = Drift(self._pipeline)

    def metrics(self) -> Iterator[Metric]:
        """The figures as they stand."""
        with self._lock:
            self._look()
            drifted = set(self._drift.columns())
            if self._drift.rows < _GATHERED_ROWS:  # The new window is too short to clear a column yet.
                drifted |= self._drifted
        ids = CounterMetricFamily(
            "lowcross_unknown_ids", "Scored ids that training never saw", labels=["column"]
        )
        for name, count in zip(self._id_slots, self._unknown_ids.tolist(), strict=True):
            ids.add_metric([name], count)
        keys = CounterMetricFamily(
            "lowcross_unknown_keys", "Keys that a side table lacked", labels=["column"]
        )
        unknown = Counter[str]()
        for table, count in zip(self._pipeline.tables, self._unknown_keys.tolist(), strict=True):
            unknown[table.key] += count
        for name, count in unknown.items():
            keys.add_metric([name], count)
        drift = GaugeMetricFamily("lowcross_drift", "1 if a column differs from training", labels=["column"])
        for name, feature in self._pipeline.encoder.features.items():
            if not feature.COMPUTED:
                drift.add_metric([name], name in drifted)
        yield from (ids, keys, drift)
        if live := self._live:
            newest = live.state.newest
            yield GaugeMetricFamily("lowcross_newest_event_seconds", "The newest event's time", newest)
            if live.spec.time_form != "number":
                yield GaugeMetricFamily("lowcross_newest_event_age_seconds", "Its age", time.time() - newest)
            yield GaugeMetricFamily("lowcross_live_state_bytes", "The live state's memory", live.state.nbytes)
            yield CounterMetricFamily(
                "lowcross_forgotten_keys", "Keys forgotten for lack of memory", live.state.forgotten
            )
