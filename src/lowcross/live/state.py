"""The state that events move and that rows read. Training, replay and the server all use this one class."""

import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lowcross.arrays import Arrays
from lowcross.jit import live
from lowcross.jit.live import KEY, LAST, NEVER, RECENT, SUMS
from lowcross.live.spec import LiveSpec, Readings, Values

_FULLEST = 0.6  # Past this share of a table, searches grow long.
_SMALLEST = 1024  # rows of a table


# What a record does. A row counts as a SHOWING as soon as it is shown, and as an OUTCOME once its label is
# known. An event that brings both is both. In a walk, a row reads the two at different moments.
SHOWING, OUTCOME, READS_SHOWINGS, READS_OUTCOMES = 1, 2, 4, 8
_SHOWINGS_SHARE = _HISTORIES_SHARE = 0.25  # of the state's memory


class Records(NamedTuple):
    """Events and readings. Each array has an entry for every record."""

    kinds: np.ndarray  # a sum of the flags above
    times: np.ndarray
    keys: np.ndarray  # (records, keys)
    clicks: np.ndarray  # (records, labels), from 0 to 1, or NaN for a blank
    items: np.ndarray

    @classmethod
    def of(cls, spec: LiveSpec, values: Values, clicks: np.ndarray | None = None) -> "Records":
        """Events if there are `clicks`, and readings if not."""
        times = values[spec.time]
        kinds = np.full(
            len(times), READS_SHOWINGS | READS_OUTCOMES if clicks is None else SHOWING | OUTCOME, np.int8
        )
        clicks = np.zeros((len(times), len(spec.base_rates))) if clicks is None else clicks
        items = values[spec.item] if spec.item else np.zeros(len(times), np.int64)
        return cls(kinds, times, spec.hashed_keys(values), clicks.astype(np.float32), items)

    def select(self, rows: np.ndarray) -> "Records":
        """Some of the records."""
        return Records(*(array[rows] for array in self))


