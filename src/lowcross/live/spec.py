"""Says which live features a model has, and turns raw rows into the keys that they are kept under."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from lowcross.features.index import column_keys, number_keys, text_keys
from lowcross.features.kinds.live import as_cells, as_matrix
from lowcross.jit import retrieval
from lowcross.jit.identities import ODD, REPEATABLE, VAGUE
from lowcross.tables import cells, times
from lowcross.tables.chunk import Chunk

CLOCK = "live(clock)"  # the column that tells how long events have been overdue
HISTORY = "recent_items"  # the column of the user's latest clicked items
EVENT_ID, SPARE_EVENT_ID = "event_id", "lowcross_event_id"  # the second, if the first means something else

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
    zone: str | None  # of the times that have none. None stands for UTC until the true one is given.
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
    numbers: list[str] = field(default_factory=list)  # the key columns that hold numbers, in any spelling
    event: str = EVENT_ID  # the column of an event's own id, which a row may lack
    event_is_request: bool = False  # whether that id needs the time too, since it may be a whole visit's
    coarse: bool = False  # whether a user can meet an item twice within what the times can tell apart
    repeatable: bool = False  # whether equal rows within one batch or file are several events
    positives: bool = False  # whether its log held nothing else, so that the catalogue gives every feature

    @property
    def recommends(self) -> bool:
        """Whether the state keeps a catalogue."""
        return bool(self.user and self.item)

    @property
    def retrieval_half_lives(self) -> np.ndarray:
        """The catalogue's, which cover the same range in smaller steps."""
        return np.geomspace(self.half_lives[0], self.half_lives[-1], retrieval.HALF_LIVES)

    @cached_property
    def signals(self) -> dict[tuple[str, ...], list[str]]:
        """The names of the catalogue's signals in their order, by the columns that they tell of."""
        spans, user, item = (
            list(map(times.span_name, self.retrieval_half_lives)),
            str(self.user),
            str(self.item),
        )
        pair = [
            "count",
            *(f"count_{span}" for span in spans),
            *(f"visits_{x}" for x in retrieval.VISIT_DECAYS),
        ]
        pair += ["after_last", "after_recent", "near_recent", "peers", "peers_lately"]
        pair += ["visits_ago", "since_last", "since_first"]
        faded = [f"{name}_{span}" for name in ("count", "share") for span in spans]
        return {
            (user, item): [*pair, *(f"share_of_{pair[source]}" for source in retrieval.SOURCES)],
            (item,): [*faded, "count", "since_last", "since_first"],
            (user,): ["count", "visits", "variety", "since_last", "since_first", "usual_count", "usual_age"],
        }

    @property
    def read_keys(self) -> list[list[str]]:
        """The keys that a row reads statistics of."""
        return list(map(list, self.signals)) if self.positives else self.keys

    @cached_property
    def needs(self) -> list[str]:
        """The columns that the features are computed from."""
        return list(dict.fromkeys([self.time, *(name for key in self.keys for name in key)]))

    @property
    def key_columns(self) -> list[str]:
        """The name of the column that holds each key's statistics."""
        return [f"live({','.join(key)})" for key in self.read_keys]

    @property
    def shown_keys(self) -> list[list[str]]:
        """The first few keys, whose showings are counted too: the user, the item and their pair."""
        return [key for key in self.keys if self.showing_half_lives and {*key} <= {self.user, self.item}]

    @property
    def shown_columns(self) -> list[str]:
        """The name of the column that holds the statistics of each key's showings."""
        return [f"shown({','.join(key)})" for key in self.shown_keys]

    @cached_property
    def columns(self) -> list[str]:
        """The columns that are computed."""
        return [*self.key_columns, *self.shown_columns, CLOCK, *([HISTORY] if self.history else [])]

    @property
    def sources(self) -> dict[str, tuple[str, ...]]:
        """For each computed column, the raw columns that it is credited to."""
        names = [*self.key_columns, *self.shown_columns]
        keys = dict(zip(names, map(tuple, [*self.read_keys, *self.shown_keys]), strict=True))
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

    def values(self, chunk: Chunk) -> Values:
        """Read the needed columns. A blank time is NaN, and any other blank is 0."""
        form, zone = self.time_form, self.zone or "UTC"

        def read_seconds(rows: Chunk) -> np.ndarray:
            given = times.of_column(rows, self.time, form, zone)
            if len(given.bad):
                raise rows.error(self.time, given.bad[0], "is not a time. Write it as 2024-03-01 14:30:00.")
            return np.asarray(given.instants(zone), np.float64)

        values = {self.time: chunk.per_cell((times.seconds, form, zone), self.time, read_seconds)}
        return values | {name: self._hashes(chunk, name) for name in self.needs[1:]}

    def _hashes(self, chunk: Chunk, name: str) -> np.ndarray:
        def read_numbers(rows: Chunk) -> np.ndarray:
            return number_keys(rows.parsed(name)[0].clip(-1e38, 1e38).astype(np.float32))

        if name in self.numbers:
            return chunk.per_cell((number_keys,), name, read_numbers)
        return hashes(chunk, name, self.separators.get(name))

    def event_values(self, chunk: Chunk) -> Values:
        """The same for events, which must each have a time, and may have an id."""
        values = self.values(chunk)
        if len(bad := np.flatnonzero(~np.isfinite(values[self.time]))):
            raise chunk.error(
                self.time, bad[0], "is not a time. An event needs the time at which its row was shown."
            )
        return values | ({self.event: hashes(chunk, self.event)} if self.event in chunk.columns else {})

    def names(self, values: Values, keys: np.ndarray, clicks: np.ndarray) -> np.ndarray:
        """(rows, 2): each event's name and id, as `live.identities` describes them."""
        blank = np.zeros(len(keys), np.int64)
        user, item, event_id = (values.get(name or "", blank) for name in (self.user, self.item, self.event))
        milliseconds = np.rint(values[self.time].clip(-9e12, 9e12) * 1e6).astype(np.int64) // 1000
        pair, is_vague = mixed(user, item), (user == 0) | (item == 0) | self.coarse
        # Events that share a vague name are matched by their order, so they must agree in all that counts.
        alike = mixed(keys.sum(axis=1), number_keys(clicks[:, 0].astype(np.float32))) * is_vague
        name = mixed(pair, milliseconds, alike) << 2 | np.where(is_vague, VAGUE, REPEATABLE * self.repeatable)
        return np.stack(
            [name, mixed(pair, event_id, milliseconds * self.event_is_request) * (event_id != 0)], axis=1
        )

    def as_columns(self, seen: Readings) -> dict[str, pa.Array]:
        """One column for each key, for the clock and for the history. Each cell is a list of fixed length."""
        statistics = list(seen.statistics.transpose(1, 0, 2))
        if self.positives:  # It has all signals as those of one key.
            statistics = np.hsplit(statistics[0], [retrieval.POPULARITY, retrieval.USER_COUNT])
        arrays = [
            *statistics,
            *seen.showings.transpose(1, 0, 2),
            seen.overdue,
            *([seen.histories] if self.history else []),
        ]
        return dict(zip(self.columns, map(as_cells, arrays), strict=True))

    def overdue(self, chunk: Chunk) -> np.ndarray:
        """For rows that have those columns, how much longer than usual there had been no event."""
        return as_matrix(chunk[CLOCK])[:, 0]

    def hashed_keys(self, values: Values) -> np.ndarray:
        """(rows, keys), with 0 where one of a key's columns is blank."""
        keys = np.empty((len(values[self.time]), len(self.keys)), np.int64)
        for index, (first, *others) in enumerate(self.keys):
            key = (values[first] + index) * ODD
            filled = values[first] != 0
            for name in others:
                key = (key + values[name]) * ODD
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
        return column_keys(chunk, name)

    def read(source: Chunk) -> np.ndarray:
        ids, rows, _ = cells.tokens(source.listed(name), separator, 8)
        sums = np.zeros(len(source), np.int64)
        np.add.at(sums, rows, text_keys(ids))
        return sums

    return chunk.per_cell((hashes, separator), name, read)


def mixed(*columns: np.ndarray) -> np.ndarray:
    """One hash of several. Models store these too."""
    bits = np.ones(len(columns[0]), np.int64)
    for column in columns:
        bits = (bits + column) * ODD
        bits = (bits ^ (bits >> 29 & 2**35 - 1)) * ODD
    return bits


def uniform(seconds: np.ndarray, salt: Any) -> np.ndarray:
    """A number in [0, 1) for each row, which depends only on its time and the salt."""
    bits = (np.rint(np.nan_to_num(seconds).clip(-1e15, 1e15) * 1e3).astype(np.int64) + salt).view(np.uint64)
    for _ in range(3):
        bits = (bits ^ (bits >> np.uint64(31))) * np.uint64(ODD)
    return np.asarray((bits >> np.uint64(11)) / 2**53)
