"""A column of dates or timestamps, which the model reads as their calendar parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.sample import ColumnSample
from lowcross.graph import Value
from lowcross.schema.layout import Field
from lowcross.schema.settings import Settings
from lowcross.tables import calendar, cells, times
from lowcross.tables.cells import BLANK_PATTERN
from lowcross.tables.chunk import Chunk
from lowcross.tables.times import PER_SECOND

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_SAMPLE, _LEAST_ROWS = 1000, 30  # the most and the fewest times of a chunk by which drift is judged
_EPOCH_MINUTES = calendar.EPOCH * 1440
_ISO = (
    r"[1-9]\d{3}-(0?[1-9]|1[0-2])-(0?[1-9]|[12]\d|3[01])"
    r"([T ]([01]?\d|2[0-3]):[0-5]\d(:\d\d([.,]\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?)?"
)
_NUMERIC_FORMS = dict.fromkeys(PER_SECOND, r"\d{1,19}(\.\d*)?")
_NUMERIC_FORMS |= {"yyyymmdd": r"(19|20)\d{6}(\d\d){0,3}", "yymmdd": r"[1-9]\d{5}(\d\d)?"}


@dataclass
class TimeFeature(Feature):
    """Its fields are the hour, the weekday, the month and the day, where each can help."""

    ROLE, NUMERIC = "time", True
    JSON_SCHEMA: ClassVar = {"type": ["string", "null"], "examples": ["2024-03-01T14:30:00Z"]}

    form: str = "ymd"  # how the cells are written, in the words of `tables.times`
    # What training saw, by which drift is noticed:
    zoning: str = ""
    span: list[float] = field(default_factory=list)  # the first and the last time
    hours: list[int] = field(default_factory=list)  # how many sampled times fell in each hour of the day

    @classmethod
    def detect(cls, sample: ColumnSample) -> Column | None:
        if not (form := time_form(sample)):
            return None
        hint = "; if they tell when each row happened, --time gives a more honest split"
        return cls(sample.name, "dates or timestamps" + ("" if sample.settings.time else hint), form)

    def make_fields(self, sample: ColumnSample) -> list[Field]:
        seconds, _ = times.seconds(sample.values, self.form)
        parts = ["hour", "weekday"]
        if np.nanmax(seconds) - np.nanmin(seconds) > 365 * times.DAY:
            parts.append("month")
        if self.name != sample.settings.time:  # Served rows all come after the last day of training.
            parts.append("day")
        stem = f"{self.name}."
        while any(other.startswith(stem) for other in sample.chunk.columns):
            stem += "."  # No field takes a column's name.
        return [Field(stem + part, self.name, part) for part in parts]

    def restart(self) -> None:
        self.hours = []

    def adapt(self, chunk: Chunk, settings: Settings) -> None:
        sampled, seconds = self._sample(chunk)
        if len(seconds):
            self.zoning = times.zoning(sampled, self.form)
            self.span = [min([seconds.min(), *self.span]), max([seconds.max(), *self.span])]
            self.hours = (_hours(seconds) + (self.hours or 0)).tolist()

    def _sample(self, chunk: Chunk) -> tuple[pa.Array, np.ndarray]:
        """Some cells from all over a chunk, and the times among them."""
        sampled = chunk.single(self.name)[:: len(chunk) // _SAMPLE + 1]
        seconds, _ = times.seconds(sampled, self.form)
        return sampled, seconds[np.isfinite(seconds)]

    def drift(self, chunk: Chunk) -> str:
        if len(self.hours) != 24 or len(self.span) != 2 or not len(chunk):
            return ""
        first = chunk.single(self.name)[:_SAMPLE].drop_null()
        if len(first) and {self.zoning, given := times.zoning(first, self.form)} == {"naive", "offset"}:
            ours, theirs = ("a", "none") if given == "offset" else ("no", "one")
            return f"has {ours} time zone where training had {theirs}, so its hours may be shifted"
        if len(chunk) < _LEAST_ROWS or len(seconds := self._sample(chunk)[1]) < _LEAST_ROWS:
            return ""
        margin = np.clip(np.ptp(self.span), 90 * times.DAY, 365 * times.DAY)
        far = (seconds < self.span[0] - margin) | (seconds > self.span[1] + margin)
        if far.mean() > 0.5:
            typical, start, end = map(_date, (np.median(seconds[far]), *self.span))
            return f"holds dates around {typical}, where training had {start} to {end}"
        usual = np.array(self.hours) / sum(self.hours)
        moved = np.abs(_hours(seconds) / len(seconds) - usual).sum() / 2
        chance = 3 / np.sqrt(min(sum(self.hours), 10 * len(np.unique(seconds)), len(seconds)))
        # A few hours' rows prove nothing.
        if len(np.unique(seconds // times.DAY)) > 3 and moved > 0.2 + chance:
            return f"has {moved:.0%} of its times at other hours of the day than training had"
        return ""

    def is_quantity(self, item: Field) -> bool:
        return item.kind == "day"

    @classmethod
    def read(cls, features: Sequence[Self], chunk: Chunk) -> np.ndarray:
        return np.array([part for feature in features for part in feature._parts(chunk)], np.float32)

    def _seconds(self, chunk: Chunk) -> np.ndarray:
        seconds, bad = times.seconds(chunk.single(self.name), self.form)
        if len(bad):
            raise chunk.error(
                self.name, bad[0], "is not a time. Write it as 2024-03-01 14:30, or leave it blank."
            )
        return seconds

    def _parts(self, chunk: Chunk) -> list[np.ndarray]:
        seconds = self._seconds(chunk)
        blank = np.isnan(seconds)
        minutes = (np.where(blank, 0, seconds.clip(-1e18, 1e18)) // 60).astype(np.int64) + _EPOCH_MINUTES
        return [np.where(blank, np.nan, calendar.part(minutes, item.kind)) for item in self.fields]

    def value_name(self, item: Field, value: Any) -> str:
        if item.kind == "day":
            return str(np.datetime64(int(value), "D"))
        return _WEEKDAYS[int(value)] if item.kind == "weekday" else f"{item.kind} {value:g}"

    def export(self, cells: Value) -> list[Value]:
        blank, iso = cells.matches(f"{BLANK_PATTERN}|{times.ZERO_DATE}"), cells.matches(_ISO)
        minutes, real = _iso_minutes(cells.unless(~iso, "1970-01-01"))
        readable = iso.op("And", real)
        if pattern := _NUMERIC_FORMS.get(self.form):  # The column held numbers in training.
            numeric = cells.matches(pattern)
            number = cells.unless(~numeric, "1").cast(np.float64)
            counted, real = (
                _epoch_minutes(number) if self.form in PER_SECOND else _digit_minutes(number, self.form)
            )
            minutes, readable = minutes.unless(numeric, counted), readable | numeric.op("And", real)
        cells.graph.unreadable.append(~(readable | blank))
        parts = (calendar.part(minutes, item.kind) for item in self.fields)
        return [part.cast(np.float32).unless(blank, np.nan).expand() for part in parts]

    def onnx_cells(self, chunk: Chunk) -> np.ndarray:
        seconds = self._seconds(chunk)
        written = np.floor(np.nan_to_num(seconds)).astype("datetime64[s]").astype(str)
        return np.where(np.isnan(seconds), "", written).astype(object)

    def onnx_form(self) -> str:
        return "string, an ISO date"

    def examples(self, known: list[Any], random: np.random.Generator) -> list[Any]:
        stamps = random.integers(2 * 10**9, size=100).astype("datetime64[s]")
        return [*map(str, stamps), "2024-02-29", "2023-12-31 23:30:00-05:00", ""]


def time_form(sample: ColumnSample) -> str | None:
    """The form in which a column's cells are times, or None if they are not."""
    filled, settings = sample.filled, sample.settings
    if not len(filled):
        return None
    if times.is_temporal(filled):
        return "ymd"
    if not len(filled := times.dated(filled)):
        return None
    forms = times.written_forms(filled)
    if len(forms) > 1 and settings.date_order is None:
        raise InputError(
            f"column {sample.name!r} has dates such as {filled[0].as_py()!r}, in which day and month could be"
            " either way round. Pass --date-order dmy or --date-order mdy."
        )
    if forms:
        return forms[0] if len(forms) == 1 else settings.date_order
    named = sample.name == settings.time or sample.named_like_time
    if not named and not 12 <= len(filled[0].as_py()) <= 14:
        return None
    numbers, bad = cells.numbers(filled)
    form = None if len(bad) else times.numeric_form(numbers)
    return form if named or form == "yyyymmdd" else None  # Such long digits are no dates by chance.


