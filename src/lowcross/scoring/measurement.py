"""Measures every label of a model on the same rows."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from lowcross.arrays import Arrays
from lowcross.features.label import Labels
from lowcross.features.outputs import expectations, overall_logits
from lowcross.model.report import Metrics
from lowcross.model.scorer import Scorer
from lowcross.pipeline.circumstances import item_column
from lowcross.pipeline.pipeline import Pipeline
from lowcross.scoring import metrics
from lowcross.scoring.accumulator import Histogram, RowSample
from lowcross.scoring.metrics import Scored, undo_sampling
from lowcross.scoring.moments import Rescorer, ranked_lists
from lowcross.scoring.rules import Rules
from lowcross.scoring.verdict import WORSE, against

_MOST_SLICES = 50
_SAMPLED_BY_WEIGHT = 1.5  # Non-clicks that weigh this many times as much as clicks stand for others too.


def scored_label(
    labels: Labels, index: int, logits: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> Scored:
    """One label over all rows, as the model's output gives it."""
    expected = expectations(labels, list(logits.T))[index] if labels[index].numeric else None
    return Scored(overall_logits(labels, logits, index), values[:, index], weights, None, expected)


class Measurement:
    """Each label leaves out the rows where it is blank. The `headline` gets the slices and the rules."""

    def __init__(self, pipeline: Pipeline, scorer: Scorer, negative_rate: float, headline: int = 0) -> None:
        self._scorer, self._labels, self._headline = scorer, scorer.labels, headline
        self._negative_rate = negative_rate
        item = item_column(pipeline, scorer.settings)
        self._rules = Rules(scorer.encoder, item, headline, scorer.settings.delay)
        self._sample = RowSample()
        self._histograms = defaultdict[tuple[int, bool], Histogram](Histogram)

    def add(self, logits: np.ndarray, values: np.ndarray, **rows: np.ndarray) -> None:
        """Take the logits and the encoded values of more rows.

        Args:
            rows: Their `labels`, `weights`, `places` and `circumstances`, and perhaps `positions`, `slices`
                and a `baseline`, which is as `baseline_scores` gives it, with NaN for a label that it lacks.
        """
        rows["weights"] = self.whole_weights(rows)
        rows |= {"logits": logits} | self._rules.table(values)
        self._sample.add(rows)
        for index in range(len(self._labels)):
            known = ~np.isnan(rows["labels"][:, index])
            for placed in {False, "positions" in rows}:
                self._histograms[index, placed].add(self._scored(rows, index, placed).select(known))

    def whole_weights(self, rows: Arrays) -> np.ndarray:
        """The weights under which these rows stand for the whole log."""
        return undo_sampling(rows["weights"], rows["labels"][:, 0], self._negative_rate)

    def excess_odds(self) -> float:
        """The first label's odds in the rows so far, over those that the model expects."""
        if self._labels[0].numeric:
            return 1.0
        return self._histograms[0, (0, True) in self._histograms].excess_odds()

    def result(
        self, rescore: Rescorer | None = None, rescore_baseline: Rescorer | None = None, whole: bool = True
    ) -> Metrics | None:
        """The headline label's metrics, and those of all under `labels`. None if no row has that label.

        The rescorers are for scores that follow earlier labels. They are called only if lists span time.
        `whole` is False for a log that seems to lack non-clicks, although its rate does not say so.
        """
        if not self._histograms[self._headline, False].weights.any():
            return None
        rows, within = self._sample.take(), None
        if len(rows["labels"]) and (lists := ranked_lists(rows.get("groups"), rows.get("requests"))):
            within = "requests" if lists.are_requests else "groups"
            rows |= {"lists": lists.numbers, "units": lists.units}
            if "times" in rows and lists.span_time(rows["times"], self._scorer.settings.delay):
                if rescore:
                    rows["ranks"] = rescore(rows, lists.numbers)
                if rescore_baseline and "baseline" in rows:
                    rows["baseline_ranks"] = rescore_baseline(rows, lists.numbers)
        whole = whole and self._negative_rate == 1 and not _weighted_for_sampling(rows, self._labels)
        by_label = {
            name: self._label_metrics(rows, index, within, whole)
            for index, name in enumerate(self._labels.columns)
            if self._histograms[index, False].weights.any()
        }
        name = self._labels.columns[self._headline]
        return by_label[name] if self._labels.plain else _with_labels(name, by_label)

    def _scored(self, rows: Arrays, index: int, placed: bool) -> Scored:
        """One label's rows. If `placed`, their logits have the terms that their positions add."""
        terms = self._scorer.position_terms(rows["positions"]) if placed else np.float32(0)
        scored = scored_label(self._labels, index, rows["logits"] + terms, rows["labels"], rows["weights"])
        ranks = overall_logits(self._labels, rows["ranks"] + terms, index) if "ranks" in rows else None
        return replace(scored, groups=rows.get("units"), lists=rows.get("lists"), ranks=ranks)

    def _label_metrics(self, rows: Arrays, index: int, within: str | None, whole: bool) -> Metrics:
        if not (known := ~np.isnan(rows["labels"][:, index])).all():
            rows = {name: array[known] for name, array in rows.items()}
        served = shown = self._scored(rows, index, False)
        result = self._figures(served, self._histograms[index, False], whole)
        if "positions" in rows:
            shown = self._scored(rows, index, True)
            result["with_position"] = self._figures(shown, self._histograms[index, True], whole)
        if "group_auc" in result:
            result["within"] = within
        # Comparisons are fair only where the rows were shown.
        baseline = _baseline(shown, rows, index) if shown.weights.any() else None
        if baseline:
            result |= against(shown, baseline, whole)
        if index == self._headline:
            if "slices" in rows:
                result |= _slices(shown, baseline, rows["slices"], whole)
            if result.get("auc_interval") and not self._labels[index].given:
                result["rules"] = self._rules.measure(served, rows, result)
        return result

    def _figures(self, rows: Scored, histogram: Histogram, whole: bool) -> Metrics:
        figures = metrics.measure(rows, whole) if rows.weights.any() else {}  # Huge groups leave no sample.
        if self._sample.stride == 1:
            return figures
        if rows.expected is None:
            figures = histogram.refine(figures, self._sample.stride)
        return figures | {"rows": histogram.rows, "sampled_rows": len(rows.labels)}


