"""The state that events move and that rows read. Training, replay and the server all use this one class."""

import threading
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lowcross.arrays import Arrays
from lowcross.jit import live
from lowcross.jit.live import KEY, LAST, NEVER, RECENT, SUMS
from lowcross.live.catalogue import Catalogue, Positives
from lowcross.live.identities import FROM_SERVER, UNNUMBERED
from lowcross.live.ledger import Delivery, Ledger
from lowcross.live.records import OUTCOME, READS_OUTCOMES, READS_SHOWINGS, SHOWING, Records
from lowcross.live.spec import LiveSpec, Readings, Values
from lowcross.live.waiting import Waiting
from lowcross.tables import offsets
from lowcross.threads import meanwhile

_FULLEST = 0.6  # Past this share of a table, searches grow long.
_SMALLEST = 1024  # rows of a table
_SHOWINGS_SHARE = _HISTORIES_SHARE = 0.2  # of the state's memory
_LEDGER_SHARE = 0.25
_CATALOGUE_SHARE, _POSITIVES_SHARE = 0.1, 0.6  # the catalogue's; the second where it gives every feature
_MERGED_EVENTS = 10_000  # at a time, so that no reading waits for long
_LEAST_THREADED = 20_000  # records


class KeyTable:
    """A hash table that grows up to a size, and then forgets the quarter of its keys that is worth least."""

    def __init__(self, entries: np.ndarray, most_bytes: float) -> None:
        self.most_rows = max(int(most_bytes) // (8 * entries.shape[1]), _SMALLEST)
        self.used, self.forgotten = len(entries), 0
        self._fill(entries, max(min(2 * self.used, self.most_rows), int(self.used / _FULLEST), _SMALLEST))

    def _fill(self, entries: np.ndarray, size: int) -> None:
        self.rows = np.zeros((size, entries.shape[1]))
        live.insert_rows(self.rows.view(np.int64), entries.view(np.int64))

    def entries(self) -> np.ndarray:
        """A copy of the rows in use."""
        return self.rows.compress(self.rows.view(np.int64)[:, KEY] != 0, axis=0)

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
        self.used, self.forgotten = self.used - count, self.forgotten + count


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
        if (reads := records.kinds & reading > 0).all():
            times = np.minimum(records.times, newest + spec.usual_wait)
            return cls(order, np.arange(len(reads)), times, len(reads), newest)
        order = order[records.kinds[order] & (event | reading) > 0]
        latest = np.full(len(reads), newest)  # for each record, the newest event's time when it is visited
        latest[order] = np.maximum.accumulate(np.where(reads, newest, records.times.clip(min=newest))[order])
        # Without events the clock stops. Otherwise everything would fade, and every item would look new.
        times = np.minimum(records.times, latest + spec.usual_wait)
        outputs = np.where(reads, np.cumsum(reads) - 1, -1)
        return cls(order, outputs, times, int(reads.sum()), float(latest.max(initial=newest)))


def _last_time(entries: np.ndarray) -> np.ndarray:
    return entries[:, LAST]


class LiveState:
    """Fading counts for every key, and each user's latest items.

    It is a function of the set of events: neither their order matters, nor how often each comes.
    """

    def __init__(self, spec: LiveSpec, stored: Arrays | None = None) -> None:
        self.spec, stored = spec, stored or {}
        self._lock = threading.Lock()  # for one walk at a time
        self._changing = threading.RLock()  # taken first. Readings do not need it, so no copy holds them up.
        self._rates = np.array([1 / half_life for half_life in spec.half_lives] + [0.0])
        self._priors = np.array([(rate, max(2, 1 / min(rate, 1 - rate))) for rate in spec.base_rates], float)
        self._showing_rates = 1 / np.array(spec.showing_half_lives, float)
        self._statistics, self._shown_keys = len(spec.statistics), len(spec.shown_keys)
        self.newest = float(stored.get("newest", -np.inf))  # the time of the newest outcome
        self._newest_showing = float(stored.get("newest_showing", -np.inf))
        self.events = int(stored.get("events", 0))  # how many records brought anything new
        self._forgotten = int(stored.get("forgotten", 0))
        self.ledger = Ledger(spec, _LEDGER_SHARE * spec.memory, stored)
        self._waiting = Waiting(Ledger(spec, 0, {}).events(), stored)

        def table(name: str, width: int, share: float) -> KeyTable:
            entries = stored[name] if name in stored and share else np.empty((0, width))
            if entries.shape[1:] != (width,) or entries.dtype != np.float64:
                raise ValueError(f"the live {name} do not fit their description")
            if not (name == "histories" or np.isfinite(entries[:, SUMS:]).all()) or not self.newest < np.inf:
                raise ValueError(f"the live {name} are not finite")
            return KeyTable(entries, share * spec.memory)

        shares = (
            _HISTORIES_SHARE * bool(spec.history and not spec.positives),
            _SHOWINGS_SHARE * bool(self._shown_keys),
        )
        catalogue_share = _POSITIVES_SHARE if spec.positives else _CATALOGUE_SHARE * spec.recommends
        self.catalogue = Catalogue(spec, catalogue_share * spec.memory, stored)
        rest = 1 - _LEDGER_SHARE - catalogue_share - sum(shares)
        self._tables = {
            "counts": table("counts", SUMS + 2 * len(self._rates) * len(spec.base_rates), rest),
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
        return (
            self.ledger.nbytes
            + self.catalogue.nbytes
            + sum(table.rows.nbytes for table in self._tables.values())
        )

    @property
    def forgotten(self) -> int:
        """How many keys it has forgotten for lack of memory."""
        events = self.catalogue.forgotten * self.spec.positives
        return self._forgotten + events + sum(table.forgotten for table in self._tables.values())

    def arrays(self) -> Arrays:
        """A copy of everything, from which another state can be made."""
        with self._changing:
            scalars = {"newest": self.newest, "newest_showing": self._newest_showing, "events": self.events}
            arrays = {name: np.array(value) for name, value in scalars.items()}
            arrays |= {name: table.entries() for name, table in self._tables.items()}
            arrays |= self.ledger.arrays() | self._waiting.arrays() | self.catalogue.arrays()
            return arrays | {"forgotten": np.array(self.forgotten)}

    def unused_tables(self) -> Arrays:
        """Those of the `arrays` that stay empty under this spec."""
        used = {"histories": self.spec.history and not self.spec.positives, "showings": self._shown_keys}
        return {name: self._tables[name].entries() for name in used if not used[name]}

    def in_zone(self, zone: str) -> "LiveState":
        """A copy that takes times without a zone to be in this one. If its own had none, they were too."""
        arrays = self.arrays()
        if self.spec.zone is None and (shift := 60 * offsets.to_instant(zone).at(arrays["newest"])):
            # One shift for all keeps every age, and so every score. The events' names no longer fit.
            arrays = {name: array for name, array in arrays.items() if not name.startswith("ledger.")}
            for name in ("counts", "showings"):
                arrays[name][:, LAST:SUMS] += shift
            arrays["histories"][:, [LAST, *range(RECENT, arrays["histories"].shape[1], 2)]] += shift
            arrays |= {name: arrays[name] + shift for name in ("newest", "newest_showing", "catalogue.times")}
            arrays["ledger.floor"] = arrays["newest"]
        return LiveState(replace(self.spec, zone=zone), arrays)

    def new_delivery(self) -> Delivery:
        """For the events of one more file."""
        return self.ledger.delivery(FROM_SERVER + 1 + self.events % 2**30)

    def observe(self, events: Records, delivery: Delivery | None = None) -> None:
        """Take in events. Without a delivery, they are one of their own."""
        self.walk(events, np.arange(len(events.times)), delivery or self.new_delivery())

    def hold(self, outcomes: Records) -> None:
        """Take in outcomes once a row is read, or another is held, that is the delay newer than they are."""
        with self._changing:
            if self.spec.recommends:  # What a user has just taken must leave their lists at once.
                self.catalogue.add(Positives.among(outcomes))
            self._waiting.add(outcomes)
            self.release(outcomes.times.max(initial=-np.inf))

    def release(self, now: float) -> None:
        """Take in the outcomes that it holds, and that a row of this time can know."""
        until = min(now - self.spec.delay, np.nextafter(now, -np.inf))
        if self._waiting.oldest <= until:
            with self._changing:
                if self._waiting.oldest <= until:
                    self.observe(self._waiting.release(until), self.ledger.delivery(UNNUMBERED))

    def merged(self, other: "LiveState") -> "LiveState":
        """The state of both sets of events. It is the one that has forgotten more, with the other's added."""
        if other.ledger.floor > self.ledger.floor:
            return other.merged(self)
        with other._changing:
            events, waiting = other.ledger.events(), other._waiting.outcomes()
        self.catalogue.name_like(other.catalogue)
        delivery = self.ledger.delivery(UNNUMBERED)
        for start in range(0, len(events.times), _MERGED_EVENTS):
            self.observe(events.select(slice(start, start + _MERGED_EVENTS)), delivery)
        if waiting:
            self.hold(waiting)
        return self

    def read(self, values: Values) -> Readings:
        """What rows see now. A row without a time is taken to follow the newest event."""
        seconds = np.nan_to_num(values[self.spec.time], nan=max(self.newest, 0) + self.spec.delay)
        self.release(seconds.max(initial=-np.inf))
        rows = Records.of(self.spec, values | {self.spec.time: seconds})
        return self.catalogue.read(rows) if self.spec.positives else self.walk(rows, np.arange(len(seconds)))

    def item_outcomes(self, items: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """How often each of some items was shown, and how often it was then clicked."""
        spec = self.spec
        values = dict.fromkeys(spec.needs, items) | {spec.time: np.full(len(items), max(self.newest, 0))}
        readings = self.walk(Records.of(spec, values), np.arange(len(items)))
        statistics = dict(
            zip(spec.statistics, readings.statistics[:, spec.keys.index([str(spec.item)])].T, strict=True)
        )
        shown, (rate, strength) = statistics["count_ever"].astype(float), self._priors[0]
        return shown.round(), (rate * shown + statistics["lift_ever"] * (shown + strength)).round().clip(0)

    def walk(self, records: Records, order: np.ndarray, delivery: Delivery | None = None) -> Readings:
        """Visit the records in this order. Returns what the readings among them saw, in their own order.

        Without a delivery, all must be readings.
        """
        with self._changing if delivery else nullcontext(), ExitStack() as beside:
            weights = records.clicks
            if delivery:
                records, weights = self.ledger.admit(records, order, delivery)
                self.events += int(np.count_nonzero(records.kinds & (SHOWING | OUTCOME)))
                if self.spec.recommends and len(order) < _LEAST_THREADED:
                    self.catalogue.add(Positives.among(records))
                elif self.spec.recommends:
                    beside.enter_context(meanwhile(lambda: self.catalogue.add(Positives.among(records))))
            with self._lock:
                outcomes = self._walk_outcomes(records, weights, order)
                return Readings(*outcomes, self._walk_showings(records, order))

    def _walk_outcomes(
        self, records: Records, weights: np.ndarray, order: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        spec, visit = self.spec, _Visit.of(records, order, OUTCOME, READS_OUTCOMES, self.newest, self.spec)
        self.newest = visit.newest
        statistics = np.empty((visit.readings, len(spec.keys), self._statistics), np.float32)
        histories = np.empty((visit.readings, spec.history), np.int64)
        keys, clicks = np.ascontiguousarray(records.keys), np.ascontiguousarray(records.clicks)
        arguments = *visit[:3], keys, clicks, weights, self._rates, self._priors, statistics
        self._tables["counts"].walk(live.walk_counts, self._faded_count, *arguments)
        if spec.history and not spec.positives:  # The user's own key is the first.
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
        arguments = *visit[:3], keys, never, never + 1, self._showing_rates, self._priors[:1], statistics
        self._tables["showings"].walk(live.walk_counts, _last_time, *arguments)
        return statistics.take([*range(spans), -3, -2], axis=2)

    def _faded_count(self, entries: np.ndarray) -> np.ndarray:
        """The logarithm of each key's count under the longest half-life, up to a constant."""
        first = SUMS + 2 * (len(self._rates) - 2) * len(self._priors)
        count = entries[:, first] + entries[:, first + 1]
        return np.asarray(np.log2(count + 1e-30) + entries[:, LAST] * self._rates[-2])
