"""The geometry of the report's charts. The template draws them as inline SVG, with text left as text."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

WIDTH, HEIGHT = 460, 270
_LEFT, _RIGHT, _TOP, _BOTTOM = 58, 14, 26, 42
HEAT_COLUMNS = 16
FULL_COLOUR = 0.75  # in logits. Colours keep this scale, so the strongest of some weak crosses stays pale.


def _ticks(values: Sequence[float]) -> list[float]:
    """Round numbers that span the values."""
    low, high = min(values), max(values)
    rough = (high - low or abs(high) / 10 or 1) / 5
    power = 10.0 ** math.floor(math.log10(rough))
    step = power * next(factor for factor in (1, 2, 5, 10) if factor * power >= rough)
    first = math.floor(low / step)
    return [step * index for index in range(first, max(math.ceil(high / step), first + 1) + 1)]


def line_chart(
    x_label: str, y_label: str, lines: Mapping[str, Sequence[tuple[Any, Any]]]
) -> dict[str, Any] | None:
    """Named lines of (x, y) points, placed in a picture of WIDTH by HEIGHT. None if there are no points."""
    lines = {name: [point for point in points if None not in point] for name, points in lines.items()}
    every = [point for points in lines.values() for point in points]
    if not every:
        return None
    xs, ys = (_ticks(values) for values in zip(*every, strict=True))

    def across(x: float) -> float:
        return round(float(np.interp(x, [xs[0], xs[-1]], [_LEFT, WIDTH - _RIGHT])), 1)

    def down(y: float) -> float:
        return round(float(np.interp(y, [ys[0], ys[-1]], [HEIGHT - _BOTTOM, _TOP])), 1)

    return {
        "size": (WIDTH, HEIGHT),
        "labels": (x_label, y_label),
        "x_ticks": [(across(x), f"{x:.6g}") for x in xs],
        "y_ticks": [(down(y), f"{y:.6g}") for y in ys],
        "lines": {name: [(across(x), down(y)) for x, y in points] for name, points in lines.items()},
    }


def heat_map(explanation: dict[str, Any]) -> dict[str, Any] | None:
    """The pairs among the columns with the strongest crosses, as a square."""
    crosses = explanation["crosses"]
    if not crosses:
        return None
    crossed = list(dict.fromkeys(name for cross in crosses for name in cross["fields"]))
    names = crossed[:HEAT_COLUMNS]
    pairs = {frozenset(cross["fields"]): cross for cross in crosses}
    return {
        "names": names,
        "rows": [[pairs.get(frozenset((a, b))) for b in names] for a in names],
        "highest": max(crosses[0]["score"], FULL_COLOUR),
        "of": max(len(explanation["fields"]), len(crossed)),
    }
