"""Says which live features a model has, and turns raw rows into the keys that they are kept under."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lowcross.features.index import id_keys, text_keys
from lowcross.features.kinds.live import as_cells
from lowcross.tables import cells, times
from lowcross.tables.chunk import Chunk

CLOCK = "live(clock)"  # the column that tells how long events have been overdue
HISTORY = "recent_items"  # the column of the user's latest clicked items
_ODD = 0x5851F42D4C957F2D

Values = dict[str, np.ndarray]  # for some rows: the time column in seconds, and a hash of each other column


class Readings(NamedTuple):
    """What some rows saw."""

    statistics: np.ndarray  # (rows, keys, statistics)
    overdue: np.ndarray  # (rows, 1): how much longer than usual there had been no event
    histories: np.ndarray  # (rows, items), newest first and padded with 0
    showings: np.ndarray  # (rows, `shown_keys`, statistics)


@dataclass(frozen=True)
class LiveSpec:
    """Everything here is chosen once, from the training rows. Times are in seconds."""

    time: str
    time_form: str
    naive: bool  # whether the times have no zone
    user: str | None
    item: str | None
    keys: list[list[str]]  # the one or two columns of each key
    delay: float
    half_lives: list[float]
    usual_wait: float  # how long a wait for the next event is still usual
    span: float  # of the training rows
    base_rates: list[float]  # one for each label
    history: int  # how many of a user's items are kept
    memory: float  # the most bytes that the state takes
    negative_rate: float
    separators: dict[str, str] = field(default_factory=dict)  # of the key columns that hold lists
    showing_half_lives: list[float] = field(default_factory=list)  # empty if showings are not counted

    @property
    def needs(self) -> list[str]:
        """The columns that the features are computed from."""
        return list(dict.fromkeys([self.time, *(name for key in self.keys for name in key)]))

    @property
    def key_columns(self) -> list[str]:
        """The name of the column that holds each key's statistics."""
        return [f"live({','.join(key)})" for key in self.keys]

    @property
    def shown_keys(self) -> list[list[str]]:
        """The first few keys, whose showings are counted too: the user, the item and their pair."""
        return [key for key in self.keys if self.showing_half_lives and {*key} <= {self.user, self.item}]

    @property
    def shown_columns(self) -> list[str]:
        """The name of the column that holds the statistics of each key's showings."""
        return [f"shown({','.join(key)})" for key in self.shown_keys]

    @property
    def columns(self) -> list[str]:
        """The columns that are computed."""
        return [*self.key_columns, *self.shown_columns, CLOCK, *([HISTORY] if self.history else [])]

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        """For each computed column, the raw columns that it is credited to."""
        names = [*self.key_columns, *self.shown_columns]
        keys = dict(zip(names, map(tuple, [*self.keys, *self.shown_keys]), strict=True))
        return keys | {CLOCK: (self.time,)} | ({HISTORY: (self.user,)} if self.history and self.user else {})

    @property
    def statistics(self) -> list[str]:
        """What is known of each key. A lift is the smoothed click rate less the base rate."""
        spans = [*map(times.span_name, self.half_lives), "ever"]
        lifts = ["lift", *(f"lift{number}" for number in range(2, len(self.base_rates) + 1))]
        faded = [f"{name}_{span}" for name in ("count", *lifts) for span in spans]
        return [*faded, "since_last", "since_first", "since_click"]

    @property
    def showing_statistics(self) -> list[str]:
        """What is known of a key's showings, which count at once, before their labels are known."""
        return [
            *(f"count_{times.span_name(span)}" for span in self.showing_half_lives),
            "since_last",
            "since_first",
        ]

    def clock(self, now: float) -> float | None:
        """The time of day as this log would write it, unless the log's times are plain numbers."""
        return None if self.time_form == "number" else times.clock(now, self.naive)

    def values(self, chunk: Chunk) -> Values:
        """Read the needed columns. A blank time is NaN, and any other blank is 0."""
        seconds, bad = times.seconds(chunk.single(self.time), self.time_form)
        if len(bad):
            raise chunk.error(self.time, bad[0], "is not a time. Write it as 2024-03-01 14:30:00.")
        hashed = {name: hashes(chunk, name, self.separators.get(name)) for name in self.needs[1:]}
        return {self.time: np.asarray(seconds, np.float64)} | hashed

    def event_values(self, chunk: Chunk) -> Values:
        """The same for events, which must each have a time."""
        values = self.values(chunk)
        if len(bad := np.flatnonzero(~np.isfinite(values[self.time]))):
            raise chunk.error(
                self.time, bad[0], "is not a time. An event needs the time at which its row was shown."
            )
        return values

    def as_columns(self, seen: Readings) -> dict[str, pa.Array]:
        """One column for each key, for the clock and for the history. Each cell is a list of fixed length."""
        arrays = [
            *seen.statistics.transpose(1, 0, 2),
            *seen.showings.transpose(1, 0, 2),
            seen.overdue,
            *([seen.histories] if self.history else []),
        ]
        return dict(zip(self.columns, map(as_cells, arrays), strict=True))

    def overdue(self, chunk: Chunk) -> np.ndarray:
        """For rows that have those columns, how much longer than usual there had been no event."""
        return np.asarray(chunk[CLOCK].flatten().to_numpy())

    def hashed_keys(self, values: Values) -> np.ndarray:
        """(rows, keys), with 0 where one of a key's columns is blank."""
        keys = np.empty((len(values[self.time]), len(self.keys)), np.int64)
        for index, (first, *others) in enumerate(self.keys):
            key = (values[first] + index) * _ODD
            filled = values[first] != 0
            for name in others:
                key = (key + values[name]) * _ODD
                filled &= values[name] != 0
            keys[:, index] = key * filled
        return keys

    def counted(self, values: Values, clicks: np.ndarray, negative_rate: float) -> np.ndarray:
        """Which rows enter the state. `negative_rate` is the share of non-clicks that their log kept.

        If training's log kept fewer, non-clicks are thinned alike, so that the network meets what it
        learned from.
        """
        labelled = ~np.isnan(clicks).all(axis=1)
        if negative_rate <= self.negative_rate:
            return np.asarray(labelled)
        draws = uniform(values[self.time], self.hashed_keys(values).sum(axis=1))
        return np.asarray(labelled & ((clicks[:, 0] > 0) | (draws < self.negative_rate / negative_rate)))


def hashes(chunk: Chunk, name: str, separator: str | None = None) -> np.ndarray:
    """A hash of each id, or of each list's set of ids. Models store these, so they can never change."""
    if separator is None:
        return id_keys(chunk.single(name))
    ids, rows, _ = cells.tokens(chunk.listed(name), separator, 8)
    sums = np.zeros(len(chunk), np.int64)
    np.add.at(sums, rows, text_keys(ids))
    return sums


def uniform(seconds: np.ndarray, salt: Any) -> np.ndarray:
    """A number in [0, 1) for each row, which depends only on its time and the salt."""
    bits = (np.rint(np.nan_to_num(seconds).clip(-1e15, 1e15) * 1e3).astype(np.int64) + salt).view(np.uint64)
    for _ in range(3):
        bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(_ODD)
    return np.asarray((bits >> np.uint64(11)) / 2**53)
