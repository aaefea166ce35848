"""Recognises dates and timestamps, and reads them as seconds since 1970 in UTC."""

import re
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.tables import calendar, cells, offsets
from lowcross.tables.cell_zones import cell_zone
from lowcross.tables.chunk import Chunk

DAY = 86400
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}  # the forms of an epoch number
LATEST_EPOCH = 1e11  # in seconds. A larger number is in the next finer unit.
SERIAL_EPOCH = 25569  # A spreadsheet counts days, and this is its number for the first day of 1970.
SERIALS = 1e4, 1e5  # Such a number has five digits.
_USUAL_SERIALS = 36526, 51136  # the years from 2000 to 2039
ZERO_DATE = r"0000[-/.]?00[-/.]?00[ T0:.Z]*|0(\.0*)?|-1(\.0*)?"  # how databases write "no date"

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_MONTH = rf"(?P<month_name>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_SECOND = r"(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d*)?"
_TIME = rf"(?P<hour>\d\d?):(?P<minute>\d\d)(?::{_SECOND})? ?(?:(?P<half>[ap]m)\b)?"
_ZONE = r" ?(?P<zone>[-+\x{2212}a-z\[(].*?)?(?: m=[+-][\d.]+)?"  # Go may add its monotonic clock, as m.
_CLOCK = rf"(?:(?:,? at |[T ,:]+){_TIME}{_ZONE})?"
_DIGITS = r"(?P<month>\d\d)(?P<day>\d\d)(?:(?P<hour>\d\d)(?:(?P<minute>\d\d)(?P<second>\d\d)?)?)?"

# These can be read in only one way, so every column of times takes them.
_PLAIN = [
    r"(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?" + _CLOCK,
    rf"{_WEEKDAY}{_DAY}[-/ ]?{_MONTH},?[-/ ]?{_YEAR}{_CLOCK}",
    rf"{_WEEKDAY}{_MONTH} +{_DAY} {_TIME}{_ZONE} ?(?P<year>\d{{4}})",
    rf"{_WEEKDAY}{_MONTH}[-/ ]+{_DAY},?[-/ ]{_YEAR}{_CLOCK}",
    rf"(?P<year>\d{{4}})[-/ ]{_MONTH}[-/ ]{_DAY}{_CLOCK}",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)T(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?" + _ZONE,
]
# These are read only in a column that had that form in training.
_PATTERNS = {
    "dmy": rf"(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.]{_YEAR}{_CLOCK}",
    "mdy": rf"(?P<month>\d\d?)[-/.](?P<day>\d\d?)[-/.]{_YEAR}{_CLOCK}",
    "yy-mm-dd": r"(?P<year>\d\d)[-/.](?P<month>\d\d)[-/.](?P<day>\d\d)" + _CLOCK,
    "yyyymmdd": r"(?P<year>(?:19|20)\d\d)" + _DIGITS,
    "yymmdd": r"(?P<year>\d\d)" + _DIGITS,
}
_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,6})?(?P<zone>Z|[+-]\d\d:?\d\d)?"
_DECIMAL = r"^[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?$"
_VERSION = r"^(\d\.\d\d?|\d\d\.\d)\.\d\d$"  # such as 1.2.10, which is no date


class Times(NamedTuple):
    """Times as their cells give them, before any is placed in the model's zone."""

    seconds: np.ndarray  # since 1970, with NaN for a blank
    naive: np.ndarray  # whether a cell has no zone, so that its seconds are a wall time and not an instant
    bad: np.ndarray  # the places of the cells that are not times

    def instants(self, zone: str) -> np.ndarray:
        """The seconds in UTC, if the times without a zone are in this one."""
        return np.where(self.naive, offsets.to_instant(zone).apply(self.seconds), self.seconds)


def is_temporal(values: pa.Array) -> bool:
    """Whether the cells have a date or timestamp type."""
    return bool(pa.types.is_timestamp(values.type) or pa.types.is_date(values.type))


def dated(values: pa.Array) -> pa.Array:
    """Canonical text without the blanks and zero dates."""
    return values.filter(pc.invert(pc.match_substring_regex(values, f"^({ZERO_DATE})$")))


