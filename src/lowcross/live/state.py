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


class Records(NamedTuple):
    """Events and readings. Each array has an entry for every record."""

    is_event: np.ndarray
    times: np.ndarray
    keys: np.ndarray  # (records, keys)
    clicks: np.ndarray  # (records, labels), from 0 to 1, or NaN for a blank
    items: np.ndarray

    @classmethod
    def of(cls, spec: LiveSpec, values: Values, clicks: np.ndarray | None = None) -> "Records":
        """Events if there are `clicks`, and readings if not."""
        times = values[spec.time]
        is_event = np.full(len(times), clicks is not None)
        clicks = np.zeros((len(times), len(spec.base_rates))) if clicks is None else clicks
        items = values[spec.item] if spec.item else np.zeros(len(times), np.int64)
        return cls(is_event, times, spec.hashed_keys(values), clicks.astype(np.float32), items)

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


class LiveState:
    """Fading counts for every key, and each user's latest items. The order of events does not matter."""

    def __init__(self, spec: LiveSpec, stored: Arrays | None = None) -> None:
        self.spec = spec
        self._lock = threading.Lock()
        self._rates = np.array([1 / half_life for half_life in spec.half_lives] + [0.0])
        self._priors = np.array([(rate, max(2, 1 / min(rate, 1 - rate))) for rate in spec.base_rates], float)
        self._statistics = len(spec.statistics)
        widths = SUMS + 2 * len(self._rates) * len(spec.base_rates), RECENT + 2 * spec.history
        stored = stored or {
            "counts": np.empty((0, widths[0])),
            "histories": np.empty((0, widths[1])),
            "newest": np.array(-np.inf),
            "events": np.array(0),
        }
        for name, width in zip(("counts", "histories"), widths, strict=True):
            if stored[name].shape[1:] != (width,) or stored[name].dtype != np.float64:
                raise ValueError(f"the live {name} do not fit their description")
        if not (np.isfinite(stored["counts"][:, SUMS:]).all() and stored["newest"] < np.inf):
            raise ValueError("the live counts are not finite")
        self.newest = float(stored["newest"])  # the time of the newest event
        self.events = int(stored["events"])  # how many it has taken
        share = 0.25 if spec.history else 0
        self._counts = KeyTable(stored["counts"], (1 - share) * spec.memory)
        self._histories = KeyTable(stored["histories"], share * spec.memory)

    def __len__(self) -> int:
        return self._counts.used + self._histories.used

    def __reduce__(self) -> tuple[Any, ...]:
        return LiveState, (self.spec, self.arrays())

    @property
    def nbytes(self) -> int:
        """The memory in use."""
        return self._counts.rows.nbytes + self._histories.rows.nbytes

    def arrays(self) -> Arrays:
        """A copy of everything, from which another state can be made."""
        with self._lock:
            tables = {"counts": self._counts.entries(), "histories": self._histories.entries()}
            return tables | {"newest": np.array(self.newest), "events": np.array(self.events)}

    def observe(self, events: Records) -> None:
        """Take in events."""
        self.walk(events, np.arange(len(events.times)))

    def read(self, values: Values) -> Readings:
        """What rows see now. A row without a time is taken to follow the newest event."""
        seconds = np.nan_to_num(values[self.spec.time], nan=max(self.newest, 0) + self.spec.delay)
        return self.walk(Records.of(self.spec, values | {self.spec.time: seconds}), np.arange(len(seconds)))

    def walk(self, records: Records, order: np.ndarray) -> Readings:
        """Visit the records in this order. Returns what the readings among them saw, in their own order."""
        spec, is_event = self.spec, records.is_event
        outputs = np.where(is_event, -1, np.cumsum(~is_event) - 1)  # each reading's row in the results
        count = int((~is_event).sum())
        statistics = np.empty((count, len(spec.keys), self._statistics), np.float32)
        histories = np.empty((count, spec.history), np.int64)
        newest = np.empty(len(order))  # for each record, the time of the newest event when it is visited
        keys, clicks = np.ascontiguousarray(records.keys), np.ascontiguousarray(records.clicks)
        with self._lock:
            newest[order] = np.maximum.accumulate(np.where(is_event, records.times, -np.inf)[order])
            newest = np.maximum(newest, self.newest)
            self.events += len(order) - count
            self.newest = float(newest.max(initial=self.newest))
            # Without events the clock stops. Otherwise everything would fade, and every item would look new.
            times = np.minimum(records.times, newest + spec.usual_wait)
            arguments = order, outputs, times, keys, clicks, self._rates, self._priors, statistics
            self._counts.walk(live.walk_counts, self._faded_count, *arguments)
            if spec.history:  # The user's own key is the first.
                clicked = order, outputs, times, keys[:, 0].copy(), records.items * (clicks[:, 0] > 0.5)
                self._histories.walk(live.walk_histories, lambda rows: rows[:, LAST], *clicked, histories)
        overdue = np.minimum(records.times - times, NEVER)[~is_event, None].astype(np.float32)
        return Readings(statistics, overdue, histories)

    def _faded_count(self, entries: np.ndarray) -> np.ndarray:
        """The logarithm of each key's count under the longest half-life, up to a constant."""
        first = SUMS + 2 * (len(self._rates) - 2) * len(self._priors)
        count = entries[:, first] + entries[:, first + 1]
        return np.asarray(np.log2(count + 1e-30) + entries[:, LAST] * self._rates[-2])
