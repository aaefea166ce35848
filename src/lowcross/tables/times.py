"""Recognises dates and timestamps, and reads them as seconds since 1970 in UTC."""

import re
import time
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.tables import calendar, cells

DAY = 86400
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}  # the forms of an epoch number
LATEST_EPOCH = 1e11  # in seconds. A larger number is in the next finer unit.
ZERO_DATE = r"0000[-/.]?00[-/.]?00[ T0:.Z]*|0(\.0*)?|-1(\.0*)?"  # how databases write "no date"

_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()
_MONTH = rf"(?P<month_name>{'|'.join(_MONTHS)})(?:uary|ruary|ch|il|e|y|ust|t|tember|ober|ember)?\.?"
_WEEKDAY = r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? +)?"
_DAY, _YEAR = r"(?P<day>\d\d?)(?:st|nd|rd|th|\.)?", r"(?P<year>\d{4}|\d\d)"
_SECOND = r"(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,6})\d*)?"
_TIME = rf"(?P<hour>\d\d?):(?P<minute>\d\d)(?::{_SECOND})? ?(?P<half>[ap]m)?"
_ZONE = r" ?(?P<utc>z|utc|gmt)?(?:(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?"
_CLOCK = rf"(?:(?:,? at |[T ,:]+){_TIME}{_ZONE})?"
_DIGITS = r"(?P<month>\d\d)(?P<day>\d\d)(?:(?P<hour>\d\d)(?:(?P<minute>\d\d)(?P<second>\d\d)?)?)?"

# These can be read in only one way, so every column of times takes them.
_PLAIN = [
    r"(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?" + _CLOCK,
    rf"{_WEEKDAY}{_DAY}[-/ ]?{_MONTH},?[-/ ]?{_YEAR}{_CLOCK}",
    rf"{_WEEKDAY}{_MONTH}[-/ ]+{_DAY},?[-/ ]{_YEAR}{_CLOCK}",
    rf"(?P<year>\d{{4}})[-/ ]{_MONTH}[-/ ]{_DAY}{_CLOCK}",
    rf"{_WEEKDAY}{_MONTH} +{_DAY} {_TIME}{_ZONE} ?(?P<year>\d{{4}})",
    r"(?P<year>\d{4})(?P<month>\d\d)(?P<day>\d\d)T(?P<hour>\d\d)(?P<minute>\d\d)(?P<second>\d\d)?" + _ZONE,
]
# These are read only in a column that training found to have that form.
_PATTERNS = {
    "dmy": rf"(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.]{_YEAR}{_CLOCK}",
    "mdy": rf"(?P<month>\d\d?)[-/.](?P<day>\d\d?)[-/.]{_YEAR}{_CLOCK}",
    "yy-mm-dd": r"(?P<year>\d\d)[-/.](?P<month>\d\d)[-/.](?P<day>\d\d)" + _CLOCK,
    "yyyymmdd": r"(?P<year>(?:19|20)\d\d)" + _DIGITS,
    "yymmdd": r"(?P<year>\d\d)" + _DIGITS,
}
_ISO = r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(\.\d{1,6})?Z?"
_HAS_OFFSET = r"(?i)\d[:T]\d\d.*[+-]0*:?0*[1-9][\d:]*( \d{4})? *$"
_HAS_UTC = r"(?i)\d[:T]\d\d.*(z|utc|gmt|[+-][0:]+)( \d{4})? *$"
_DECIMAL = r"^[+-]?\d+([.,]\d+)?([eE][+-]?\d+)?$"
_VERSION = r"^(\d\.\d\d?|\d\d\.\d)\.\d\d$"  # such as 1.2.10, which is no date


def is_temporal(values: pa.Array) -> bool:
    """Whether the cells have a date or timestamp type."""
    return bool(pa.types.is_timestamp(values.type) or pa.types.is_date(values.type))


def dated(values: pa.Array) -> pa.Array:
    """Canonical text without the blanks and zero dates."""
    return values.filter(pc.invert(pc.match_substring_regex(values, f"^({ZERO_DATE})$")))


def written_forms(values: pa.Array) -> list[str]:
    """The forms of written dates that nearly all this text could have. "ymd" stands for the plain ones."""
    first = values[:100]
    parted = pc.match_substring_regex(first, r"\d\D+\d")
    if not cells.mask(pc.and_not(parted, pc.match_substring_regex(first, _DECIMAL))).any():
        return []
    if cells.mask(pc.match_substring_regex(first, _VERSION)).any():
        return []
    forms = [form for form in ("ymd", "dmy", "mdy", "yy-mm-dd") if np.isfinite(_written(first, form)).any()]
    read = {form: _written(values, form) for form in forms}
    failures = {form: np.isnan(found).mean() for form, found in read.items()}
    forms = [form for form in forms if failures[form] == min(failures.values()) < 0.05]
    if "ymd" in forms:
        return ["ymd"]
    if "yy-mm-dd" in forms and len(forms) > 1:  # Days that are taken for years spread over decades.
        spans = {form: np.nanmax(read[form]) - np.nanmin(read[form]) for form in forms}
        return ["yy-mm-dd"] if spans.pop("yy-mm-dd") < min(spans.values()) else list(spans)
    return forms


