"""Tells one event from another.

Two rows are one event if they have the same id. Unless both have an id, they are also one if they have the
same name, which comes from the user, the item and the time. A name is vague if it lacks one of those, or if
the times are too coarse. Then the first such row of one delivery is the first of any other, and so on.
"""

import numpy as np

from lowcross.jit import identities

UNNUMBERED, FROM_SERVER = 0, 1  # deliveries: of events that were told apart before, and of a whole event log


def server_deliveries(names: np.ndarray, received: float) -> np.ndarray:
    """For one batch. All that a server takes is one delivery, unless the names are repeatable."""
    batch = -1 - int(received * 1e6) % 2**30
    return np.where(names[:, identities.NAME] & identities.REPEATABLE, batch, FROM_SERVER)


class Identities:
    """Gives each event a row, counting from 0."""

    def __init__(
        self, names: np.ndarray | None = None, repeats: np.ndarray | None = None, room: int = 1
    ) -> None:
        self._names = np.empty((0, 2), np.int64) if names is None else names
        self._repeats = np.empty((0, 2), np.int32) if repeats is None else repeats
        self.used = len(self._names)
        self._resize(room)

    @property
    def room(self) -> int:
        """For how many events there is room in all."""
        return len(self._names)

    @property
    def names(self) -> np.ndarray:
        return self._names[: self.used]

    @property
    def repeats(self) -> np.ndarray:
        return self._repeats[: self.used]

    def _resize(self, room: int) -> None:
        self._names, self._repeats = resized(self.names, room), resized(self.repeats, room)
        self._index = np.zeros((2, 2 * room), np.int32)
        identities.fill_index(self._index, self.names)

    def find(self, names: np.ndarray) -> np.ndarray:
        """Each event's row, or -1."""
        return self.place(names, np.zeros(len(names), bool), UNNUMBERED)

    def place(self, names: np.ndarray, may_add: np.ndarray, delivery: np.ndarray | int) -> np.ndarray:
        """Each event's row, or -1 for an unknown one that may not be added. New rows follow in order."""
        if (needed := self.used + int(may_add.sum())) > self.room:
            self._resize(2 * needed)
        rows, arrivals = np.empty(len(names), np.int64), np.array(names, np.int64, order="C")
        deliveries = np.full(len(names), delivery, np.int32)
        self.used = identities.place_events(
            self._index, self._names, self._repeats, self.used, arrivals, may_add, deliveries, rows
        )
        return rows


def resized(array: np.ndarray, rows: int) -> np.ndarray:
    """A copy with room for more rows, which are not filled."""
    copy = np.empty((rows, *array.shape[1:]), array.dtype)
    copy[: len(array)] = array
    return copy
