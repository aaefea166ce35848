"""Reading dates inside an ONNX graph, which has no substring: the twin of `lowcross.data.times`."""

import numpy as np

from lowcross.data.times import PER_SECOND
from lowcross.deploy.graph import Value

_ISO = (
    r"[1-9]\d{3}-(0?[1-9]|1[0-2])-(0?[1-9]|[12]\d|3[01])"
    r"([T ]([01]?\d|2[0-3]):[0-5]\d(:\d\d([.,]\d+)?)?(Z|[+-]\d\d(:?\d\d)?)?)?"
)
_EPOCH = 719468  # days from 1 March of the year 0 to 1970. Counting from then keeps every integer positive


def _pieces(text: Value, mark: str, count: int) -> list[Value]:
    """The first pieces between marks; a missing one is empty."""
    parts = (text + mark * count).op("StringSplit", delimiter=mark)
    return [parts.columns(index) for index in range(count)]


def _integer(digits: Value) -> Value:
    return (digits.graph.constant("0", str) + digits).cast(np.int64)  # casting an empty string would throw


def _days(year: Value, month: Value, day: Value) -> Value:
    """Days since 1 March of the year 0. In years that begin in March, the leap day comes last."""
    year, month = year - (month < 3).cast(np.int64), (month + 9) % 12
    return year * 365 + year // 4 - year // 100 + year // 400 + (month * 153 + 2) // 5 + day - 1


def _month(days: Value) -> Value:
    within = days % 146097  # the calendar repeats every 400 years
    year = (within - within // 1460 + within // 36524 - within // 146096) // 365
    day = within - (year * 365 + year // 4 - year // 100)
    return ((day * 5 + 2) // 153 + 2) % 12 + 1


def _iso_minutes(text: Value) -> Value:
    date, after_t = _pieces(text, "T", 2)
    date, after_space = _pieces(date, " ", 2)
    clock, east = _pieces(_pieces(after_t + after_space, "Z", 1)[0], "+", 2)
    clock, west = _pieces(clock, "-", 2)
    hour, minute = map(_integer, _pieces(clock, ":", 2))
    first, second = map(_integer, _pieces(east + west, ":", 2))
    zone = (first * 60 + second).unless((east + west).matches(r"\d{4}"), first // 100 * 60 + first % 100)
    days = _days(*map(_integer, _pieces(date, "-", 3)))
    return (days * 24 + hour) * 60 + minute - zone.unless(west.matches(".+"), zone * -1)


def time_parts(text: Value, form: str, blank: Value) -> tuple[dict[str, Value], Value]:
    """Each of `times.PARTS`, with NaN for a blank; and the rows that hold no readable time."""
    readable = text.matches(_ISO)
    minutes = _iso_minutes(text.unless(readable.op("Not"), "1970-01-01"))
    if form in (*PER_SECOND, "yyyymmdd"):  # the column held numbers in training, so those are read too
        numeric = text.matches(r"\d{1,19}(\.\d*)?" if form in PER_SECOND else r"(19|20)\d{6}(\d\d)?")
        number = text.unless(numeric.op("Not"), "19700101").cast(np.float64)
        if form in PER_SECOND:
            counted = (number / PER_SECOND[form]).cast(np.int64) // 60 + _EPOCH * 1440
        else:
            stamp = number.unless(number < 1e8, number * 100).cast(np.int64)
            counted = (
                _days(stamp // 10**6, stamp // 10**4 % 100, stamp // 100 % 100) * 24 + stamp % 100
            ) * 60
        minutes, readable = minutes.unless(numeric, counted), readable | numeric
    days = minutes // 1440
    parts = {
        "hour": minutes // 60 % 24,
        "weekday": (days + 2) % 7,
        "month": _month(days),
        "day": days - _EPOCH,
    }
    return {name: part.cast(np.float32).unless(blank, np.nan) for name, part in parts.items()}, (
        readable | blank
    ).op("Not")
