"""A side table may hold several versions of a key. Each row of a log joins the one of its own time."""

import re
import time
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.features.kinds.time import time_form
from lowcross.features.sample import ColumnSample, name_words
from lowcross.schema.settings import Settings
from lowcross.tables import cells, times
from lowcross.tables.chunk import Chunk, folded

_VALID_FROM = r"\b(valid|effective|eff)(ity)? ?(from|since|start|begin|at|on|date|dt|time)"
# The names of a column in which versions begin, the likeliest first.
_STARTS = [
    _VALID_FROM,
    r"\b(as ?of|snapshot|dt|ds|partition)\b",
    r"\b(from|since|start|begin|effective)",
    r"\b(updat|modif|chang|version|load|extract|export|record)",
    r"^(event )?(time|timestamp|datetime|ts)$",
    r"^(date|day|hour|week|month)$",
]
_END = r"\b(to|until|till|thru|through|end(s|ed)?|expir\w*|validto|enddate|supersed\w*)\b"
_INFINITY = r"(?i)^[+-]?inf(inity)?$"
_CURRENT = r"(\w+ )?(is (current|latest)|current (flag|ind|indicator|record|row|version))|current|latest"


@dataclass(frozen=True)
class RowTime:
    """The log's column that tells when each row happened."""

    column: str
    form: str  # how its cells are written, in the words of `tables.times`
    zone: str  # of the cells that have none, in the log and in its tables

    def read(self, chunk: Chunk, name: str, form: str) -> np.ndarray:
        """A column's times on this clock, with NaN for a blank or for a database's `infinity`."""
        seconds, bad = times.seconds(chunk.single(name), form, self.zone)
        if len(bad):
            endless = pc.match_substring_regex(cells.text(chunk[name].take(bad)), _INFINITY)
            if len(bad := bad[~cells.mask(endless)]):
                raise chunk.error(name, bad[0], "is not a time. Write it as 2024-03-01 14:30:00.")
        return seconds

    def of_rows(self, chunk: Chunk) -> np.ndarray:
        """The time of some rows to be scored. A row that has none is of the present."""
        now = np.finfo(float).max if self.form == "number" else time.time()
        if self.column not in chunk.columns:
            return np.full(len(chunk), now)
        return np.nan_to_num(self.read(chunk, self.column, self.form), nan=now)


