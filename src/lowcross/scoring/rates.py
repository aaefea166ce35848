"""Each slice's rate of each label, and its difference from another slice's, as an A/B test is read.

The intervals match a bootstrap over units, such as users. They come from the delta method, and hold
whether each user is in one slice or in several.
"""

from typing import Any

import numpy as np

from lowcross.pipeline.circumstances import joint_keys
from lowcross.scoring.metrics import LEAST_UNITS, interval_around

MOST_CELLS = 500_000  # pairs of a slice and a unit that are kept apart
_FEWEST_BUCKETS = 1024


class SliceRates:
    """Sums all rows by slice and unit. Where those are too many, units that hash alike count as one."""

    def __init__(self) -> None:
        self._buckets = 2**62
        self._pieces: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []
        self._room = 2 * MOST_CELLS

    def add(self, slices: np.ndarray, units: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        """Take more rows. `labels` is (rows, labels), with NaN for a blank."""
        masses = ~np.isnan(labels) * weights[:, None].astype(np.float64)
        self._pieces.append((slices, units, np.hstack([masses * np.nan_to_num(labels), masses])))
        if sum(len(piece[0]) for piece in self._pieces) > self._room:
            while (cells := self._merge()) > MOST_CELLS and self._buckets > _FEWEST_BUCKETS:
                self._buckets = min(self._buckets, MOST_CELLS) // 4
            self._room = 2 * max(cells, MOST_CELLS)

    def _merge(self) -> int:
        slices, units, sums = map(np.concatenate, zip(*self._pieces, strict=True))
        units = units % self._buckets
        _, first, cells = np.unique(joint_keys(slices, units), return_index=True, return_inverse=True)
        self._pieces = [(slices[first], units[first], np.stack([np.bincount(cells, x) for x in sums.T], 1))]
        return len(first)

    def result(self, keys: list[int], reference: int, names: list[str]) -> list[dict[str, dict[str, Any]]]:
        """For each of these slices and each label: its rate, and the difference from the `reference`'s."""
        self._merge()
        ((slices, units, sums),) = self._pieces
        distinct, units = np.unique(units, return_inverse=True)

        def rate(key: int, label: int) -> tuple[float, np.ndarray, int] | None:
            """The rate, each unit's influence on it, and how many units the slice has."""
            cells = (slices == key) & (sums[:, len(names) + label] > 0)
            outcomes, masses = sums[cells, label], sums[cells, len(names) + label]
            if not cells.any():
                return None
            mean = outcomes.sum() / masses.sum()
            influence = np.bincount(units[cells], (outcomes - mean * masses) / masses.sum(), len(distinct))
            return float(mean), influence, len(masses)

        results: list[dict[str, dict[str, Any]]] = [{} for _ in keys]
        for label, name in enumerate(names):
            theirs = rate(reference, label)
            for key, result in zip(keys, results, strict=True):
                if ours := rate(key, label):
                    result[name] = {"rate": ours[0], "interval": _interval(*ours)}
                    if theirs and key != reference:
                        difference = ours[0] - theirs[0]
                        bounds = _interval(difference, ours[1] - theirs[1], min(ours[2], theirs[2]))
                        result[name] |= {"difference": difference, "difference_interval": bounds}
        return results


def _interval(value: float, influence: np.ndarray, units: int) -> list[float] | None:
    """A 95% interval, unless the units are too few to trust one."""
    return interval_around(value, influence, units) if units >= LEAST_UNITS else None