def _weighted_for_sampling(rows: Arrays, labels: Labels) -> bool:
    clicks, others = (rows["weights"][rows["labels"][:, 0] == side] for side in (1, 0))
    if labels[0].numeric or not len(clicks) or not len(others):
        return False
    return bool(others.mean() > _SAMPLED_BY_WEIGHT * clicks.mean())


def _baseline(ours: Scored, rows: Arrays, index: int) -> Scored | None:
    """The same rows with the baseline's scores, if it has any for this label."""
    if "baseline" not in rows or np.isnan(scores := rows["baseline"][:, index]).all():
        return None
    ranks = rows["baseline_ranks"][:, index] if "baseline_ranks" in rows else None
    return replace(ours, logits=scores, expected=None if ours.expected is None else scores, ranks=ranks)


def _slices(rows: Scored, baseline: Scored | None, slices: np.ndarray, whole: bool) -> dict[str, Any]:
    """The metrics of the largest slices, each with its key as its `value`."""
    keys, counts = np.unique(slices, return_counts=True)
    parts = []
    for key in keys[np.argsort(-counts, kind="stable")[:_MOST_SLICES]].tolist():
        if (part := rows.select(slices == key)).weights.any():
            compared = against(part, baseline.select(slices == key), whole) if baseline else {}
            parts.append({"value": key} | metrics.summary(part, whole) | compared)
    return {"slices": parts, "slices_left_out": len(keys) - len(parts)}


def _with_labels(headline: str, by_label: dict[str, Metrics]) -> Metrics:
    result = by_label[headline] | {"label": headline, "labels": by_label}
    # Only the other labels' losses count, since each further metric is a further chance of a false alarm.
    verdicts = {name: figures.get("baseline", {}).get("verdicts", {}) for name, figures in by_label.items()}
    if worse := [name for name, word in verdicts.items() if WORSE in (word.get("logloss"), word.get("mse"))]:
        result |= {"verdict": WORSE, "worse_labels": worse}
    return result
