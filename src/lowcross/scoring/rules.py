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

MOST_ROWS = 200_000  # that the rules are measured on
WINDOWS = {600: "10 minutes", 3600: "hour", 21600: "6 hours", 86400: "day", 604800: "week"}  # by seconds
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

    def measure(self, rows: Scored, facts: Arrays, model: dict[str, Any]) -> list[dict[str, Any]]:
        """Each rule's AUCs, the best first. That one also has the model's difference from it.

        Of many rows, a sample of whole groups tells how far each rule lies from the `model`'s own metrics.
        """
        keys = [key for key in ("auc", "group_auc") if model.get(key) is not None]
        deciding = keys[-1] if model.get("within") == "requests" else "auc"
        units = np.arange(len(rows.labels)) if rows.groups is None else numbered(rows.groups)
        chosen = np.random.default_rng(0).random(units.max() + 1)[units] < MOST_ROWS / len(units)
        sample, measured = rows.select(chosen), []
        if not sample.weights.any():  # A few huge groups leave no sample.
            return []
        ours = model if chosen.all() else {key: getattr(sample, key)()[0] for key in keys}
        if any(ours[key] is None for key in keys):
            return []
        for rule, scores in self._scores(rows, facts, chosen):
            ranked = replace(sample, logits=scores, ranks=None)
            # Within an item, its recent clicks would be the group's own labels.
            knows_labels = "window" in rule and np.array_equal(facts["items"], facts.get("groups", ()))
            for key in ["auc"] if knows_labels and deciding == "auc" else keys:
                rule[key] = getattr(ranked, key)()[0] + (model[key] - ours[key])
            measured.append((rule, ranked))
        measured.sort(key=lambda pair: -pair[0][deciding])
        for rule, ranked in measured[:1]:
            rule |= differences(sample, ranked, [deciding])
        return [rule for rule, _ in measured]

    def _scores(
        self, rows: Scored, facts: Arrays, chosen: np.ndarray
    ) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        """Each rule, with its scores for the chosen rows."""
        if "table" in facts:
            yield {"rule": "click_rate", "column": self._table_column}, facts["table"][chosen]
        if "items" in facts and "times" in facts and np.isfinite(facts["times"]).any():
            base_rate = rows.mean(rows.labels)
            known = facts["table"][chosen] if self._table_column == self._item else np.zeros(chosen.sum())
            usual = sigmoid(known + np.log(base_rate / (1 - base_rate)))
            if recent := _recent(rows, facts, chosen, usual, self._delay):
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
    rows: Scored, facts: Arrays, chosen: np.ndarray, usual: np.ndarray, delay: float
) -> tuple[int, np.ndarray, np.ndarray] | None:
    """The window that predicts the chosen rows best, and their items' click rates and clicks within it.

    A row knows all rows that are more than `delay` older. Its rate starts from the `usual` one.
    """
    times = np.nan_to_num(facts["times"], nan=np.nanmax(facts["times"]))  # No row knows one without a time.
    if (span := np.ptp(times)) <= delay:
        return None
    starts = numbered(facts["items"]) * (span + 1)  # On one axis, each item has a stretch of its own.
    moments = starts + (times - times.min())
    order, weights = np.argsort(moments), rows.weights / rows.weights[rows.labels > 0].mean(dtype=np.float64)
    totals = [np.r_[0, np.cumsum(counted[order])] for counted in (weights, weights * rows.labels)]
    axis, asking = moments[order], order[chosen[order]]  # Searching is quickest in rising order.
    places = np.argsort(asking)

    def before(age: float) -> np.ndarray:
        """For each chosen row, the showings and the clicks on the axis up to so long before it."""
        ends = axis.searchsorted(np.maximum(moments[asking] - age, starts[asking]))[places]
        return np.stack([total[ends] for total in totals])

    known, base_rate, best = before(delay), rows.mean(rows.labels), (np.inf, 0, usual, usual)
    weights, labels = weights[chosen], rows.labels[chosen]
    for window in WINDOWS:
        shown, clicks = known - before(delay + window)
        for prior in np.divide(_PRIORS, min(base_rate, 1 - base_rate)):
            rates = (clicks + prior * usual) / (shown + prior)
            if (error := weights @ np.square(rates - labels)) < best[0]:
                best = (error, window, rates, clicks)
        if window >= span:
            break
    return best[1], best[2].astype(np.float32), best[3].astype(np.float32)
