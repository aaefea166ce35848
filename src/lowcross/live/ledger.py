"""Remembers the newest events themselves, so that each counts once however often it comes."""

from typing import NamedTuple

import numpy as np

from lowcross.arrays import Arrays
from lowcross.jit.identities import raise_marks
from lowcross.live.identities import Identities, resized
from lowcross.live.records import OUTCOME, SHOWING, Records
from lowcross.live.spec import LiveSpec

_SMALLEST = 1024  # events
_IDENTITY_BYTES = 40  # of one event in `Identities`


class Delivery(NamedTuple):
    """One file or batch of events, and what the ledger knew when it began.

    Its events come in any order, so those that they push out of the ledger must still be recognised.
    """

    number: np.ndarray | int  # as `Identities` takes it, for all records or for each
    floor: float
    identities: Identities
    known: int  # how many of those came before it


class Ledger:
    """When it is full, it forgets its oldest quarter.

    `floor` is the time of the newest event that it has forgotten. An unknown event that is no newer than
    that cannot be told from a forgotten one, and is taken to have been counted.
    """

    def __init__(self, spec: LiveSpec, most_bytes: float, stored: Arrays) -> None:
        empty: Arrays = {
            "times": np.empty(0),
            "keys": np.empty((0, len(spec.keys)), np.int64),
            "items": np.empty(0, np.int64),
            "marks": np.empty((0, 1 + len(spec.base_rates)), np.float32),  # the showing, and each label
            "names": np.empty((0, 2), np.int64),
            "repeats": np.empty((0, 2), np.int32),
        }
        arrays = {name: stored.get(f"ledger.{name}", array) for name, array in empty.items()}
        for name, array in arrays.items():
            if (array.dtype, array.shape) != (
                empty[name].dtype,
                (len(arrays["times"]), *empty[name].shape[1:]),
            ):
                raise ValueError(f"the ledger's {name} do not fit their description")
        self.floor = float(stored.get("ledger.floor", -np.inf))
        self._fill(arrays, len(arrays["times"]) + 1)
        self._event_bytes = _IDENTITY_BYTES + sum(array[0].nbytes for array in self._events.values())
        self.most_events = max(int(most_bytes) // self._event_bytes, _SMALLEST)

    def _fill(self, arrays: Arrays, room: int) -> None:
        self._identities = Identities(arrays.pop("names"), arrays.pop("repeats"), room)
        self._events = {name: resized(array, room) for name, array in arrays.items()}

    def _in_use(self) -> Arrays:
        events = {name: array[: self._identities.used] for name, array in self._events.items()}
        return events | {"names": self._identities.names, "repeats": self._identities.repeats}

    @property
    def nbytes(self) -> int:
        return self._identities.room * self._event_bytes

    def arrays(self) -> Arrays:
        """A copy of everything."""
        copies = {f"ledger.{name}": array.copy() for name, array in self._in_use().items()}
        return copies | {"ledger.floor": np.array(self.floor)}

    def events(self) -> Records:
        """A copy of the events, as another ledger would take them."""
        arrays = {name: array.copy() for name, array in self._in_use().items()}
        known = ~np.isnan(arrays["marks"])
        kinds = (SHOWING * known[:, 0] | OUTCOME * known[:, 1:].any(axis=1)).astype(np.int8)
        clicks = arrays["marks"][:, 1:]
        return Records(kinds, arrays["times"], arrays["keys"], clicks, arrays["items"], arrays["names"])

    def holds(self, names: np.ndarray) -> np.ndarray:
        """Whether it remembers each of these events."""
        return self._identities.find(names) >= 0

    def delivery(self, number: np.ndarray | int) -> Delivery:
        """One that begins now."""
        return Delivery(number, self.floor, self._identities, self._identities.used)

    def admit(self, records: Records, order: np.ndarray, delivery: Delivery) -> tuple[Records, np.ndarray]:
        """The records with only what is new in each event, and the weights of their labels.

        A weight is 0 where a label corrects a lower one, as a late click does a non-click.
        """
        fresh = Records(*(array.copy() for array in records))
        weights = np.ones(records.clicks.shape, np.float32)
        events, size = order[records.kinds[order] & (SHOWING | OUTCOME) > 0], self.most_events // 4
        for start in range(0, len(events), size):
            self._admit(fresh, weights, events[start : start + size], delivery)
        return fresh, weights

    def _admit(self, fresh: Records, weights: np.ndarray, at: np.ndarray, delivery: Delivery) -> None:
        self._make_room(len(at))
        stored, first, names, times = self._events, self._identities.used, fresh.names[at], fresh.times[at]
        may_add = times > delivery.floor
        if len(unsure := np.flatnonzero(may_add & (times <= self.floor))):
            former = delivery.identities.find(names[unsure])
            may_add[unsure] = (former < 0) | (former >= delivery.known)
        rows = self._identities.place(names, may_add, np.broadcast_to(delivery.number, len(weights))[at])
        fresh.kinds[at[rows < 0]] = 0
        at, rows = at[rows >= 0], rows[rows >= 0]
        is_first = rows > np.maximum.accumulate(np.append(first - 1, rows[:-1]))
        added = slice(first, self._identities.used)
        for name in ("times", "keys", "items"):
            stored[name][added] = getattr(fresh, name)[at[is_first]]
        stored["marks"][added] = np.nan
        # What completes an event is counted at that event's time, and under its keys.
        later, earlier = at[~is_first], rows[~is_first]
        fresh.times[later], fresh.keys[later] = stored["times"][earlier], stored["keys"][earlier]

        kinds, amounts = fresh.kinds[at], np.empty((len(at), stored["marks"].shape[1]), np.float32)
        amounts[:, 0] = np.where(kinds & SHOWING, 1, np.nan)
        amounts[:, 1:] = np.where(kinds[:, None] & OUTCOME, fresh.clicks[at], np.nan)
        raise_marks(stored["marks"], rows, amounts, firsts := np.empty_like(amounts))
        is_new = ~np.isnan(amounts)
        fresh.kinds[at] = SHOWING * is_new[:, 0] | OUTCOME * is_new[:, 1:].any(axis=1)
        fresh.clicks[at], weights[at] = amounts[:, 1:], firsts[:, 1:]

    def _make_room(self, count: int) -> None:
        needed = self._identities.used + count
        if needed <= self._identities.room:
            return
        arrays = self._in_use()
        if needed > self.most_events:
            times, forgotten = arrays["times"], len(arrays["times"]) - self.most_events * 3 // 4
            by_age = np.argpartition(times, forgotten - 1)
            self.floor = max(self.floor, float(times[by_age[forgotten - 1]]))
            kept = np.sort(by_age[forgotten:])
            arrays = {name: array.take(kept, axis=0) for name, array in arrays.items()}
        self._fill(arrays, min(max(2 * needed, _SMALLEST), self.most_events))