def numeric_form(values: np.ndarray) -> str | None:
    """The form in which these numbers would be dates of this era, if there is one."""
    if not np.isnan(_epoch_of_this_era(values, 2e9)).any():
        return _unit(values.max())
    written = cells.text(pa.array(values[:: len(values) // 1000 + 1]))
    for form in ("yyyymmdd", "yymmdd"):
        longest = 1e15 if form == "yyyymmdd" else 1e8
        if values.max() < longest and not np.isnan(_read(written, _PATTERNS[form])[0]).any():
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
    found = _epoch(numbers)
    return np.where((found >= 6e8) & (found < latest), found, np.nan)


def seconds(values: pa.Array, form: str) -> tuple[np.ndarray, np.ndarray]:
    """Seconds since 1970 with NaN for a blank, and the places of the cells that are not times.

    Typed timestamps, plainly written dates and recent epoch numbers are read under every form but "number".
    """
    none = np.empty(0, np.int64)
    if is_temporal(values):
        stamps = values if pa.types.is_timestamp(values.type) else values.cast(pa.timestamp("s"))
        ticks = stamps.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return ticks / PER_SECOND[stamps.type.unit], none
    if form == "number" or values.null_count == len(values):
        return cells.numbers(values)
    if values.type == pa.string() and re.fullmatch(_ISO, first := values[0].as_py() or ""):
        with suppress(pa.ArrowInvalid):  # Arrow is quickest, if it can read every cell.
            return seconds(values.cast(pa.timestamp("us", "UTC" if first.endswith("Z") else None)), form)
    if form in PER_SECOND and cells.is_number(values):
        numbers = cells.numbers(values)[0]
        blank = np.isnan(numbers) | (numbers == 0) | (numbers == -1)
        found = np.where(blank, np.nan, _epoch(numbers))
        return found, np.flatnonzero(np.isnan(found) & ~blank)
    written = cells.canonical(values)
    blank = cells.mask(pc.match_substring_regex(written, f"^({ZERO_DATE})$"), blank=True)
    found = _epoch(cells.numbers(written)[0]) if form in PER_SECOND else _written(written, form)
    if len(rest := np.flatnonzero(np.isnan(found) & ~blank)):
        others = written.take(rest)
        epochs = _epoch_of_this_era(cells.numbers(others)[0], 0 if form.startswith("yy") else 2e9)
        found[rest] = np.fmax(_written(others, "ymd"), epochs)
    return np.where(blank, np.nan, found), np.flatnonzero(np.isnan(found) & ~blank)


def zoning(values: pa.Array, form: str) -> str:
    """How the times tell their zone: by an "offset" from UTC, as "utc", or not at all, which is "naive"."""
    if is_temporal(values):
        if not getattr(values.type, "tz", None):
            return "naive"
        local = pc.local_timestamp(values).cast(pa.int64())
        return "offset" if pc.any(pc.not_equal(local, values.cast(pa.int64()))).as_py() else "utc"
    written = cells.text(values)
    if pc.any(pc.match_substring_regex(written, _HAS_OFFSET)).as_py():
        return "offset"
    utc = _HAS_UTC if form.startswith("yy") else rf"{_HAS_UTC}|^\d{{9,}}"  # An epoch number is in UTC.
    return "utc" if pc.any(pc.match_substring_regex(written, utc)).as_py() else "naive"


def clock(now: float, naive: bool) -> float:
    """An epoch time as a log would hold it.

    Times without a zone are taken to be this machine's local ones.
    """
    return now + time.localtime(now).tm_gmtoff if naive else now


def span_name(seconds: float) -> str:
    """A length of time in a few characters, such as 30m or 2.5d."""
    size, unit = next((pair for pair in ((DAY, "d"), (3600, "h"), (60, "m")) if seconds >= pair[0]), (1, "s"))
    return np.format_float_positional(seconds / size, 2, fractional=False, trim="-") + unit


def _written(values: pa.Array, form: str) -> np.ndarray:
    """Seconds, or NaN, from text in a form or else in any plain way."""
    distinct = values.dictionary_encode(null_encoding="encode")
    found = np.full(len(distinct.dictionary), np.nan)
    waiting = np.arange(len(distinct.dictionary))
    for pattern in [_PATTERNS[form], *_PLAIN] if form in _PATTERNS else _PLAIN:
        found[waiting], unmatched = _read(distinct.dictionary.take(waiting), pattern)
        if not len(waiting := waiting[unmatched]):
            break
    return np.asarray(found[distinct.indices.to_numpy()])


def _read(values: pa.Array, pattern: str) -> tuple[np.ndarray, np.ndarray]:
    """Seconds or NaN, and whether a cell holds text that the pattern does not fit."""
    match = pc.extract_regex(values, f"(?i)^{pattern}$")
    unmatched = cells.mask(pc.and_(match.is_null(), values.is_valid()))
    if match.null_count == len(match):
        return np.full(len(match), np.nan), unmatched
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
    zone = np.where(has("sign", "-"), -1, 1) * (number("zone_hour") * 60 + number("zone_minute"))
    found = (days - calendar.EPOCH) * DAY + (hour * 60 + minute - zone) * 60 + number("second")
    if "fraction" in groups:
        microseconds = pc.utf8_rpad(groups["fraction"].fill_null(""), 6, "0").cast(pa.int64())
        found = found + microseconds.to_numpy() / 1e6
    return np.where(real & (number("second") <= 60), found, np.nan), unmatched