def written_forms(values: pa.Array, zone: str = "UTC") -> list[str]:
    """The forms of written dates that nearly all this text could have. "ymd" stands for the plain ones."""
    first = values[:100]
    parted = pc.match_substring_regex(first, r"\d\D+\d")
    if not cells.mask(pc.and_not(parted, pc.match_substring_regex(first, _DECIMAL))).any():
        return []
    if cells.mask(pc.match_substring_regex(first, _VERSION)).any():
        return []
    if _iso_stamps(values) is not None:
        return ["ymd"]
    forms = ["ymd", "dmy", "mdy", "yy-mm-dd"]
    forms = [form for form in forms if np.isfinite(_written(first, form, zone)[0]).any()]
    readings = {form: _written(values, form, zone)[0] for form in forms}
    failures = {form: np.isnan(reading).mean() for form, reading in readings.items()}
    forms = [form for form in forms if failures[form] == min(failures.values()) < 0.05]
    if "ymd" in forms:
        return ["ymd"]
    if "yy-mm-dd" in forms and len(forms) > 1:  # Days that are taken for years spread over decades.
        spans = {form: np.nanmax(readings[form]) - np.nanmin(readings[form]) for form in forms}
        return ["yy-mm-dd"] if spans.pop("yy-mm-dd") < min(spans.values()) else list(spans)
    return forms


