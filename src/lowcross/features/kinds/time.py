"""A column of dates or timestamps, which the model reads as their calendar parts."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import pyarrow as pa

from lowcross.errors import InputError
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.sample import ColumnSample
from lowcross.graph import Value
from lowcross.schema.layout import Field
from lowcross.schema.settings import Settings
from lowcross.tables import calendar, cells, offsets, times
from lowcross.tables.cells import BLANK_PATTERN
from lowcross.tables.chunk import Chunk
from lowcross.tables.times import PER_SECOND

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_SAMPLE, _LEAST_ROWS = 1000, 30  # the most and the fewest times of a chunk by which drift is judged
_EPOCH_MINUTES = calendar.EPOCH * 1440
_ISO = (
    r"\d{4,5}-(0?[1-9]|1[0-2])-(0?[1-9]|[12]\d|3[01])"
    r"([T ]([01]?\d|2[0-3]):[0-5]\d(:\d\d([.,]\d+)?)?"
    r"((Z| ?[+-]\d\d(:?\d\d)?)(\[.*\]| [A-Z]+)?| UTC| GMT)?)?"
)
_HAS_ZONE = r".*:\d\d([.,]\d+)?[Z +-].*"  # among the cells that are ISO times
_NUMERIC_FORMS = dict.fromkeys(PER_SECOND, r"\d{1,19}(\.\d*)?")
_NUMERIC_FORMS |= {"yyyymmdd": r"(19|20)\d{6}(\d\d){0,3}", "yymmdd": r"[1-9]\d{5}(\d\d)?"}
_NUMERIC_FORMS |= {"serial": r"[1-9]\d{4}(\.\d*)?"}


@dataclass
class TimeFeature(Feature):
    """Its fields are the hour, the weekday, the month and the day, where each can help."""

    ROLE, NUMERIC = "time", True
    JSON_SCHEMA: ClassVar = {"type": ["string", "null"], "examples": ["2024-03-01T14:30:00Z"]}

    form: str = "ymd"  # how the cells are written, in the words of `tables.times`
    zone: str = "UTC"  # of the cells that have none
    field_zone: str = "UTC"  # whose clocks and calendar give the fields
    zoning: str = ""  # "naive" if no cell of training had a zone. Format 1 did not record it.
    # What training saw, by which drift is noticed:
    span: list[float] = field(default_factory=list)  # the first and the last time
    hours: list[int] = field(default_factory=list)  # how many sampled times fell in each hour of the day

    @classmethod
    def detect(cls, sample: ColumnSample) -> Column | None:
        if not (form := time_form(sample)):
            return None
        return cls(
            sample.name, "dates or timestamps", form, sample.settings.timezone, sample.settings.timezone
        )

    def in_zone(self, zone: str) -> Self:
        """A copy that takes cells without a zone to be in this one.

        Cells that are spelled as in training keep their fields. So if those had no zone, the fields were
        this zone's all along, and otherwise the fields stay in the zone that they had.
        """
        naive = self.zoning == "naive" if self.zoning else self.form not in PER_SECOND
        return replace(self, zone=zone, field_zone=zone if naive else self.field_zone)

    def make_fields(self, sample: ColumnSample) -> list[Field]:
        seconds, _ = times.seconds(sample.values, self.form, self.zone)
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
            self.zoning = times.zoning(sampled, self.form, self.zone)
            self.span = [min([seconds.min(), *self.span]), max([seconds.max(), *self.span])]
            self.hours = (_hours(seconds) + (self.hours or 0)).tolist()

    def _sample(self, chunk: Chunk) -> tuple[pa.Array, np.ndarray]:
        """Some cells from all over a chunk, and the wall times among them."""
        sampled = chunk.single(self.name)[:: len(chunk) // _SAMPLE + 1]
        seconds = self._wall_seconds(times.read(sampled, self.form, self.zone))
        return sampled, seconds[np.isfinite(seconds)]

    def drift(self, chunk: Chunk) -> str:
        if len(chunk) < _LEAST_ROWS or (len(self.hours), len(self.span)) != (24, 2):
            return ""
        if len(seconds := self._sample(chunk)[1]) < _LEAST_ROWS:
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

    def _times(self, chunk: Chunk) -> times.Times:
        given = times.of_column(chunk, self.name, self.form, self.zone)
        if len(given.bad):
            raise chunk.error(
                self.name, given.bad[0], "is not a time. Write it as 2024-03-01 14:30, or leave it blank."
            )
        return given

    def _wall_seconds(self, given: times.Times) -> np.ndarray:
        """What the clocks of `field_zone` showed. A wall time of that zone stays as it is."""
        walls = offsets.to_wall(self.field_zone).apply(given.instants(self.zone))
        return np.where(given.naive, given.seconds, walls) if self.zone == self.field_zone else walls

    def _wall_minutes(self, minutes: Value, naive: Value) -> Value:
        """The twin of `_wall_seconds` in ONNX."""
        if self.zone == self.field_zone:
            return _shifted(minutes, offsets.to_wall(self.zone)).unless(naive, minutes)
        instants = minutes.unless(naive, _shifted(minutes, offsets.to_instant(self.zone)))
        return _shifted(instants, offsets.to_wall(self.field_zone))

    def _parts(self, chunk: Chunk) -> list[np.ndarray]:
        seconds = self._wall_seconds(self._times(chunk))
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
        readable, naive = iso.op("And", real), ~cells.matches(_HAS_ZONE)
        if pattern := _NUMERIC_FORMS.get(self.form):  # The column held numbers in training.
            numeric = cells.matches(pattern)
            number = cells.unless(~numeric, "1").cast(np.float64)
            counted, real = _number_minutes(number, self.form)
            minutes, readable = minutes.unless(numeric, counted), readable | numeric.op("And", real)
        if self.form in PER_SECOND:
            naive = naive.op("And", iso)  # An epoch number is an instant.
        cells.graph.unreadable.append(~(readable | blank))
        minutes = self._wall_minutes(minutes, naive)
        parts = (calendar.part(minutes, item.kind) for item in self.fields)
        return [part.cast(np.float32).unless(blank, np.nan).expand() for part in parts]

    def onnx_cells(self, chunk: Chunk) -> np.ndarray:
        seconds, naive, _ = self._times(chunk)
        written = np.floor(np.nan_to_num(seconds)).astype("datetime64[s]").astype(str)
        return np.where(np.isnan(seconds), "", written + np.where(naive, "", "Z")).astype(object)

    def onnx_form(self) -> str:
        return "string, an ISO date" + ("" if self.zone == "UTC" else f", in {self.zone} if it has no offset")

    def examples(self, known: list[Any], random: np.random.Generator) -> list[Any]:
        stamps = random.integers(2 * 10**9, size=100).astype("datetime64[s]")
        zoned = [f"{stamp}Z" for stamp in stamps[:50]]
        return [*map(str, stamps), *zoned, "2024-02-29", "2023-12-31 23:30:00-05:00", ""]


def time_form(sample: ColumnSample) -> str | None:
    """The form in which a column's cells are times, or None if they are not."""
    filled, settings = sample.filled, sample.settings
    if not len(filled):
        return None
    if times.is_temporal(filled):
        return "ymd"
    if not len(filled := times.dated(filled)):
        return None
    forms = times.written_forms(filled, settings.timezone)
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
    # Epoch numbers may have written times among them, such as those that the server fills in.
    is_mixed = 0 < len(bad) < len(filled) and times.written_forms(filled.take(bad), settings.timezone) == [
        "ymd"
    ]
    form = None if len(bad) and not is_mixed else times.numeric_form(np.delete(numbers, bad))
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


