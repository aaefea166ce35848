"""Gathers any number of scored rows in bounded memory: a sample of whole groups, and histograms of all."""

from typing import Any

import numpy as np

from lowcross.arrays import Arrays
from lowcross.pipeline.batch import ALONE
from lowcross.scoring import metrics
from lowcross.scoring.metrics import Scored

MOST_ROWS = 1_500_000  # that are kept whole
_BINS_A_UNIT, _REACH = 2048, 40  # the histogram's logits run from -_REACH to _REACH


class RowSample:
    """Keeps all rows or, past `MOST_ROWS`, one in `stride` of their groups, or else of their requests."""

    def __init__(self) -> None:
        self.rows, self.stride = 0, 1
        self._pieces: list[Arrays] = []

    def add(self, rows: Arrays) -> None:
        """Take more rows, which always have the same arrays."""
        keys = np.random.default_rng(self.rows).integers(2**62, size=len(rows["labels"]))
        if "groups" in rows:
            keys = rows["groups"]
        elif "requests" in rows:
            keys = np.where(rows["requests"] == ALONE, keys, rows["requests"])
        self.rows += len(keys)
        self._pieces.append(self._thinned(rows | {"sample_keys": keys}))
        while sum(len(piece["sample_keys"]) for piece in self._pieces) > MOST_ROWS:
            self.stride *= 2
            self._pieces = [self._thinned(piece) for piece in self._pieces]

    def _thinned(self, piece: Arrays) -> Arrays:
        keep = (piece["sample_keys"] + 1) % self.stride == 0  # The blank group, whose key is 0, goes first.
        return {name: array[keep] for name, array in piece.items()}

    def take(self) -> Arrays:
        """Hand over the rows that were kept."""
        pieces, self._pieces = self._pieces, []
        return {name: np.concatenate([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}


class Histogram:
    """The weights of the clicks and of the non-clicks, in fine bins of their logits."""

    def __init__(self) -> None:
        self.rows = self._clicks = 0
        self.weights = np.zeros(2 * (2 * _REACH * _BINS_A_UNIT + 1))

    def add(self, rows: Scored) -> None:
        """Take more rows."""
        bins = np.rint((rows.logits.clip(-_REACH, _REACH) + _REACH) * _BINS_A_UNIT).astype(np.int64)
        np.add.at(self.weights, 2 * bins + (rows.labels > 0), rows.weights.astype(np.float64))
        self.rows += len(bins)
        self._clicks += int((rows.labels > 0).sum())

    def _scored(self) -> Scored:
        cells = np.flatnonzero(self.weights)
        return Scored(cells // 2 / _BINS_A_UNIT - _REACH, cells % 2, self.weights[cells])

    def excess_odds(self) -> float:
        """The odds of a click over those that the scores expect, or 1 if either class is too rare to tell."""
        rows = self._scored()
        if min(self._clicks, self.rows - self._clicks) < metrics.LEAST_UNITS or len(set(rows.labels)) < 2:
            return 1.0
        rate, expected = rows.mean(rows.labels), rows.mean(rows.predictions())
        return rate / (1 - rate) * (1 - expected) / expected

    def refine(self, sampled: dict[str, Any], stride: int) -> dict[str, Any]:
        """The metrics of a sample, with the main ones taken from all rows."""
        whole = metrics.measure(self._scored())
        whole["auc_interval"] = None
        if sampled.get("auc_interval"):
            reach = float(np.ptp(sampled["auc_interval"]) / 2 / np.sqrt(stride))
            whole["auc_interval"] = [max(whole["auc"] - reach, 0.0), min(whole["auc"] + reach, 1.0)]
        return sampled | whole | {"rows": self.rows}