class KeyTable:
    """A hash table that grows up to a size, and then forgets the quarter of its keys that is worth least."""

    def __init__(self, entries: np.ndarray, most_bytes: float) -> None:
        self.most_rows = max(int(most_bytes) // (8 * entries.shape[1]), _SMALLEST)
        self.used = len(entries)
        self._fill(entries, max(min(2 * self.used, self.most_rows), int(self.used / _FULLEST), _SMALLEST))

    def _fill(self, entries: np.ndarray, size: int) -> None:
        self.rows = np.zeros((size, entries.shape[1]))
        live.insert_rows(self.rows.view(np.int64), entries.view(np.int64))

    def entries(self) -> np.ndarray:
        """A copy of the rows in use."""
        return np.asarray(self.rows[self.rows.view(np.int64)[:, KEY] != 0])

    def walk(
        self, kernel: Any, worth: Callable[[np.ndarray], np.ndarray], order: np.ndarray, *rest: Any
    ) -> None:
        """Run a kernel of `jit.live` to the end of `order`, making room whenever it asks."""
        while True:
            room = max(int(_FULLEST * len(self.rows)) - self.used, 0)
            done, added = kernel(self.rows, self.rows.view(np.int64), room, order, *rest)
            self.used += added
            order = order[done:]
            if not len(order):
                return
            if len(self.rows) < self.most_rows:
                self._fill(self.rows, min(4 * len(self.rows), self.most_rows))
            else:
                self._forget(worth(self.rows))

    def _forget(self, worths: np.ndarray) -> None:
        bits = self.rows.view(np.int64)
        used = np.flatnonzero(bits[:, KEY])
        count = self.used // 4
        removed = np.zeros(len(self.rows), bool)
        removed[used[np.argpartition(worths[used], count)[:count]]] = True
        live.remove_rows(bits, removed)
        self.used -= count


class _Visit(NamedTuple):
    """The records that one table takes, as the kernels of `jit.live` want them."""

    order: np.ndarray
    outputs: np.ndarray  # each reading's row in the results, or -1
    times: np.ndarray
    readings: int
    newest: float  # the time of the table's newest event afterwards

    @classmethod
    def of(
        cls, records: Records, order: np.ndarray, event: int, reading: int, newest: float, spec: LiveSpec
    ) -> "_Visit":
        order, reads = order[records.kinds[order] & (event | reading) > 0], records.kinds & reading > 0
        latest = np.full(len(reads), newest)  # for each record, the newest event's time when it is visited
        latest[order] = np.maximum.accumulate(np.where(reads, newest, records.times.clip(min=newest))[order])
        # Without events the clock stops. Otherwise everything would fade, and every item would look new.
        times = np.minimum(records.times, latest + spec.usual_wait)
        outputs = np.where(reads, np.cumsum(reads) - 1, -1)
        return cls(order, outputs, times, int(reads.sum()), float(latest.max(initial=newest)))


def _last_time(entries: np.ndarray) -> np.ndarray:
    return entries[:, LAST]


class LiveState:
    """Fading counts for every key, and each user's latest items. The order of events does not matter."""

    def __init__(self, spec: LiveSpec, stored: Arrays | None = None) -> None:
        self.spec, stored = spec, stored or {}
        self._lock = threading.Lock()
        self._rates = np.array([1 / half_life for half_life in spec.half_lives] + [0.0])
        self._priors = np.array([(rate, max(2, 1 / min(rate, 1 - rate))) for rate in spec.base_rates], float)
        self._showing_rates = 1 / np.array(spec.showing_half_lives, float)
        self._statistics, self._shown_keys = len(spec.statistics), len(spec.shown_keys)
        self.newest = float(stored.get("newest", -np.inf))  # the time of the newest outcome
        self._newest_showing = float(stored.get("newest_showing", -np.inf))
        self.events = int(stored.get("events", 0))  # how many outcomes it has taken

        def table(name: str, width: int, share: float) -> KeyTable:
            entries = stored[name] if name in stored and share else np.empty((0, width))
            if entries.shape[1:] != (width,) or entries.dtype != np.float64:
                raise ValueError(f"the live {name} do not fit their description")
            if not (name == "histories" or np.isfinite(entries[:, SUMS:]).all()) or not self.newest < np.inf:
                raise ValueError(f"the live {name} are not finite")
            return KeyTable(entries, share * spec.memory)

        shares = _HISTORIES_SHARE * bool(spec.history), _SHOWINGS_SHARE * bool(self._shown_keys)
        self._tables = {
            "counts": table("counts", SUMS + 2 * len(self._rates) * len(spec.base_rates), 1 - sum(shares)),
            "histories": table("histories", RECENT + 2 * spec.history, shares[0]),
            "showings": table("showings", SUMS + 2 * len(self._showing_rates), shares[1]),
        }

    def __len__(self) -> int:
        return sum(table.used for table in self._tables.values())

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveState, (self.spec, self.arrays())

    @property
    def nbytes(self) -> int:
        """The memory in use."""
        return sum(table.rows.nbytes for table in self._tables.values())

    def arrays(self) -> Arrays:
        """A copy of everything, from which another state can be made."""
        with self._lock:
            scalars = {"newest": self.newest, "newest_showing": self._newest_showing, "events": self.events}
            tables = {name: table.entries() for name, table in self._tables.items()}
            return tables | {name: np.array(value) for name, value in scalars.items()}

    def observe(self, events: Records) -> None:
        """Take in events."""
        self.walk(events, np.arange(len(events.times)))

    def read(self, values: Values) -> Readings:
        """What rows see now. A row without a time is taken to follow the newest event."""
        seconds = np.nan_to_num(values[self.spec.time], nan=max(self.newest, 0) + self.spec.delay)
        return self.walk(Records.of(self.spec, values | {self.spec.time: seconds}), np.arange(len(seconds)))

    def walk(self, records: Records, order: np.ndarray) -> Readings:
        """Visit the records in this order. Returns what the readings among them saw, in their own order."""
        with self._lock:
            return Readings(*self._walk_outcomes(records, order), self._walk_showings(records, order))

    def _walk_outcomes(
        self, records: Records, order: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        spec, visit = self.spec, _Visit.of(records, order, OUTCOME, READS_OUTCOMES, self.newest, self.spec)
        self.newest, self.events = visit.newest, self.events + len(visit.order) - visit.readings
        statistics = np.empty((visit.readings, len(spec.keys), self._statistics), np.float32)
        histories = np.empty((visit.readings, spec.history), np.int64)
        keys, clicks = np.ascontiguousarray(records.keys), np.ascontiguousarray(records.clicks)
        arguments = *visit[:3], keys, clicks, self._rates, self._priors, statistics
        self._tables["counts"].walk(live.walk_counts, self._faded_count, *arguments)
        if spec.history:  # The user's own key is the first.
            clicked = *visit[:3], keys[:, 0].copy(), records.items * (clicks[:, 0] > 0.5), histories
            self._tables["histories"].walk(live.walk_histories, _last_time, *clicked)
        overdue = np.minimum(records.times - visit.times, NEVER)[visit.outputs >= 0, None]
        return statistics, overdue.astype(np.float32), histories

    def _walk_showings(self, records: Records, order: np.ndarray) -> np.ndarray:
        """Showings are counted as the events of a label that never happens, whose lifts are left out."""
        spans = len(self._showing_rates)
        if not self._shown_keys:
            return np.empty((np.count_nonzero(records.kinds & READS_SHOWINGS), 0, spans + 2), np.float32)
        visit = _Visit.of(records, order, SHOWING, READS_SHOWINGS, self._newest_showing, self.spec)
        self._newest_showing = visit.newest
        statistics = np.empty((visit.readings, self._shown_keys, 2 * spans + 3), np.float32)
        keys, never = records.keys[:, : self._shown_keys].copy(), np.zeros((len(records.keys), 1), np.float32)
        arguments = *visit[:3], keys, never, self._showing_rates, self._priors[:1], statistics
        self._tables["showings"].walk(live.walk_counts, _last_time, *arguments)
        return statistics.take([*range(spans), -3, -2], axis=2)

    def _faded_count(self, entries: np.ndarray) -> np.ndarray:
        """The logarithm of each key's count under the longest half-life, up to a constant."""
        first = SUMS + 2 * (len(self._rates) - 2) * len(self._priors)
        count = entries[:, first] + entries[:, first + 1]
        return np.asarray(np.log2(count + 1e-30) + entries[:, LAST] * self._rates[-2])