@dataclass(frozen=True)
class Versions:
    """When each row of a table holds: from its start, until its end or the start of its key's next row."""

    clock: RowTime
    column: str  # of the table, from which the starts were read
    keys: np.ndarray  # a hash of each row's key
    starts: np.ndarray  # in seconds, or -inf
    ends: np.ndarray  # in seconds, or inf

    @cached_property
    def order(self) -> np.ndarray:
        """The rows by key, and then by start."""
        return np.lexsort((self.starts, self.keys))

    @cached_property
    def newest(self) -> np.ndarray:
        """The last version of each key."""
        keys = self.keys[self.order]
        return self.order[np.append(keys[1:] != keys[:-1], True)]

    @cached_property
    def _codes(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The distinct starts, a code for each row's key, and in `order` one for its key and its start."""
        moments, ranks = np.unique(self.starts, return_inverse=True)
        key_codes = np.unique(self.keys, return_inverse=True)[1] * (len(moments) + 1)
        return moments, key_codes, (key_codes + ranks + 1)[self.order]

    def at(self, rows: np.ndarray, seconds: np.ndarray) -> np.ndarray:
        """For some rows of the table, the version of their key that held at those times, or -1."""
        moments, key_codes, codes = self._codes
        places = codes.searchsorted(key_codes[rows] + moments.searchsorted(seconds, "right"), "right") - 1
        latest = self.order[places]
        holds = (places >= 0) & (self.keys[latest] == self.keys[rows]) & (seconds < self.ends[latest])
        return np.where(holds, latest, -1)

    def starts_of(self, rows: Chunk, now: float) -> np.ndarray:
        """When some new rows of the table begin: at the time that they give, or else `now`."""
        is_number = self.clock.form == "number"  # Such a clock has no present, so the newest start stands in.
        starts = np.full(len(rows), self.starts.max() if is_number else now)
        if self.column not in rows.columns:
            return starts
        given = self.clock.read(rows, self.column, self.clock.form)
        return np.where(np.isnan(given), starts, given)

    def followed_by(self, keys: np.ndarray, starts: np.ndarray) -> "Versions":
        """These versions, and more that have no end."""
        ends = np.append(self.ends, np.full(len(keys), np.inf))
        return replace(
            self, keys=np.append(self.keys, keys), starts=np.append(self.starts, starts), ends=ends
        )

    def take(self, rows: np.ndarray) -> "Versions":
        """The versions of these rows."""
        return replace(self, keys=self.keys[rows], starts=self.starts[rows], ends=self.ends[rows])


def _named(name: str, pattern: str) -> bool:
    return bool(re.search(pattern, " ".join(name_words(name))))


def _likelihood(name: str) -> int:
    """The place of a column's name among those of starts."""
    return next((rank for rank, pattern in enumerate(_STARTS) if _named(name, pattern)), len(_STARTS))


def names_validity(name: str) -> bool:
    """Whether a column's name leaves no doubt that versions begin in it."""
    return _likelihood(name) == 0


def dates_versions(name: str, table: Chunk, settings: Settings) -> bool:
    """Whether a column that the log has too dates the table's rows. A plain date is a part of the key."""
    if not (form := form_of(name, table, settings, None)):
        return False
    times_of_day = np.unique(times.seconds(table[name], form)[0] % times.DAY)
    return _likelihood(name) < len(_STARTS) - 1 or len(times_of_day) > 3


def form_of(name: str, table: Chunk, settings: Settings, clock: RowTime | None) -> str | None:
    """The form of a column's times, if it holds times that can be compared with the log's."""
    if pa.types.is_nested(table[name].type):
        return None
    named = _likelihood(name) < len(_STARTS) or _named(name, _END)
    sample = _dated(table.take(np.arange(0, len(table), len(table) // 5000 + 1)), name)
    if clock and clock.form == "number":
        named |= folded(name) == folded(clock.column)
        return "number" if named and not len(cells.numbers(sample[name])[1]) else None
    return time_form(ColumnSample(name, sample, replace(settings, time=name) if named else settings))


def _dated(table: Chunk, name: str) -> Chunk:
    """The rows whose cell is neither blank nor a way to write "for ever"."""
    endless = pc.match_substring_regex(cells.canonical(table.single(name)), rf"{_INFINITY}|^9999\D?12")
    return table.select(~cells.mask(endless, blank=True))


def find_start(table: Chunk, changing: list[str], settings: Settings, clock: RowTime | None) -> str | None:
    """Of the columns that differ between rows of one key, the one in which their versions begin."""
    names = sorted((name for name in changing if not _named(name, _END)), key=_likelihood)
    return next((name for name in names if form_of(name, table, settings, clock)), None)


def read_versions(
    table: Chunk, keys: np.ndarray, start: str, settings: Settings, clock: RowTime
) -> tuple[Versions, list[str]]:
    """The versions, and the table's columns that only tell of them. Those would give the future away."""
    starts = clock.read(table, start, form_of(start, table, settings, clock) or clock.form)
    endless = np.full(len(table), np.inf)
    versions = Versions(clock, start, keys, np.where(np.isnan(starts), -np.inf, starts), endless)
    spent = [start, *(name for name in table.columns if re.fullmatch(_CURRENT, " ".join(name_words(name))))]
    for name in (name for name in table.columns if name not in spent):
        if (ends := _ends(table, name, versions, settings)) is not None:
            versions, spent = replace(versions, ends=ends), [*spent, name]
    return versions, spent


def _ends(table: Chunk, name: str, versions: Versions, settings: Settings) -> np.ndarray | None:
    """When each version ends, if the column tells that by its name, or by meeting the next one's start."""
    clock, keys, starts, order = versions.clock, versions.keys, versions.starts, versions.order
    words = name_words(name)
    is_named = _named(name, _END) and words[0] in (name_words(versions.column)[0], "valid", "end", "to")
    if not (form := form_of(name, table, settings, clock)):
        is_open = is_named and not pa.types.is_nested(table[name].type) and not len(_dated(table, name))
        return versions.ends if is_open else None
    ends = clock.read(table, name, form)
    ends = np.where(np.isnan(ends), np.inf, ends)
    successive = (keys[order][1:] == keys[order][:-1]) & (starts[order][1:] > starts[order][:-1])
    earlier, later = order[:-1][successive], order[1:][successive]
    gaps = starts[later] - ends[earlier]
    meet = (gaps >= 0) & (gaps <= (1 if form == "number" else 25 * 3600))  # the longest day
    if not is_named and not (meet.sum() > 0.8 * len(meet) and (ends > starts).mean() > 0.8):
        return None
    # Where versions end a day or a second before the next begin, the end is their last day or second.
    ends += np.median(gaps[meet]) if meet.any() else 0
    ends[earlier[meet]] = starts[later[meet]]
    return ends