def _hours(seconds: np.ndarray) -> np.ndarray:
    return np.bincount((seconds // 3600 % 24).astype(int), minlength=24)


def _date(seconds: float) -> str:
    return str(np.datetime64(int(seconds // times.DAY), "D"))


def _pieces(text: Value, mark: str, count: int) -> list[Value]:
    """The first pieces between marks, of which a missing one is empty. ONNX has no substring."""
    parts = (text + mark * count).op("StringSplit", delimiter=mark)
    return [parts.columns(index) for index in range(count)]


def _integer(digits: Value) -> Value:
    return (digits.graph.constant("0", str) + digits).cast(np.int64)  # Casting an empty string would fail.


def _day_number(year: Value, month: Value, day: Value) -> tuple[Value, Value]:
    """The number of a date, and whether the calendar has that date."""
    days: Value = calendar.days(year, month, day)
    return days, calendar.month(days).op("Equal", month, dtype=bool)


def _iso_minutes(text: Value) -> tuple[Value, Value]:
    date, after_t = _pieces(text, "T", 2)
    date, after_space = _pieces(date, " ", 2)
    clock, east = _pieces(_pieces(after_t + after_space, "Z", 1)[0], "+", 2)
    clock, west = _pieces(clock, "-", 2)
    hour, minute = map(_integer, _pieces(clock, ":", 2))
    first, second = map(_integer, _pieces(east + west, ":", 2))
    zone = (first * 60 + second).unless((east + west).matches(r"\d{4}"), first // 100 * 60 + first % 100)
    days, real = _day_number(*map(_integer, _pieces(date, "-", 3)))
    return (days * 24 + hour) * 60 + minute - zone.unless(west.matches(".+"), zone * -1), real


def _epoch_minutes(number: Value) -> tuple[Value, Value]:
    for _ in range(len(PER_SECOND) - 1):
        number = number.unless(~(number < times.LATEST_EPOCH), number / 1000)
    return number.cast(np.int64) // 60 + _EPOCH_MINUTES, number < times.LATEST_EPOCH


def _digit_minutes(number: Value, form: str) -> tuple[Value, Value]:
    for _ in range(3):  # This fills in any missing hours, minutes and seconds.
        number = number.unless(number < (1e12 if form == "yyyymmdd" else 1e10), number * 100)
    stamp = number.cast(np.int64)
    year, (month, day, hour, minute) = stamp // 10**10, (stamp // 10**power % 100 for power in (8, 6, 4, 2))
    if form == "yymmdd":
        year = (year + 1900).unless(year < 69, year + 2000)
    days, real = _day_number(year, month, day)
    return (days * 24 + hour) * 60 + minute, real.op("And", hour < 24).op("And", minute < 60)
