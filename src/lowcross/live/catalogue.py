"""Remembers who took which item and when, and retrieves a user's candidates from that.

It holds the newest positives themselves, and works out every signal when it is asked. So each is always
fresh, and depends only on the set of events, whatever their order and however often each came.
"""

import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lowcross.arrays import Arrays, unique
from lowcross.jit import retrieval
from lowcross.jit.retrieval import COUNT, ITEM, USER, Graph
from lowcross.live.names import NO_KEYS, Names, Numbering, padded
from lowcross.live.records import OUTCOME, Records
from lowcross.live.spec import LiveSpec, Readings, mixed
from lowcross.tables.chunk import Chunk

_LEADERS = 200  # for each half-life
_EVENT_BYTES = 64  # its links, and its share of the users' rows
_SMALLEST = 1024  # events
_MANY_LATE = 5000  # For so many late events, linking all anew is quicker than searching each one's place.


class Positives(NamedTuple):
    """Some events, with their users and items as hashes."""

    times: np.ndarray
    users: np.ndarray
    items: np.ndarray

    @classmethod
    def among(cls, records: Records) -> "Positives":
        """The records that are outcomes, and whose first label happened."""
        taken = (records.kinds & OUTCOME > 0) & (records.clicks[:, 0] > 0.5)
        return cls(records.times, records.keys[:, 0], records.items).select(taken)

    def select(self, rows: np.ndarray | slice) -> "Positives":
        """Some of the events."""
        return Positives(*(array[rows] for array in self))

    @classmethod
    def joined(cls, parts: Iterable["Positives"]) -> "Positives":
        """One after another."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def repeated_share(self) -> float:
        """How often a user takes an item that they took at an earlier moment."""
        times, users, items = self.select((self.users != 0) & (self.items != 0))
        pairs = mixed(users, items)
        distinct = len(unique(mixed(pairs, times.view(np.int64))))
        return 1 - len(unique(pairs)) / distinct if distinct else 0.0


class Retrieved(NamedTuple):
    """The candidates of one request."""

    items: np.ndarray  # as hashes
    signals: np.ndarray  # (items, signals)
    history: np.ndarray  # the user's latest items
    overdue: float  # how much longer than usual there had been no event
    time: float

    def select(self, rows: np.ndarray) -> "Retrieved":
        """Some of the candidates."""
        return self._replace(items=self.items[rows], signals=self.signals[rows])


def as_readings(requests: Sequence[Retrieved]) -> Readings:
    """What the candidates of some requests see, one after another."""
    sizes = [len(request.items) for request in requests]
    return Readings(
        np.concatenate([request.signals for request in requests])[:, None],
        np.array([[request.overdue] for request in requests], np.float32).repeat(sizes, axis=0),
        np.stack([request.history for request in requests]).repeat(sizes, axis=0),
        np.empty((sum(sizes), 0, 0), np.float32),
    )


class Catalogue:
    """When its memory is full, it forgets the oldest quarter of its events. It keeps every item's id."""

    def __init__(self, spec: LiveSpec, most_bytes: float, stored: Arrays) -> None:
        self.spec, self._most_events = spec, max(int(most_bytes) // _EVENT_BYTES, _SMALLEST)
        self._lock, self.forgotten = threading.RLock(), 0
        self._user_names, self._item_names = Names("catalogue.user", stored), Names("catalogue.item", stored)
        times, users, items = (stored.get(f"catalogue.{name}", NO_KEYS) for name in Positives._fields)
        if not np.isfinite(times).all() or not len(times) == len(users) == len(items):
            raise ValueError("the catalogue's events are not whole")
        self._relink(Positives(times.astype(float), users.astype(np.int64), items.astype(np.int64)))

    def __len__(self) -> int:
        return self._used

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self._graph)

    def arrays(self) -> Arrays:
        """A copy of everything."""
        with self._lock:
            arrays = {f"catalogue.{name}": array for name, array in self.events()._asdict().items()}
            arrays |= self._user_names.arrays(self._users.keys[1 : self._users.used + 1])
            return arrays | self._item_names.arrays(self._item_names.keys)

    def events(self) -> Positives:
        """A copy of the events."""
        with self._lock:
            graph, used = self._graph, slice(1, self._used + 1)
            users, items = graph.user_keys[graph.links[used, USER]], graph.item_keys[graph.links[used, ITEM]]
            return Positives(graph.times[used].copy(), users, items)

    # The ids, which events carry only as hashes

    def name(self, chunk: Chunk, records: Records) -> None:
        """Learn the ids of the positives among some rows. That alone makes no item a candidate."""
        taken = records.clicks[:, 0] > 0.5
        with self._lock:
            self._user_names.add(records.keys[:, 0] * taken, chunk[str(self.spec.user)])
            self._item_names.add(records.items * taken, chunk[str(self.spec.item)])

    def name_like(self, other: "Catalogue") -> None:
        """Learn the ids that another has learned."""
        with self._lock, other._lock:
            for names, known in (self._user_names, other._user_names), (self._item_names, other._item_names):
                names.add(known.keys, known.of(known.keys))

    def item_ids(self, items: np.ndarray) -> pa.Array:
        """The ids of some hashes, with a blank for one that it was not told."""
        with self._lock:
            return self._item_names.of(items)

    def user_ids(self) -> pa.Array:
        """Everyone who has an event."""
        with self._lock:
            return self._user_names.of(self._users.keys[1 : self._users.used + 1]).drop_null()

    # Events

    def add(self, events: Positives) -> None:
        """Take in events. One without a user or an item is left out."""
        events = events.select((events.users != 0) & (events.items != 0))
        with self._lock:
            is_full = self._used + len(events.times) > self._most_events
            if is_full or np.count_nonzero(events.times < self.newest) > _MANY_LATE:
                kept = self._most_events * 3 // 4 if is_full else self._most_events
                events = Positives.joined([self.events(), events])
                self.forgotten += max(len(events.times) - kept, 0)
                self._relink(events.select(np.argsort(events.times, kind="stable")[-kept:]))
            elif len(events.times):
                self._link(events)

    def rewind(self, moment: float) -> Positives:
        """Give up the events after a moment, and return them."""
        events = self.events()
        if moment < self.newest:
            self._relink(events.select(events.times <= moment))
        return events.select(events.times > moment)

    def _relink(self, events: Positives) -> None:
        self._users, self._items, self._used, self.newest = Numbering(), Numbering(), 0, -np.inf
        self._graph = Graph(
            links=np.zeros((0, 5), np.int32),
            times=np.zeros(0),
            users=np.zeros((0, 4), np.int32),
            user_keys=NO_KEYS,
            items=np.zeros((0, 4), np.int32),
            item_keys=NO_KEYS,
            levels=np.zeros((0, retrieval.HALF_LIVES)),
            leaders=np.zeros((retrieval.HALF_LIVES, _LEADERS), np.int32),
            rates=1 / self.spec.retrieval_half_lives,
        )
        self._link(events)

    def _link(self, events: Positives) -> None:
        events = events.select(np.lexsort(events[::-1]))  # Each then goes to the head of its lists.
        users, items = self._users.add(events.users), self._items.add(events.items)
        self._make_room(self._used + len(users) + 1)
        if len(users):
            self._used = retrieval.add_events(self._graph, self._used, events.times, users, items)
            self.newest = max(self.newest, float(events.times[-1]))

    def _make_room(self, events: int) -> None:
        graph, users, items = self._graph, self._users.keys, self._items.keys
        if events > len(graph.times):
            room = min(2 * events, max(self._most_events + 1, events))
            graph = graph._replace(links=padded(graph.links, room), times=padded(graph.times, room))
        if users is not graph.user_keys:
            graph = graph._replace(users=padded(graph.users, len(users)), user_keys=users)
        if items is not graph.item_keys:
            levels = padded(graph.levels, len(items))
            levels[len(graph.levels) :] = -np.inf
            graph = graph._replace(items=padded(graph.items, len(items)), item_keys=items, levels=levels)
        self._graph = graph

    # Retrieval

    def counts(self, items: np.ndarray) -> np.ndarray:
        """How often each of some items was taken."""
        with self._lock:
            return np.asarray(self._graph.items[self._items.of(items), COUNT])

    def items(self) -> np.ndarray:
        """Every item that was taken."""
        with self._lock:
            return self._graph.item_keys[1 : self._items.used + 1].copy()

    def levels(self, items: np.ndarray) -> np.ndarray:
        """The logarithm of each item's faded count up to a constant, which is -inf if nobody took it."""
        with self._lock:
            return np.asarray(self._graph.levels[:, -3][self._items.of(items)])

    def taken_by(self, user: int) -> np.ndarray:
        """Every item that a user took."""
        with self._lock:
            number = self._users.of(np.array([user]))[0]
            items = np.zeros(self._graph.users[number, COUNT], np.int64)
            retrieval.retrieve(self._graph, number, self.newest, self._items.of(NO_KEYS), 0, True, items)
        return np.asarray(items[items != 0])

    def read(self, rows: Records) -> Readings:
        """The signals of given pairs of a user and an item."""
        order = np.lexsort((rows.keys[:, 0], rows.times))
        users, times = rows.keys[order, 0], rows.times[order]
        requests = np.split(order, 1 + np.flatnonzero((np.diff(users) != 0) | (np.diff(times) != 0)))
        seen = as_readings(
            [
                self.retrieve(rows.keys[at[:1], 0].sum(), rows.times[at[:1]].sum(), rows.items[at])
                for at in requests
            ]
        )
        return Readings(*(array[np.argsort(order)] for array in seen))

    def retrieve(
        self, user: int, time: float, given: np.ndarray, quota: int = 0, repeats: bool = True
    ) -> Retrieved:
        """The `given` items, then the best `quota` of each source. A time of NaN follows the last event."""
        history = np.zeros(self.spec.history, np.int64)
        with self._lock:
            newest = self.newest if self._used else 0.0
            time = newest + self.spec.delay if np.isnan(time) else time
            # Without events the clock stops. Otherwise everything would fade.
            now = float(min(max(time, newest), newest + self.spec.usual_wait))
            numbers = self._users.of(np.array([user]))[0], now, self._items.of(given)
            chosen, signals = retrieval.retrieve(self._graph, *numbers, quota, repeats, history)
            items = np.concatenate([given, self._graph.item_keys[chosen[len(given) :]]])
        return Retrieved(items, signals, history, max(time - now, 0) if self._used else 0.0, time)
