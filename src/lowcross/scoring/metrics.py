"""Weighted metrics of logits, and their uncertainty.

The intervals match a bootstrap over groups. They are computed in one pass, from influence functions.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from lowcross.features.outputs import sigmoid

Z95 = 1.959964
LEAST_UNITS = 20  # rows or groups, below which an interval cannot be trusted


def losses(logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each row's log loss. A label may lie between 0 and 1."""
    logits = logits.astype(np.float64)
    return np.asarray(np.log1p(np.exp(-np.abs(logits))) + logits * ((logits > 0) - labels))


def entropy(rate: float) -> float:
    """The log loss of always predicting the click rate."""
    return float(-sum(share * np.log(share) for share in (rate, 1 - rate) if share > 0))


def _runs(*ordered: np.ndarray) -> np.ndarray:
    """For rows in sorted order, the number of the run of equal keys that each belongs to."""
    changed = np.any([keys[1:] != keys[:-1] for keys in ordered], axis=0)
    return np.concatenate([[0], np.cumsum(changed)])


def numbered(keys: np.ndarray) -> np.ndarray:
    """Numbers from 0 in place of any keys. Keys that are small already stay, and so may leave gaps."""
    if keys.min(initial=0) >= 0 and keys.max(initial=0) < len(keys):
        return keys
    return np.unique(keys, return_inverse=True)[1]


