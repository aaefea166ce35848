"""Finds and reads the column that tells when each row happened."""

import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.dataset.properties import Groups
from lowcross.errors import InputError
from lowcross.features.index import id_keys
from lowcross.features.kinds.time import time_form
from lowcross.features.sample import ColumnSample, name_words
from lowcross.schema.settings import Settings
from lowcross.tables import cells, times
from lowcross.tables.chunk import Chunk

_HOUR, _YEAR = 3600, 365 * times.DAY
# These patterns are for a name's words, joined by spaces.
_PLAIN = re.compile(
    r"((event|evt|log|imp|impression|request|req|show|shown|served?|display|exposure|occurred|local"
    r"|server) ?)?(time|time ?stamp|ts|date|date ?time|dt|ds|day|hour|at)( (utc|ms|s|local))?"
    r"|时间|日期|曝光时间"
)
# The time of something else: of the user or the item, of what is yet to come, or of the export.
_OF_ANOTHER = re.compile(
    r"\b(publi|pub ?(date|time)|birth|dob|born|sign|regist|reg\b|enrol|releas|join|upload|launch|hire|member"
    r"|first|last|prev|next|since|until|expir|due|deadline|renew|check ?(in|out)|depart|arriv|valid"
    r"|updated|modified|export|etl|loaded)|出生|生日|注册|发布"
)
# What comes of a row. It is the row's own time only in a log of clicks or orders, which has no other.
_LATER = re.compile(
    r"\b(click|conver|purchas|order|paid|attribut|install|end|left|close|receiv|ingest|deliver)"
)
_PERSON = re.compile(
    r"user|uid|cust|client|member|account|patient|subscriber|employee|person|visitor|device|\bip\b"
)
_TIME_OF_DAY = r"^(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d))?(?:\.\d+)?$"


@dataclass(frozen=True)
class Clock:
    """A column of times."""

    column: str
    form: str  # how its cells are written, in the words of `tables.times`
    zone: str  # of the cells that have none
    guessed: bool  # whether lowcross found it, and the user did not name it
    hours: str | None = None  # beside a column of bare dates, the one that has the time of day

    @property
    def columns(self) -> list[str]:
        """What `read` reads."""
        return [self.column, *filter(None, [self.hours])]

    def read(self, chunk: Chunk, strict: bool = False) -> np.ndarray:
        """The times in seconds, with NaN for a blank. If `strict`, a column that was named may have none."""
        seconds, _ = times.seconds(chunk.single(self.column), self.form, self.zone)
        if strict and not self.guessed and len(bad := np.flatnonzero(~np.isfinite(seconds))):
            raise chunk.error(
                self.column, bad[0], "is not a time. --time needs a date or a number in every row."
            )
        if self.hours in chunk.columns:
            return np.asarray(seconds + np.nan_to_num(_time_of_day(chunk.single(str(self.hours)))))
        return seconds

    def suits(self, data: np.ndarray, valid: np.ndarray | None) -> bool:
        """Whether to go by this column, given samples of the times of the data and of any --valid.

        A guess is dropped if its times are too few to split by, or if the user's own split ignores them.
        """
        if not self.guessed:
            return True
        if not len(data) or np.unique(data, return_counts=True)[1].max() > 0.4 * len(data):
            return False
        return valid is None or bool(len(valid) and np.quantile(valid, 0.1) >= np.quantile(data, 0.9))


