"""A column of dates or timestamps, which the model reads as their calendar parts."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np

from lowcross.errors import InputError
from lowcross.features.graph import Value
from lowcross.features.kinds.base import Column, Feature
from lowcross.features.sample import ColumnSample
from lowcross.schema.layout import Field
from lowcross.tables import calendar, cells, times
from lowcross.tables.cells import BLANK_PATTERN
from lowcross.tables.chunk import Chunk
from lowcross.tables.times import PER_SECOND

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_EPOCH_MINUTES = calendar.EPOCH * 1440
_ISO = (
    r"[1-9]\d{3}-(0?[1-9]|1[0-2])-(0?[1-9]|[12]\d|3[01])"
    r"([T ]([01]?\d|2[0-3]):[0-5]\d(:\d\d([.,]\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?)?"
)


@dataclass
class TimeFeature(Feature):
    """Its fields are the hour, the weekday, the month and the day, where each can help."""

    ROLE, NUMERIC = "time", True
    JSON_SCHEMA: ClassVar = {"type": ["string", "null"], "examples": ["2024-03-01T14:30:00Z"]}

    form: str = "ymd"  # how the cells are written; one of `times.FORMS`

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
        if (
            self.name != sample.settings.time
        ):  # Every row that is served comes after the last day of training.
            parts.append("day")
        stem = f"{self.name}."
        while any(
            other.startswith(stem) for other in sample.chunk.columns
        ):  # No field takes a column's name.
            stem += "."
        return [Field(stem + part, self.name, part) for part in parts]

    def is_quantity(self, item: Field) -> bool:
        return item.kind == "day"

    @classmethod
    def read(cls, features: Sequence[Self], chunk: Chunk) -> np.ndarray:
        return np.array([part for feature in features for part in feature._parts(chunk)], np.float32)

    def _parts(self, chunk: Chunk) -> list[np.ndarray]:
        seconds, bad = times.seconds(chunk.single(self.name), self.form)
        if len(bad):
            raise chunk.error(
                self.name, bad[0], "is not a time. Write it as 2024-03-01 14:30, or leave it blank."
            )
        blank = np.isnan(seconds)
        minutes = (np.where(blank, 0, seconds.clip(-1e18, 1e18)) // 60).astype(np.int64) + _EPOCH_MINUTES
        return [np.where(blank, np.nan, calendar.part(minutes, item.kind)) for item in self.fields]

    def value_name(self, item: Field, value: Any) -> str:
        if item.kind == "day":
            return str(np.datetime64(int(value), "D"))
        return _WEEKDAYS[int(value)] if item.kind == "weekday" else f"{item.kind} {value:g}"

    def export(self, cells: Value) -> list[Value]:
        blank, readable = cells.matches(BLANK_PATTERN), cells.matches(_ISO)
        minutes = _iso_minutes(cells.unless(~readable, "1970-01-01"))
        if self.form in (
            *PER_SECOND,
            "yyyymmdd",
        ):  # The column held numbers in training, so those are read too.
            numeric = cells.matches(
                r"\d{1,19}(\.\d*)?" if self.form in PER_SECOND else r"(19|20)\d{6}(\d\d)?"
            )
            number = cells.unless(~numeric, "19700101").cast(np.float64)
            minutes, readable = (
                minutes.unless(numeric, _numeric_minutes(number, self.form)),
                readable | numeric,
            )
        cells.graph.unreadable.append(~(readable | blank))
        parts = (calendar.part(minutes, item.kind) for item in self.fields)
        return [part.cast(np.float32).unless(blank, np.nan).expand() for part in parts]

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
    forms = times.written_forms(filled)
    if len(forms) > 1 and settings.date_order is None:
        raise InputError(
            f"column {sample.name!r} has dates such as {filled[0].as_py()!r}, in which day and month could be"
            " either way round. Pass --date-order dmy or --date-order mdy."
        )
    if forms:
        return forms[0] if len(forms) == 1 else settings.date_order
    if sample.name == settings.time or sample.named_like_time:
        numbers, bad = cells.numbers(filled)
        return None if len(bad) else times.numeric_form(numbers)
    return None


def _pieces(text: Value, mark: str, count: int) -> list[Value]:
    """The first pieces between marks, of which a missing one is empty. ONNX has no substring."""
    parts = (text + mark * count).op("StringSplit", delimiter=mark)
    return [parts.columns(index) for index in range(count)]


def _integer(digits: Value) -> Value:
    return (digits.graph.constant("0", str) + digits).cast(np.int64)  # Casting an empty string would fail.


def _iso_minutes(text: Value) -> Value:
    date, after_t = _pieces(text, "T", 2)
    date, after_space = _pieces(date, " ", 2)
    clock, east = _pieces(_pieces(after_t + after_space, "Z", 1)[0], "+", 2)
    clock, west = _pieces(clock, "-", 2)
    hour, minute = map(_integer, _pieces(clock, ":", 2))
    first, second = map(_integer, _pieces(east + west, ":", 2))
    zone = (first * 60 + second).unless((east + west).matches(r"\d{4}"), first // 100 * 60 + first % 100)
    days: Value = calendar.days(*map(_integer, _pieces(date, "-", 3)))
    return (days * 24 + hour) * 60 + minute - zone.unless(west.matches(".+"), zone * -1)


def _numeric_minutes(number: Value, form: str) -> Value:
    if form in PER_SECOND:
        return (number / PER_SECOND[form]).cast(np.int64) // 60 + _EPOCH_MINUTES
    stamp = number.unless(number < 1e8, number * 100).cast(np.int64)
    days: Value = calendar.days(stamp // 10**6, stamp // 10**4 % 100, stamp // 100 % 100)
    return (days * 24 + stamp % 100) * 60
