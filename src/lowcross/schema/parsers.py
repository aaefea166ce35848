"""Readers for a setting's value. Each takes a flag's text, or the value as Python or TOML gives it."""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Real
from typing import Any, Literal

from lowcross.zones import zone_name

Parser = Callable[[Any], Any]


def number(low: float, high: float = math.inf, *, whole: bool = False, strict: str = "") -> Parser:
    """A number from `low` to `high`. `strict` names the bounds that are left out: "low" or "high"."""
    bounds = f"above {low:,}" if strict == "low" else f"of at least {low:,}"
    if high < math.inf:
        bounds += f" and {'below' if strict == 'high' else 'at most'} {high:,}"

    def parse(value: Any) -> float:
        try:
            amount = (
                float(value) if isinstance(value, str | Real) and not isinstance(value, bool) else math.nan
            )
        except ValueError:
            amount = math.nan
        excluded = {"low": low, "high": high}.get(strict)
        if (
            not (math.isfinite(amount) and low <= amount <= high)
            or amount == excluded
            or (whole and amount % 1)
        ):
            raise ValueError(f"a {'whole ' if whole else ''}number {bounds}")
        return int(amount) if whole else amount

    return parse


def count(low: int, high: float = math.inf) -> Parser:
    """A whole number from `low` to `high`."""
    return number(low, high, whole=True)


class Choice:
    """One of some words, or else whatever another parser takes."""

    def __init__(self, *words: str, otherwise: Parser | None = None) -> None:
        self.words, self.otherwise = words, otherwise

    def __call__(self, value: Any) -> Any:
        if isinstance(value, str) and value.lower() in self.words:
            return value.lower()
        if self.otherwise is None:
            raise ValueError(f"one of {', '.join(self.words)}")
        try:
            return self.otherwise(value)
        except ValueError as error:
            raise ValueError(f"{', '.join(self.words)} or {error}") from None


def switch(value: Any) -> bool:
    """True or false."""
    if value not in (True, False):
        raise ValueError("true or false")
    return bool(value)


def text(value: Any) -> str:
    """A name or a single value."""
    if not isinstance(value, str | Real) or value == "":
        raise ValueError("a name or a single value")
    return str(value)


def name_or_off(value: Any) -> str | Literal[False]:
    """A name, or False for none."""
    return False if value is False else text(value)


def items(each: Parser) -> Parser:
    """A list, or text with commas between the items."""

    def parse(value: Any) -> tuple[Any, ...]:
        if isinstance(value, str):
            value = [part.strip() for part in value.split(",") if part.strip()]
        try:
            return tuple(map(each, value if isinstance(value, Iterable) else [value]))
        except ValueError as error:
            raise ValueError(f"a list with commas between the items, each {error}") from None

    return parse


def pairs(value: Any) -> tuple[str, ...]:
    """Items of the form a=b, or a mapping."""
    written = items(text)([f"{a}={b}" for a, b in value.items()] if isinstance(value, Mapping) else value)
    if not all(re.fullmatch("[^=]+=[^=]+", item) for item in written):
        raise ValueError("pairs of columns such as history=item_id")
    return written


def names(value: Any) -> str:
    """One name or a list of them, kept as text until the columns are known, since a name may hold a comma."""
    return text(
        ",".join(map(text, value)) if isinstance(value, Iterable) and not isinstance(value, str) else value
    )


def weighted(value: Any) -> tuple[str, ...]:
    """Items of the form name=number, or a mapping."""
    try:
        written = pairs(value)
        for item in written:
            number(-1e30)(item.split("=")[1])
    except ValueError:
        raise ValueError("labels with their weights, such as click=1,buy=5") from None
    return written


def quantity(units: Mapping[str, float], example: str, least: float = 1e-9) -> Parser:
    """A positive number with an optional unit, as a multiple of the smallest unit."""

    def parse(value: Any) -> float:
        match = re.fullmatch(r"(\d+\.?\d*) *([a-z]*)", str(value).strip().lower())
        amount = float(match[1]) * (units.get(match[2], 0) if match[2] else 1) if match else -1
        if amount < least or (match and match[2] and match[2] not in units):
            raise ValueError(f"an amount such as {example}")
        return amount

    return parse


_BYTES = {letter + "ib": 1024**power for power, letter in enumerate("kmgt", 1)}
_BYTES |= {letter + end: 1000**power for power, letter in enumerate("kmgt", 1) for end in ("", "b")}
size = quantity(_BYTES, "2GB or 500MB", least=1e6)
_SECONDS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86400, "w": 604800}
duration = quantity(_SECONDS, "30s, 10m, 1h or 1d")
delay = quantity(_SECONDS, "0s, 60s, 10m or 1h", least=0)


def zone(value: Any) -> str:
    """A time zone, in its usual spelling."""
    if not (name := zone_name(str(value).strip())):
        raise ValueError("a zone's IANA name such as Asia/Shanghai, or an offset such as +08:00")
    return name


def split(value: Any) -> str:
    """Shares or cut-off times, kept as text until the time column is known."""
    return text(",".join(map(str, value)) if isinstance(value, list | tuple) else value)
