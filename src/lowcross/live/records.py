"""The form in which the live state takes events, and in which rows ask to read it."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from lowcross.live.spec import LiveSpec, Values

# What a record does. A row counts as a SHOWING as soon as it is shown, and as an OUTCOME once its label is
# known. An event that brings both is both. In a walk, a row reads the two at different moments.
SHOWING, OUTCOME, READS_SHOWINGS, READS_OUTCOMES = 1, 2, 4, 8


class LateOutcomes(NamedTuple):
    """What happened to some rows only after their delay had passed. Until then it counts as a non-click."""

    first: np.ndarray  # (rows, labels): the clicks of every row, as they are known after the delay
    # These have an entry for each later outcome.
    rows: np.ndarray
    times: np.ndarray
    clicks: np.ndarray  # of its row, as they are known from then on


class Records(NamedTuple):
    """Events and readings. Each array has an entry for every record."""

    kinds: np.ndarray  # a sum of the flags above
    times: np.ndarray
    keys: np.ndarray  # (records, keys)
    clicks: np.ndarray  # (records, labels), from 0 to 1, or NaN for a blank
    items: np.ndarray
    names: np.ndarray  # (records, 2), by which `Identities` knows an event

    @classmethod
    def of(cls, spec: LiveSpec, values: Values, clicks: np.ndarray | None = None) -> "Records":
        """Events if there are `clicks`, and readings if not."""
        times, keys = values[spec.time], spec.hashed_keys(values)
        if clicks is None:
            kind, names = READS_SHOWINGS | READS_OUTCOMES, np.zeros((len(times), 2), np.int64)
            clicks = np.zeros((len(times), len(spec.base_rates)))
        else:
            kind, names = SHOWING | OUTCOME, spec.names(values, keys, clicks)
        items = values[spec.item] if spec.item else np.zeros(len(times), np.int64)
        return cls(np.full(len(times), kind, np.int8), times, keys, clicks.astype(np.float32), items, names)

    @classmethod
    def joined(cls, parts: Iterable["Records"]) -> "Records":
        """One after another."""
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def select(self, rows: np.ndarray | slice) -> "Records":
        """Some of the records."""
        return Records(*(array[rows] for array in self))

    def as_kind(self, kinds: np.ndarray | int) -> "Records":
        """The same records, doing something else."""
        return self._replace(kinds=np.full(len(self.kinds), kinds, np.int8))
