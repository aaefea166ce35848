"""Matches outcomes, such as clicks and purchases, to the rows that were shown."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lowcross.features.index import id_keys
from lowcross.features.label import Labels
from lowcross.jit.identities import ODD
from lowcross.live.records import LateOutcomes
from lowcross.tables.chunk import Chunk

# The column of a joined log that tells, for each label, when it happened. It is NaN where that is unknown.
OUTCOME_TIMES = "outcome(times)"


def match_keys(chunk: Chunk, names: Sequence[str]) -> np.ndarray:
    """A hash of each row's cells in these columns, or 0 if all are blank. One blank equals another."""
    keys = np.zeros(len(chunk), np.int64)
    for name in names:
        keys = keys * ODD + id_keys(chunk.single(name))
    return keys


def timed_keys(keys: np.ndarray, seconds: np.ndarray) -> np.ndarray:
    """Keys that also tell apart the showings of different times."""
    return np.asarray((keys * ODD + np.nan_to_num(seconds + 0.0).view(np.int64)) * (keys != 0))


def latest_showings(
    keys: np.ndarray, seconds: np.ndarray, shown_keys: np.ndarray, shown_seconds: np.ndarray
) -> np.ndarray:
    """For each outcome, the time of the last showing of its key that is no later than itself, or NaN."""
    all_keys, all_seconds = np.append(shown_keys, keys), np.append(shown_seconds, seconds)
    order = np.lexsort((all_seconds, all_keys))  # It is stable, so of equal times the showing comes first.
    before = order[np.maximum.accumulate(np.where(order < len(shown_keys), np.arange(len(order)), 0))]
    is_its_showing = (before < len(shown_keys)) & (all_keys[before] == all_keys[order])
    latest = np.empty(len(order))
    latest[order] = np.where(is_its_showing, all_seconds[before], np.nan)
    return latest[len(shown_keys) :]


class Outcomes(NamedTuple):
    """What happened, with one entry for each key, in the keys' order."""

    keys: np.ndarray
    values: np.ndarray  # (keys, labels)
    seconds: np.ndarray  # (keys, labels): when it first happened, or NaN

    @classmethod
    def of(cls, keys: np.ndarray, values: np.ndarray, seconds: np.ndarray) -> "Outcomes":
        """Outcomes of one key count once, with the largest value. A value that is NaN says nothing."""
        distinct, places = np.unique(keys, return_inverse=True)
        largest, first = np.full((2, len(distinct), values.shape[1]), np.nan)
        np.fmax.at(largest, places, values)
        np.fmin.at(first, places, np.where(np.nan_to_num(values) != 0, seconds, np.nan))
        return cls(distinct, np.nan_to_num(largest), first)

    def of_rows(self, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels of the rows with these keys, which are 0 where nothing happened, and their times."""
        places = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        matches = ((self.keys[places] == keys) & (keys != 0))[:, None]
        return np.where(matches, self.values[places], 0), np.where(matches, self.seconds[places], np.nan)


def late_outcomes(chunk: Chunk, labels: Labels, values: np.ndarray, due: np.ndarray) -> LateOutcomes | None:
    """The outcomes that came after their rows' labels were `due`, if the rows were joined to outcomes."""
    if OUTCOME_TIMES not in chunk.columns:
        return None
    happened = np.asarray(chunk[OUTCOME_TIMES].flatten()).reshape(len(chunk), len(labels))
    rows, late_labels = np.nonzero(happened > due[:, None])
    if not len(rows):
        return None
    seconds = happened[rows, late_labels]
    first = labels.clicks(np.where(happened > due[:, None], 0, values))
    later = labels.clicks(np.where(happened[rows] > seconds[:, None], 0, values[rows]))
    return LateOutcomes(first, rows, seconds, later)