def _order_within(lists: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """The order by list and then by float32 score. One sort of integers is much quicker than `lexsort`."""
    bits = scores.view(np.int32).astype(np.int64)
    return np.argsort((lists.astype(np.int64) << 32) + np.where(bits < 0, -(2**31) - bits, bits))


@dataclass(frozen=True)
class Scored:
    """Labelled rows and their logits. For a numeric label, `expected` holds the predicted values.

    Intervals take the `groups` to be independent. Metrics within groups rank the rows of each of the `lists`
    by their `ranks`. Without those, they rank each group's rows by their logits.
    """

    logits: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None
    expected: np.ndarray | None = None
    lists: np.ndarray | None = None
    ranks: np.ndarray | None = None

    def select(self, rows: np.ndarray) -> "Scored":
        """Some of the rows."""
        return replace(self, **{name: array[rows] for name, array in vars(self).items() if array is not None})

    def predictions(self) -> np.ndarray:
        """The probabilities, or the expected values."""
        return sigmoid(self.logits) if self.expected is None else self.expected

    def calibrated(self, slope: float, shift: float) -> "Scored":
        """The rows with each logit replaced by slope * logit + shift."""
        return replace(self, logits=self.logits * np.float32(slope) + np.float32(shift))

    def unsampled(self, negative_rate: float) -> "Scored":
        """The logits and weights of a whole log, from those of one that kept only some of its non-clicks."""
        weights = undo_sampling(self.weights, self.labels, negative_rate)
        return replace(self.calibrated(1, np.log(negative_rate)), weights=weights)

    def mean(self, values: np.ndarray) -> float:
        """A weighted mean over the rows."""
        return float(np.average(values, weights=self.weights.astype(np.float64)))

    def logloss(self) -> tuple[float, np.ndarray]:
        """The log loss, and each row's influence on it."""
        return self._mean_with_influence(losses(self.logits, self.labels))

    def mse(self) -> tuple[float, np.ndarray]:
        """The mean squared error, and each row's influence on it."""
        return self._mean_with_influence(np.square(self.predictions() - self.labels))

    def _mean_with_influence(self, each: np.ndarray) -> tuple[float, np.ndarray]:
        mean = self.mean(each)
        return mean, (each - mean) * self.weights / self.weights.sum(dtype=np.float64)

    def auc(self) -> tuple[float | None, np.ndarray]:
        """The AUC, or None unless there are just two classes; and each row's influence on it."""
        order = np.argsort(self.logits)
        level = np.empty(len(order), np.int64)
        level[order] = _runs(self.logits[order])
        clicks, others = (np.bincount(level, self.weights * (self.labels == side)) for side in (1, 0))
        if not clicks.sum() or not others.sum() or (self.labels % 1).any():
            return None, np.zeros(len(order))
        beaten = (np.cumsum(others) - others / 2) / others.sum()  # by a click at each level
        beating = 1 - (np.cumsum(clicks) - clicks / 2) / clicks.sum()  # a non-click at each level
        auc = float(clicks @ beaten / clicks.sum())
        influence = np.where(
            self.labels > 0, (beaten[level] - auc) / clicks.sum(), (beating[level] - auc) / others.sum()
        )
        return auc, influence * self.weights

    def _ranked(self, sign: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' order by list and score; and in that order, the number of each one's tie and list."""
        lists = self.groups if self.lists is None else self.lists
        assert lists is not None
        lists, scores = numbered(lists), self.logits if self.ranks is None else self.ranks
        scores = sign * scores.astype(np.float32)
        order = _order_within(lists, scores)
        return order, _runs(lists[order], scores[order]), _runs(lists[order])

    def group_auc(self) -> tuple[float | None, np.ndarray]:
        """The mean AUC within the lists that have both classes, and each row's influence on it."""
        if self.ranks is not None and np.isnan(self.ranks).any():
            return None, np.zeros(len(self.labels))
        order, level, group = self._ranked(1)
        rows = Scored(self.logits[order], self.labels[order], self.weights[order])
        clicks, others = (np.bincount(level, rows.weights * (rows.labels == side)) for side in (1, 0))
        owner = np.empty(len(clicks), np.int64)
        owner[level] = group
        group_clicks, group_others = np.bincount(owner, clicks), np.bincount(owner, others)
        below = np.cumsum(others) - others / 2 - (np.cumsum(group_others) - group_others)[owner]
        both = (group_clicks > 0) & (group_others > 0)
        if not both.any():
            return None, np.zeros(len(order))
        aucs = np.bincount(owner, clicks * below)[both] / (group_clicks * group_others)[both]
        weights, influence = (group_clicks + group_others)[both], np.zeros(len(order))
        mean = float(np.average(aucs, weights=weights))
        # A list's first row stands for the list.
        first_rows = order[np.flatnonzero(np.diff(group, prepend=-1))]
        influence[first_rows[both]] = (aucs - mean) * weights / weights.sum()
        return mean, influence

    def mixed_groups(self) -> int:
        """How many lists have both classes."""
        lists = self.groups if self.lists is None else self.lists
        assert lists is not None
        lists = numbered(lists)
        clicks, others = (np.bincount(lists, self.weights * (self.labels == side)) for side in (1, 0))
        return int(((clicks > 0) & (others > 0)).sum())

    def ranking(self) -> tuple[float | None, float | None]:
        """The mean NDCG and reciprocal rank of the lists that have a click.

        Ties count as if broken at random.
        """
        if self.ranks is not None and np.isnan(self.ranks).any():
            return None, None
        order, level, group = self._ranked(-1)
        labels = self.labels[order]
        ranks = np.arange(len(group)) - np.searchsorted(group, group)  # from 0, within the group
        clicks, sizes = np.bincount(group, labels), np.bincount(level)
        if not clicks.any():
            return None, None
        discounts, tied_clicks = 1 / np.log2(ranks + 2), np.bincount(level, labels)
        gains = np.bincount(group, discounts * (tied_clicks / sizes)[level])
        ideal = np.bincount(group, discounts * (ranks < clicks[group]))
        # The chance that a row holds its group's first click: no click before it, and one of those left to
        # its tie.
        left = sizes[level] - (np.arange(len(level)) - np.searchsorted(level, level))
        hits = np.minimum(tied_clicks[level] / left, 1)
        misses = np.log(np.maximum(1 - hits, 1e-20))
        before = np.cumsum(misses) - misses
        reciprocal = np.bincount(
            group, np.exp(before - before[np.searchsorted(group, group)]) * hits / (ranks + 1)
        )
        return float((gains / np.maximum(ideal, 1))[clicks > 0].mean()), float(reciprocal[clicks > 0].mean())

    def units(self) -> int:
        """How many independent groups or rows there are."""
        return (
            len(self.labels)
            if self.groups is None
            else int(np.count_nonzero(np.bincount(numbered(self.groups))))
        )

    def interval(self, value: float, influence: np.ndarray) -> list[float]:
        """A 95% interval, with groups as the independent units if there are any, and rows if not."""
        if self.groups is not None:
            influence = np.bincount(numbered(self.groups), influence)
        return interval_around(value, influence, self.units())


def interval_around(value: float, influence: np.ndarray, units: int) -> list[float]:
    """A 95% interval, from the influence of each of so many independent units on the value."""
    error = float(np.sqrt(influence @ influence * units / max(units - 1, 1)))
    return [value - Z95 * error, value + Z95 * error]


def summary(rows: Scored, whole: bool = True) -> dict[str, Any]:
    """The headline metrics. Those that need both classes are None without them.

    NDCG and MRR are None unless the log is `whole`, since a click ranks higher among fewer non-clicks.
    """
    if rows.expected is not None:
        return _numeric_summary(rows)
    (auc, influence), (logloss, _) = rows.auc(), rows.logloss()
    rate, score = rows.mean(rows.labels), rows.mean(sigmoid(rows.logits))
    figures: dict[str, Any] = {
        "rows": len(rows.labels),
        "auc": auc,
        "auc_interval": None if auc is None else np.clip(rows.interval(auc, influence), 0, 1).tolist(),
        "logloss": logloss,
        "base_logloss": entropy(rate),
        "normalised_entropy": None if auc is None else logloss / entropy(rate),
        "click_rate": rate,
        "mean_score": score,
        "calibration": score / rate if rate else None,
    }
    if rows.groups is not None:
        figures["group_auc"], figures["groups"] = rows.group_auc()[0], rows.mixed_groups()
        figures["ndcg"], figures["mrr"] = rows.ranking() if whole else (None, None)
    return figures


def _numeric_summary(rows: Scored) -> dict[str, Any]:
    mean, predicted, (mse, _) = rows.mean(rows.labels), rows.mean(rows.predictions()), rows.mse()
    variance = rows.mean(np.square(rows.labels.astype(np.float64) - mean))
    return (
        {"rows": len(rows.labels)}
        | dict.fromkeys(["auc", "auc_interval", "logloss"])
        | {
            "mse": mse,
            "rmse": mse**0.5,
            "r2": 1 - mse / variance if variance else None,
            "mean_label": mean,
            "mean_score": predicted,
            "calibration": predicted / mean if mean else None,
        }
    )


def deciles(rows: Scored) -> list[dict[str, Any]]:
    """Tenths of the weight, from the highest scores down. Equal scores stay together."""
    _, level = np.unique(-rows.logits, return_inverse=True)
    mass = np.bincount(level, rows.weights)
    tenth = np.minimum((np.cumsum(mass) - mass / 2) / mass.sum() * 10, 9).astype(int)[level]
    weight, score, clicks = (
        np.bincount(tenth, rows.weights * x, 10) for x in (1, rows.predictions(), rows.labels)
    )
    rate = clicks.sum() / weight.sum()
    return [
        {
            "decile": int(index) + 1,
            "share": float(weight[index] / weight.sum()),
            "mean_score": float(score[index] / weight[index]),
            "click_rate": float(clicks[index] / weight[index]),
            "lift": float(clicks[index] / weight[index] / rate) if rate else None,
        }
        for index in np.flatnonzero(weight)
    ]


def measure(rows: Scored, whole: bool = True) -> dict[str, Any]:
    """The headline metrics, the top tenth's lift, and calibration by decile."""
    table = deciles(rows)
    return summary(rows, whole) | {"lift": table[0]["lift"], "deciles": table}


def undo_sampling(weights: np.ndarray, labels: np.ndarray, negative_rate: float) -> np.ndarray:
    """Weights under which a log with sampled non-clicks stands for the whole log."""
    return np.where(labels != 0, weights, weights.astype(np.float64) / negative_rate)


def fit_calibration(rows: Scored, deviation: float = 0.1) -> tuple[float, float]:
    """The slope and shift that best calibrate the logits, drawn towards 1 and 0 when rows are few.

    `deviation` is how far either is expected to lie from there.
    """
    logits = rows.logits.astype(np.float64)
    weights = rows.weights / rows.weights[rows.weights > 0].mean(dtype=np.float64)
    centre = rows.mean(logits)
    design = np.stack([logits - centre, np.ones_like(logits)])
    prior, change = np.eye(2) / deviation**2, np.zeros(2)

    def cost(change: np.ndarray) -> float:
        return float(weights @ losses(logits + change @ design, rows.labels) + change @ prior @ change / 2)

    for _ in range(20):
        scores = sigmoid(logits + change @ design)
        gradient = design @ (weights * (scores - rows.labels)) + prior @ change
        step = np.linalg.solve((design * (weights * scores * (1 - scores))) @ design.T + prior, gradient)
        while np.abs(step).max() > 0.1 and cost(change - step) > cost(change):
            step /= 2
        change -= step
        if np.abs(step).max() < 1e-4:
            break
    change[0] = max(change[0], -0.99)  # never turn the ranking round
    return float(1 + change[0]), float(change[1] - change[0] * centre)
