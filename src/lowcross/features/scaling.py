"""Scales numbers along a piecewise-linear curve through quantiles of their training values."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

from lowcross.graph import Value
from lowcross.jit import lookup
from lowcross.schema.layout import KNOTS, Field


def fit_scale(item: Field, sampled: np.ndarray, low: float, high: float, scaling: str) -> None:
    """Give a field its knots, at quantiles of the sample, and the level that each scales to."""
    ordered = np.sort(np.concatenate([sampled, [low, high]]))
    knots = np.unique(np.quantile(ordered, np.linspace(0, 1, KNOTS), method="nearest"))
    if scaling == "minmax":
        levels = ((knots - low) / (high - low)).tolist()
    else:
        ranks = np.searchsorted(ordered, knots, "left") + np.searchsorted(ordered, knots, "right")
        levels = [NormalDist().inv_cdf(share) for share in (ranks / 2 / len(ordered)).clip(0.003, 0.997)]
    item.knots, item.levels, item.median = knots.tolist(), levels, float(np.median(ordered))


class Scaler:
    """Maps the `scaled` fields to their levels, and the `curves` to their positions among the knots."""

    def __init__(self, scaled: Sequence[Field], curves: Sequence[Field]) -> None:
        self.fields = [*scaled, *curves]
        levels = [item.levels for item in scaled] + [range(len(item.knots)) for item in curves]
        self._knots, self._levels = _padded([item.knots for item in self.fields]), _padded(levels)
        blanks = [np.interp(f.median, f.knots, level) for f, level in zip(self.fields, levels, strict=True)]
        self._blanks = np.array(blanks, np.float32)

    def fill(self, numbers: np.ndarray, sources: np.ndarray, columns: np.ndarray, values: np.ndarray) -> None:
        """Scale each of `self.fields` from its row of `numbers` into its column of `values`."""
        lookup.interpolate(numbers, sources, self._knots, self._levels, self._blanks, columns, values)

    def export(self, numbers: Value) -> Value:
        """The same in ONNX, on (rows, fields)."""
        graph, blank = numbers.graph, numbers.is_nan()
        x = (
            numbers.unless(blank, 0)
            .cast(np.float64)
            .op("Max", self._knots[:, 0])
            .op("Min", self._knots[:, -1])
        )
        knots, levels = (graph.constant(table.ravel(), np.float64) for table in (self._knots, self._levels))
        low = graph.constant(KNOTS * np.arange(len(self.fields)), np.int64)
        for power in reversed(range((KNOTS - 2).bit_length())):  # a binary search for the last knot below x
            low = low + ((low + 2**power).pick(knots) < x).cast(np.int64) * 2**power
        left, level = low.pick(knots), low.pick(levels)
        part = (x - left) / ((low + 1).pick(knots) - left)
        return (level + part * ((low + 1).pick(levels) - level)).cast(np.float32).unless(blank, self._blanks)


def _padded(rows: Sequence[Sequence[float]]) -> np.ndarray:
    """Rows of KNOTS items, each padded by repeating its last."""
    padded = [[*row, *[row[-1]] * (KNOTS - len(row))] for row in rows]
    return np.array(padded, np.float32).reshape(len(rows), KNOTS)