def date_columns(first_rows: Chunk, settings: Settings) -> dict[str, str]:
    """Each column of dates or timestamps, with its form."""
    step = len(first_rows) // 300 + 1
    few = first_rows.select(np.arange(len(first_rows)) % step == step // 2)  # Strays gather at the ends.
    forms = {}
    for name in (name for name in few.columns if not pa.types.is_nested(few[name].type)):
        with suppress(InputError):  # Ambiguous dates are refused later, unless they are dropped.
            if form := time_form(ColumnSample(name, few, settings)):
                forms[name] = form
    return forms


def choose_clock(first_rows: Chunk, settings: Settings, dates: dict[str, str]) -> Clock | None:
    """The column that the user named, or else the likeliest of the `dates`."""
    if settings.time:
        first_rows.single(settings.time)  # This refuses lists.
        form = time_form(ColumnSample(settings.time, first_rows, settings))
        clock = Clock(settings.time, form or "number", settings.timezone, guessed=False)
    else:
        clocks = [Clock(name, form, settings.timezone, guessed=True) for name, form in dates.items()]
        if not (likeliest := _likeliest(clocks, first_rows, settings)):
            return None
        clock = likeliest
    # Live features read one column, and the split must agree with them.
    if clock.form == "number" or settings.user or settings.item or has_hours(clock.read(first_rows)):
        return clock
    return replace(clock, hours=_hours_column(first_rows, dates))


def _likeliest(clocks: list[Clock], rows: Chunk, settings: Settings) -> Clock | None:
    if not clocks:
        return None
    owners = {name: Groups(id_keys(rows[name])) for name in _owner_columns(rows, settings)}
    seconds = {clock: clock.read(rows) for clock in clocks}
    clocks = [clock for clock in clocks if _may_be_the_rows(_words(clock.column), seconds[clock], owners)]
    clocks = [clock for clock in clocks if not _LATER.search(_words(clock.column))] or clocks

    def merits(clock: Clock) -> tuple[int, ...]:
        ours, others = seconds[clock], [seconds[other] for other in clocks if other != clock]
        finer = [theirs for theirs in others if _is_rounded(ours, theirs)]
        plain = any(
            _PLAIN.fullmatch(_words(other.column))
            for other in clocks
            if other == clock or _is_rounded(seconds[other], ours)
        )
        varies, likelier = (
            np.nanmin(ours) < np.nanmax(ours),
            sum(_is_likelier(ours, theirs) for theirs in others),
        )
        return not finer, bool(varies), plain, _is_sorted(ours), has_hours(ours), likelier

    return max(clocks, key=merits, default=None)


def _words(name: str) -> str:
    return " ".join(name_words(name))


def _owner_columns(rows: Chunk, settings: Settings) -> list[str]:
    """The ids of users, items and the like."""
    samples = [ColumnSample(name, rows, settings) for name in rows.columns]
    return [
        sample.name
        for sample in samples
        if not pa.types.is_nested(sample.values.type)
        and (
            sample.name in (settings.user, settings.item)
            or (sample.named_like_id and (sample.named_like_entity or _PERSON.search(_words(sample.name))))
        )
    ][:20]


def may_date_an_event(name: str) -> bool:
    """Whether a column's name leaves it open that it tells when its row happened."""
    return not _OF_ANOTHER.search(_words(name))


def _may_be_the_rows(name: str, seconds: np.ndarray, owners: dict[str, Groups]) -> bool:
    """Whether these can be the rows' own times, and not those of a birth, a sign-up or a publication."""
    plain = bool(_PLAIN.fullmatch(name))
    if _OF_ANOTHER.search(name) or np.isfinite(seconds).mean() < (0.95 if plain else 0.99):
        return False
    people = [owner for owner in owners if _PERSON.search(_words(owner))]
    # A visitor who comes only once has one time, so a plain name outweighs that.
    if any(
        groups.fix(np.nan_to_num(seconds))
        for owner, groups in owners.items()
        if not (plain and owner in people)
    ):
        return False
    if plain and (has_hours(seconds) or _is_sorted(seconds)):
        return True
    if any(owners[person].count > 0.999 * len(seconds) for person in people):
        return False  # This is a table with one row for each customer.
    if np.ptp(np.nanquantile(seconds, [0.1, 0.9])) > 15 * _YEAR:
        return False
    recurring = any(groups.count < 0.8 * len(seconds) and groups.count > 20 for groups in owners.values())
    return plain or recurring or has_hours(seconds) or _is_sorted(seconds)


def has_hours(seconds: np.ndarray) -> bool:
    """Whether they are more than dates. Midnight in a zone with daylight saving falls at two times of day."""
    return len(np.unique(seconds[np.isfinite(seconds)] % times.DAY)) > 3


def _is_sorted(seconds: np.ndarray) -> bool:
    """Whether the rows are in the order of these times, either way, but for a few late ones."""
    steps = np.diff(seconds)
    rising, falling = (steps > 0).sum(), (steps < 0).sum()
    return bool(min(rising, falling) <= 0.1 * max(rising, falling))


def _is_rounded(coarse: np.ndarray, fine: np.ndarray) -> bool:
    """Whether the first are only the days or the hours of the second."""
    close = (np.abs(coarse - fine) <= times.DAY).mean() > 0.95
    return bool(
        close and (coarse % (_HOUR / 4) == 0).mean() > 0.95 and len(np.unique(coarse)) < len(np.unique(fine))
    )


def _is_likelier(ours: np.ndarray, theirs: np.ndarray) -> bool:
    """A row's outcome follows it within hours. What went before it, such as a sign-up, is further away."""
    lead = float(np.nanmedian(theirs - ours))
    return 0 < lead < 6 * _HOUR or lead < -6 * _HOUR


def _hours_column(rows: Chunk, dates: Collection[str]) -> str | None:
    named = re.compile(r"((event|log|local) )?(hour|hr|hh|time)( of day)?|小时|时间")
    names = [name for name in rows.columns if named.fullmatch(_words(name)) and name not in dates]
    single = [name for name in names if not pa.types.is_nested(rows[name].type)]
    return next((name for name in single if np.isfinite(_time_of_day(rows[name])).mean() > 0.99), None)


def _time_of_day(values: pa.Array) -> np.ndarray:
    """Seconds since midnight, from hours such as 14 or from text such as 14:30. Any other cell gives NaN."""
    hours = cells.numbers(values)[0]
    parts = pc.extract_regex(cells.canonical(values), _TIME_OF_DAY).flatten()
    hour, minute, second = (cells.numbers(part)[0] for part in parts)
    written = hour * _HOUR + minute * 60 + np.nan_to_num(second)
    return np.where((hours >= 0) & (hours < 24), hours * _HOUR, written)
