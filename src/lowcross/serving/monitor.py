"""What `/metrics` tells of a model: unknown ids, drift, and the age of its events."""

import threading
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from lowcross.features.encoder import Encoded
from lowcross.live.memory import LiveMemory
from lowcross.pipeline.pipeline import Pipeline
from lowcross.pipeline.tally import Tally
from lowcross.progress import logger
from lowcross.schema.layout import UNKNOWN
from lowcross.scoring.drift import Drift
from lowcross.scoring.passes import ScoredBatch
from lowcross.tables.chunk import Chunk

WINDOW_ROWS = 100_000  # Drift is judged on at most this many of the latest rows.
_GATHERED_ROWS = 2000  # Small requests are looked at together, which spares each the fixed cost.
_REQUEST_ROWS = 10  # Each request counts for this many more rows, which bounds how many are kept waiting.


class Monitor:
    """Gathers the figures of one model from the rows that it scores."""

    def __init__(self, pipeline: Pipeline, live: LiveMemory | None) -> None:
        self._pipeline, self._live, self._tally = pipeline, live, Tally(pipeline)
        self.stale = False
        encoder = pipeline.encoder
        ids = [f.fields[0] for f in encoder.features.values() if not (f.NUMERIC or f.COMPUTED)]
        self._id_slots = {item.column: encoder.layout.slots(item)[0] for item in ids}
        self._unknown_ids = np.zeros(len(ids), np.int64)
        self._drift = Drift(pipeline)
        self._drifted = set[str]()  # the columns that drifted in the window before this one
        self._waiting: list[Encoded] = []
        self._chunks: list[Chunk] = []
        self._lock = threading.Lock()

    def add(self, scored: ScoredBatch) -> None:
        """Take scored rows."""
        if spec := self._pipeline.live:
            self.note_overdue(spec.overdue(scored.batch.chunk).max(initial=0))
        with self._lock:
            self._tally.add(scored.batch)
            self._waiting.append(scored.encoded)
            self._chunks.append(scored.batch.chunk)
            if sum(len(item.codes) + _REQUEST_ROWS for item in self._waiting) >= _GATHERED_ROWS:
                self._look()

    def note_overdue(self, seconds: float) -> None:
        """Warn once each time that events stop coming."""
        stale = bool(self._pipeline.live and seconds > self._pipeline.live.usual_wait)
        if stale and not self.stale:
            logger.warning(
                "no event has come for a long time, so the live features are out of date. Send /events."
            )
        self.stale = stale

    def _look(self) -> None:
        if not self._waiting:
            return
        codes, _, numbers = zip(*self._waiting, strict=True)
        rows = Encoded(np.concatenate(codes), np.empty(0), np.hstack(numbers))
        chunks, self._waiting, self._chunks = self._chunks, [], []
        self._unknown_ids += (rows.codes[:, list(self._id_slots.values())] == UNKNOWN).sum(axis=0)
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
        for number, table in enumerate(self._pipeline.tables):
            unknown[table.key] += self._tally.unknown[number]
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
