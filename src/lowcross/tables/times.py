"""Recognises dates and timestamps, and reads them as seconds since 1970 in UTC."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.tables import calendar, cells

DAY = 86400
PER_SECOND = {"s": 1, "ms": 1e3, "us": 1e6, "ns": 1e9}
_CLOCK = (
    r"(?:[T ]+(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,]\d+)?)? ?(?P<half>[AaPp][Mm])?"
    r" ?(?:Z|UTC|(?P<sign>[+-])(?P<zone_hour>\d\d):?(?P<zone_minute>\d\d)?)?)?$"
)
_PATTERNS = {
    "ymd": r"^(?P<year>\d{4})[-/.年](?P<month>\d\d?)[-/.月](?P<day>\d\d?)日?" + _CLOCK,
    "dmy": r"^(?P<day>\d\d?)[-/.](?P<month>\d\d?)[-/.](?P<year>\d{4})" + _CLOCK,
    "mdy": r"^(?P<month>\d\d?)[-/.](?P<day>\d\d?)[-/.](?P<year>\d{4})" + _CLOCK,
    "yyyymmdd": r"^(?P<year>(?:19|20)\d\d)(?P<month>\d\d)(?P<day>\d\d)(?P<hour>\d\d)?$",
}
FORMS = (*_PATTERNS, *PER_SECOND, "number")


def is_temporal(values: pa.Array) -> bool:
    """Whether the cells have a date or timestamp type."""
    return bool(pa.types.is_timestamp(values.type) or pa.types.is_date(values.type))


def written_forms(values: pa.Array) -> list[str]:
    """The forms of written dates that nearly all these cells, none of them blank, could have."""
    if is_temporal(values):
        return ["ymd"]
    if not pc.any(pc.match_substring_regex(values[:100], r"^\d+[-/.年]\d+[-/.月]\d")).as_py():
        return []
    failures = {form: np.isnan(_written(values, form)).mean() for form in ("ymd", "dmy", "mdy")}
    return [form for form, share in failures.items() if share == min(failures.values()) < 0.05]


def numeric_form(values: np.ndarray) -> str | None:
    """The form in which these numbers would be dates of this era, if there is one."""
    low, high = values.min(), values.max()
    for form, unit in PER_SECOND.items():
        if 6e8 * unit <= low and high < 2e9 * unit:
            return form
    written = cells.text(pa.array(values[:1000]))
    if not np.isnan(_written(written, "yyyymmdd")).any():
        return "yyyymmdd"
    return next((form for form, unit in PER_SECOND.items() if 6e8 * unit <= low <= high < 4e9 * unit), None)


def seconds(values: pa.Array, form: str) -> tuple[np.ndarray, np.ndarray]:
    """Seconds since 1970 with NaN for a blank, and the places of the cells that are not times.

    Typed timestamps and year-first text are read under every form.
    """
    if is_temporal(values):
        stamps = values if pa.types.is_timestamp(values.type) else values.cast(pa.timestamp("s"))
        ticks = stamps.cast(pa.int64()).cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        return np.floor(ticks / PER_SECOND[stamps.type.unit]), np.empty(0, np.int64)
    if form == "number":
        return cells.numbers(values)
    written = cells.canonical(values)
    filled = cells.mask(written.is_valid())
    found = _written(written, form) if form in _PATTERNS else cells.numbers(written)[0] // PER_SECOND[form]
    if form != "ymd" and (np.isnan(found) & filled).any():
        found = np.where(np.isnan(found), _written(written, "ymd"), found)
    return found, np.flatnonzero(~np.isfinite(found) & filled)


def _written(values: pa.Array, form: str) -> np.ndarray:
    distinct = values.dictionary_encode(null_encoding="encode")
    match = pc.extract_regex(distinct.dictionary, _PATTERNS[form])
    groups = dict(zip([group.name for group in match.type], match.flatten(), strict=True))
    empty = pa.repeat("", len(match))

    def number(name: str) -> np.ndarray:
        digits = pc.utf8_lpad(groups.get(name, empty).fill_null(""), 1, "0")
        return np.asarray(digits.cast(pa.int64()))

    def has(name: str, word: str) -> np.ndarray:
        return cells.mask(pc.equal(pc.ascii_lower(groups.get(name, empty)), word))

    year, month, day, hour, minute = map(number, ("year", "month", "day", "hour", "minute"))
    days = calendar.days(year, month, day)
    real = (calendar.month(days) == month) & (hour < 24) & (minute < 60)  # 31 April would fall in May
    hour = np.where(has("half", "am") | has("half", "pm"), hour % 12 + 12 * has("half", "pm"), hour)
    zone = np.where(has("sign", "-"), -1, 1) * (number("zone_hour") * 60 + number("zone_minute"))
    found = (days - calendar.EPOCH) * DAY + (hour * 60 + minute - zone) * 60 + number("second")
    return np.asarray(np.where(real, found, np.nan)[distinct.indices.to_numpy()])
