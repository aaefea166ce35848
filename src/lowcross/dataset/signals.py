"""Measures how much a column, or something worked out from several, tells of a label."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from lowcross.dataset.pairs import additive_model

TELLING_AUC = 0.96  # with which a column is taken for an outcome, whatever its name
STRONG_AUC = 0.75  # with which it is, if something else speaks against it too
_LEAST_ROWS = 30  # that a rule must rest on
_LEVELS = 32


@dataclass(frozen=True)
class Signal:
    """One value for each row: a float with NaN for a blank, or an id's key with 0 for a blank or a no."""

    values: np.ndarray

    @property
    def numeric(self) -> bool:
        return self.values.dtype.kind == "f"

    def take(self, rows: np.ndarray) -> "Signal":
        """The same for some of the rows."""
        return Signal(self.values[rows])

    @cached_property
    def filled(self) -> np.ndarray:
        """Where it is neither blank nor zero."""
        return np.asarray(np.nan_to_num(self.values) != 0)

    @cached_property
    def codes(self) -> np.ndarray:
        """Each row's value, numbered from the commonest."""
        _, places, counts = np.unique(self.values, return_inverse=True, return_counts=True)
        return np.asarray(np.argsort(np.argsort(-counts, kind="stable"))[places])

    @cached_property
    def levels(self) -> np.ndarray:
        """Each row's range of numbers, or else its value, with the rare values as one."""
        if not self.numeric or self.codes.max() <= _LEVELS:
            return self.codes.clip(max=_LEVELS)
        ordered = np.sort(self.values[np.isfinite(self.values)])
        ranges = np.searchsorted(np.unique(ordered[:: len(ordered) // _LEVELS + 1]), self.values, "right")
        return np.where(self.filled, 2 + ranges, np.isnan(self.values))

    def auc(self, outcome: np.ndarray) -> float:
        """The AUC of its levels' click rates."""
        return _rate_auc(self.levels, outcome)

    def implies(self, outcome: np.ndarray) -> bool:
        """Whether a filled cell, an empty one or a common value leaves next to no doubt of a click."""
        codes = self.codes.clip(max=_LEVELS)
        rows, clicks = np.bincount(codes)[:_LEVELS], np.bincount(codes, outcome)[:_LEVELS]
        common = clicks > 0.2 * outcome.sum()
        rows = np.append(rows[common], self.filled.sum())
        clicks = np.append(clicks[common], outcome[self.filled].sum())
        others = rows * (1 - outcome.mean())  # that are to be expected
        return bool(
            ((others >= _LEAST_ROWS / 2) & (rows >= _LEAST_ROWS) & (rows - clicks <= others / 40)).any()
        )

    def rules_out(self, outcome: np.ndarray) -> bool:
        """Whether no click has a filled cell, or none an empty one."""
        return any(
            not outcome[side].any() and side.sum() * outcome.mean() >= 2 * _LEAST_ROWS
            for side in (self.filled, ~self.filled)
        )


def tell_together(first: Signal, second: Signal, outcome: np.ndarray) -> bool:
    """Whether two columns give the label away by their difference, ratio, equality or pair of values."""
    if first.numeric and second.numeric:
        with np.errstate(all="ignore"):
            derived = [first.values - second.values, first.values / second.values]
    elif not first.numeric and not second.numeric:
        derived = [first.values == second.values]
    else:
        derived = []
    if any(signal.auc(outcome) > TELLING_AUC or signal.implies(outcome) for signal in map(Signal, derived)):
        return True
    coarse = [
        signal.levels // 3 if signal.numeric and signal.codes.max() > _LEVELS else signal.levels
        for signal in (first, second)
    ]
    return _rate_auc(coarse[0] * 2 * _LEVELS + coarse[1], outcome) > TELLING_AUC


def additive_auc(signals: list[Signal], outcome: np.ndarray) -> float:
    """The AUC on half of the rows, of a logistic regression on the levels of the other half."""
    levels, fitting = np.stack([signal.levels for signal in signals]), _halves(len(outcome)) == 0
    effects = additive_model(levels[:, fitting], outcome[fitting].astype(float), rounds=10)[1]
    logits = np.sum(
        [effect.take(row[~fitting], mode="clip") for effect, row in zip(effects, levels, strict=True)], axis=0
    )
    return _auc(logits, outcome[~fitting], ~outcome[~fitting])


def _halves(rows: int) -> np.ndarray:
    return np.random.default_rng(0).integers(2, size=rows)


def _rate_auc(levels: np.ndarray, outcome: np.ndarray) -> float:
    """Each half of the rows is scored by the click rates of the other."""
    size, base = levels.max() + 1, outcome.mean()
    cells = _halves(len(levels)) * size + levels
    clicks, others = (np.bincount(cells, side, 2 * size) for side in (outcome, ~outcome))
    prior = 1 / min(base, 1 - base)
    return _auc(np.roll((clicks + prior * base) / (clicks + others + prior), size), clicks, others)


def _auc(scores: np.ndarray, clicks: np.ndarray, others: np.ndarray) -> float:
    rank = np.unique(scores, return_inverse=True)[1]
    hits, misses = np.bincount(rank, clicks), np.bincount(rank, others)
    return float(hits @ (np.cumsum(misses) - misses / 2) / max(hits.sum() * misses.sum(), 1))