def _shifted(minutes: Value, shifts: offsets.Shifts) -> Value:
    if not len(shifts.starts):
        return minutes + shifts.amounts[0]
    passed = ~(minutes.expand() < shifts.starts + _EPOCH_MINUTES)  # (rows, changes of the clocks)
    return minutes + passed.cast(np.int32).sum(1).pick(shifts.amounts, np.int64)


def _iso_minutes(text: Value) -> tuple[Value, Value]:
    first_word, *words = _pieces(_pieces(text, "[", 1)[0], " ", 3)
    second_word, third_word = (word.unless(word.matches("[A-Z]+"), "") for word in words)  # a zone's name
    date, after_t = _pieces(first_word, "T", 2)
    clock, east = _pieces(_pieces(after_t + second_word + third_word, "Z", 1)[0], "+", 2)
    clock, west = _pieces(clock, "-", 2)
    hour, minute = map(_integer, _pieces(clock, ":", 2))
    first, second = map(_integer, _pieces(east + west, ":", 2))
    zone = (first * 60 + second).unless((east + west).matches(r"\d{4}"), first // 100 * 60 + first % 100)
    days, real = _day_number(*map(_integer, _pieces(date, "-", 3)))
    return (days * 24 + hour) * 60 + minute - zone.unless(west.matches(".+"), zone * -1), real


def _number_minutes(number: Value, form: str) -> tuple[Value, Value]:
    if form == "serial":
        seconds = ((number - times.SERIAL_EPOCH) * times.DAY + 0.5).op("Floor").cast(np.int64)
        return (seconds + 60 * _EPOCH_MINUTES) // 60, number < times.SERIALS[1]
    if form not in PER_SECOND:
        return _digit_minutes(number, form)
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
