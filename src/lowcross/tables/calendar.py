"""Calendar arithmetic on integers. It works alike on NumPy arrays and on the tensors of an ONNX graph.

Days are counted from 1 March of the year 0. That keeps every integer positive, and puts each leap day
at the end of its year.
"""

from typing import Any

EPOCH = 719468  # the number of 1 January 1970


def days(year: Any, month: Any, day: Any) -> Any:
    """The number of a date."""
    year, month = year - (month * -1 + 14) // 12, (month + 9) % 12
    return year * 365 + year // 4 - year // 100 + year // 400 + (month * 153 + 2) // 5 + day - 1


def month(days: Any) -> Any:
    """The month that a day lies in, from 1 to 12."""
    within = days % 146097  # the calendar repeats every 400 years
    year = (within - within // 1460 + within // 36524 - within // 146096) // 365
    day = within - (year * 365 + year // 4 - year // 100)
    return ((day * 5 + 2) // 153 + 2) % 12 + 1


def part(minutes: Any, name: str) -> Any:
    """The hour, weekday (Monday is 0), month or day since 1970 of a time, given in minutes since day 0."""
    if name == "hour":
        return minutes // 60 % 24
    day = minutes // 1440
    if name == "weekday":
        return (day + 2) % 7
    return month(day) if name == "month" else day - EPOCH