def numeric_form(values: np.ndarray) -> str | None:
    """The form in which these numbers would be dates of this era, if there is one."""
    if (usual := np.isfinite(_epoch_of_this_era(values, 2e9))).mean() > 0.995:  # A clock may be unset.
        return _unit(values[usual].max())
    if _USUAL_SERIALS[0] <= values.min() and values.max() < _USUAL_SERIALS[1]:
        return "serial"
    written = cells.text(pa.array(values[:: len(values) // 1000 + 1]))
    for form in ("yyyymmdd", "yymmdd"):
        longest = 1e15 if form == "yyyymmdd" else 1e8
        if values.max() < longest and not np.isnan(_matched(written, _PATTERNS[form], "UTC")[0]).any():
            return form
    return None if np.isnan(_epoch_of_this_era(values, 4e9)).any() else _unit(values.max())


def _unit(epoch: float) -> str:
    return next(form for form, unit in PER_SECOND.items() if epoch < LATEST_EPOCH * unit)


def _epoch(numbers: np.ndarray) -> np.ndarray:
    """Seconds, from epoch numbers whose size tells their unit."""
    units = np.array([*PER_SECOND.values(), np.nan])
    with np.errstate(invalid="ignore"):
        return np.asarray(
            numbers / units[np.searchsorted(LATEST_EPOCH * units[:-1], np.abs(numbers), "right")]
        )


def _epoch_of_this_era(numbers: np.ndarray, latest: float) -> np.ndarray:
    epochs = _epoch(numbers)
    return np.where((epochs >= 6e8) & (epochs < latest), epochs, np.nan)


def seconds(values: pa.Array, form: str, zone: str = "UTC") -> tuple[np.ndarray, np.ndarray]:
    """Instants as seconds since 1970 with NaN for a blank, and the places of the cells that are not times.

    A cell's offset or named zone is honoured, and a date or time without one is in `zone`.
    """
    given = read(values, form, zone)
    return given.instants(zone), given.bad


def of_column(chunk: Chunk, name: str, form: str, zone: str) -> Times:
    """The same as `read`, for a chunk's column."""
    return chunk.cached((read, form, zone), name, lambda: read(chunk.single(name), form, zone))


def read(values: pa.Array, form: str, zone: str) -> Times:
    """The times in the cells. Here `zone` only tells what an abbreviation such as CST stands for.

    Typed timestamps, plainly written dates and recent epoch numbers are read under every form but "number".
    """
    naive = np.zeros(len(values), bool)
    if is_temporal(values):
        stamps = values if pa.types.is_timestamp(values.type) else values.cast(pa.timestamp("s"))
        ticks = stamps.view(pa.int64()).to_numpy(zero_copy_only=False)
        return Times(
            ticks / PER_SECOND[stamps.type.unit], naive | (not stamps.type.tz), np.empty(0, np.int64)
        )
    if form == "number" or values.null_count == len(values):
        numbers, bad = cells.numbers(values)
        return Times(numbers, naive, bad)
    if (stamps := _iso_stamps(values)) is not None:
        return read(stamps, form, zone)
    if form in PER_SECOND and cells.is_number(values):
        numbers = cells.numbers(values)[0]
        blank = np.isnan(numbers) | (numbers == 0) | (numbers == -1)
        moments = _epoch(numbers)
    else:
        written = cells.canonical(values)
        blank = cells.mask(pc.match_substring_regex(written, f"^({ZERO_DATE})$"), blank=True)
        if form in PER_SECOND:
            moments = _epoch(cells.numbers(written)[0])
        elif form == "serial":
            days = cells.numbers(written)[0]
            naive = (days >= SERIALS[0]) & (days < SERIALS[1])
            moments = np.where(naive, np.floor((days - SERIAL_EPOCH) * DAY + 0.5), np.nan)
        else:
            moments, naive = _written(written, form, zone)
        if len(rest := np.flatnonzero(np.isnan(moments) & ~blank)):
            others = written.take(rest)
            epochs = _epoch_of_this_era(cells.numbers(others)[0], 0 if form.startswith("yy") else 2e9)
            dates, naive[rest] = _written(others, "ymd", zone)
            moments[rest] = np.fmax(dates, epochs)
    return Times(np.where(blank, np.nan, moments), naive, np.flatnonzero(np.isnan(moments) & ~blank))


def _iso_stamps(values: pa.Array) -> pa.Array | None:
    """The cells as timestamps, if Arrow can read them all as ISO times. That is by far the quickest."""
    if values.type == pa.string() and (iso := re.fullmatch(_ISO, values[0].as_py() or "")):
        with suppress(pa.ArrowInvalid):
            return values.cast(pa.timestamp("us", "UTC" if iso["zone"] else None))
    return None


def zoning(values: pa.Array, form: str, zone: str = "UTC") -> str:
    """Whether any of the times tells its instant, which is "utc", or none has a zone, which is "naive"."""
    given = read(values, form, zone)
    return "naive" if given.naive[np.isfinite(given.seconds)].all() else "utc"


def span_name(seconds: float) -> str:
    """A length of time in a few characters, such as 30m or 2.5d."""
    size, unit = next((pair for pair in ((DAY, "d"), (3600, "h"), (60, "m")) if seconds >= pair[0]), (1, "s"))
    return np.format_float_positional(seconds / size, 2, fractional=False, trim="-") + unit


def _written(values: pa.Array, form: str, zone: str) -> tuple[np.ndarray, np.ndarray]:
    """Seconds or NaN, from text in a form or else in any plain way, and whether each is a wall time."""
    distinct = values.dictionary_encode(null_encoding="encode")
    waiting = np.arange(len(distinct.dictionary))
    moments, naive = np.full(len(waiting), np.nan), np.zeros(len(waiting), bool)
    for pattern in [_PATTERNS[form], *_PLAIN] if form in _PATTERNS else _PLAIN:
        moments[waiting], naive[waiting], unmatched = _matched(
            distinct.dictionary.take(waiting), pattern, zone
        )
        if not len(waiting := waiting[unmatched]):
            break
    places = distinct.indices.to_numpy()
    return moments[places], naive[places]


def _matched(values: pa.Array, pattern: str, zone: str) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Seconds or NaN, whether each is a wall time, and whether the pattern does not fit a cell's text."""
    match = pc.extract_regex(values, f"(?i)^{pattern}$")
    unmatched = cells.mask(pc.and_(match.is_null(), values.is_valid()))
    if match.null_count == len(match):
        return np.full(len(match), np.nan), np.zeros(len(match), bool), unmatched
    groups = dict(zip([group.name for group in match.type], match.flatten(), strict=True))
    empty = pa.repeat("", len(match))

    def number(name: str) -> np.ndarray:
        digits = pc.utf8_lpad(groups.get(name, empty).fill_null(""), 1, "0")
        return np.asarray(digits.cast(pa.int64()))

    def has(name: str, word: str) -> np.ndarray:
        return cells.mask(pc.equal(pc.ascii_lower(groups.get(name, empty)), word))

    year, month, day, hour, minute = map(number, ("year", "month", "day", "hour", "minute"))
    if "month_name" in groups:
        names = pc.ascii_lower(groups["month_name"])
        month = pc.index_in(names, pa.array(_MONTHS)).fill_null(-1).to_numpy() + 1
    short = cells.mask(pc.equal(pc.binary_length(groups["year"]), 2))
    year = np.where(short, year + np.where(year < 69, 2000, 1900), year)  # as POSIX reads two digits
    days = calendar.days(year, month, day)
    real = (calendar.month(days) == month) & (hour < 24) & (minute < 60)  # 31 April would fall in May
    hour = np.where(has("half", "am") | has("half", "pm"), hour % 12 + 12 * has("half", "pm"), hour)
    walls = (days - calendar.EPOCH) * DAY + (hour * 60 + minute) * 60 + number("second")
    if "fraction" in groups:
        microseconds = pc.utf8_rpad(groups["fraction"].fill_null(""), 6, "0").cast(pa.int64())
        walls = walls + microseconds.to_numpy() / 1e6
    moments = np.where(real & (number("second") <= 60), walls, np.nan)
    endings = groups.get("zone", empty).fill_null("").dictionary_encode()
    zones = [ending and cell_zone(ending, zone) for ending in endings.dictionary.to_pylist()]
    for name in set(zones) - {""}:
        rows = np.array([other == name for other in zones])[endings.indices.to_numpy()]
        moments[rows] = offsets.to_instant(name).apply(moments[rows]) if name else np.nan
    return moments, has("zone", ""), unmatched
