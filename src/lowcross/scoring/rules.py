"""Simple rules that a team could rank by without any model. A model has to beat these."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lowcross.arrays import Arrays
from lowcross.features.encoder import Encoder
from lowcross.features.outputs import sigmoid
from lowcross.scoring.metrics import Scored, numbered
from lowcross.scoring.verdict import differences

_WINDOWS = (600, 3600, 6 * 3600, 86400, 7 * 86400)  # in seconds
_PRIORS = (1, 10)  # how many rows of the rarer class a recent click rate starts with


class Rules:
    """A table of click rates, and where rows have items and times, the items' recent clicks and click rates.

    The table is one of the model's counters: the item's, or else the one that best predicts the label alone.
    """

    def __init__(self, encoder: Encoder, item: str | None, label: int, delay: float) -> None:
        self._item, self._delay, self._table_column = item, delay, None
        counters, layout = encoder.counters, encoder.layout
        if counters and len(counters.slots):
            names = [layout.slot_fields[slot].name for slot in counters.slots]
            counts = counters.counts[1 : len(counters.salts), 2 * label : 2 * label + 2]
            losses = _leave_one_out_losses(counts.clip(min=0), counters.base_rates[label])
            fields = np.arange(len(names)).repeat(counters.sizes)
            best = names.index(item) if item in names else np.bincount(fields, losses, len(names)).argmin()
            self._table_column = names[best]
            self._table_place = layout.counter_columns.start + best * counters.inputs + label

    def table(self, values: np.ndarray) -> Arrays:
        """From encoded rows, the `table`: their values' log-odds in training, less the base rate's."""
        return {"table": values[:, self._table_place].copy()} if self._table_column else {}

    def measure(self, rows: Scored, facts: Arrays, metric: str) -> list[dict[str, Any]]:
        """Each rule's AUCs, the best by `metric` first. That one also has the model's difference from it."""
        measured = []
        for rule, scores in self._scores(rows, facts):
            ranked = replace(rows, logits=scores, ranks=None)
            rule["auc"] = ranked.auc()[0]
            if rows.groups is not None and (
                "window" not in rule or not np.array_equal(facts["items"], facts.get("groups", ()))
            ):  # Within an item, its recent clicks would be the group's own labels.
                rule["group_auc"] = ranked.group_auc()[0]
            measured.append((rule, ranked))
        measured.sort(key=lambda pair: -(pair[0].get(metric) or 0))
        for rule, ranked in measured[:1]:
            rule |= differences(rows, ranked, [metric])
        return [rule for rule, _ in measured]

    def _scores(self, rows: Scored, facts: Arrays) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        if "table" in facts:
            yield {"rule": "click_rate", "column": self._table_column}, facts["table"]
        if "items" in facts and "times" in facts and np.isfinite(facts["times"]).all():
            base_rate = rows.mean(rows.labels)
            known = facts["table"] if self._table_column == self._item else np.zeros(len(rows.labels))
            usual = sigmoid(known + np.log(base_rate / (1 - base_rate)))
            if recent := _recent(rows, facts["items"], facts["times"], usual, self._delay):
                window, rates, clicks = recent
                yield {"rule": "recent_click_rate", "column": self._item, "window": window}, rates
                yield {"rule": "recent_clicks", "column": self._item, "window": window}, clicks


def _leave_one_out_losses(counts: np.ndarray, base_rate: float) -> np.ndarray:
    """For each value's clicks and non-clicks, their log loss under its click rate, less the base rate's."""
    shares = np.array([base_rate, 1 - base_rate])
    prior = 1 / shares.min()
    others = (counts - 1).clip(min=0)
    chances = (others + prior * shares) / (others + counts[:, ::-1] + prior)
    return np.asarray(-(counts * np.log(chances / shares)).sum(axis=1))


def _recent(
    rows: Scored, items: np.ndarray, times: np.ndarray, usual: np.ndarray, delay: float
) -> tuple[int, np.ndarray, np.ndarray] | None:
    """The window that predicts these rows best, and each row's item's click rate and clicks within it.

    A row knows the measured rows that are more than `delay` older. Its rate starts from the `usual` one.
    """
    times, span = times - times.min(), np.ptp(times)
    if span <= delay:
        return None
    starts = numbered(items) * (span + 1)  # On one axis, each item has a stretch of its own.
    order = np.argsort(starts + times)
    starts, moments, usual, labels = starts[order], (starts + times)[order], usual[order], rows.labels[order]
    weights = rows.weights[order] / rows.weights[rows.labels > 0].mean(dtype=np.float64)
    shown_before, clicks_before = (np.r_[0, np.cumsum(weights * counted)] for counted in (1, labels))
    ends = moments.searchsorted(np.maximum(moments - delay, starts))
    base_rate, best = rows.mean(rows.labels), (np.inf, 0, usual, usual)
    for window in _WINDOWS:
        begins = moments.searchsorted(np.maximum(moments - delay - window, starts))
        shown, clicks = shown_before[ends] - shown_before[begins], clicks_before[ends] - clicks_before[begins]
        for prior in np.divide(_PRIORS, min(base_rate, 1 - base_rate)):
            rates = (clicks + prior * usual) / (shown + prior)
            if (error := weights @ np.square(rates - labels)) < best[0]:
                best = (error, window, rates, clicks)
        if window >= span:
            break
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return best[1], best[2][places].astype(np.float32), best[3][places].astype(np.float32)
