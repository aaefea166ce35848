"""Measures every label of a model on the same rows."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from lowcross.features.label import Labels
from lowcross.features.outputs import expectations, overall_logits
from lowcross.model.scorer import Scorer
from lowcross.scoring.accumulator import MetricAccumulator
from lowcross.scoring.metrics import Scored, undo_sampling
from lowcross.scoring.verdict import WORSE
from lowcross.tables.chunk import Chunk


def scored_label(
    labels: Labels, index: int, logits: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> Scored:
    """One label over all rows, as the model's output gives it."""
    expected = expectations(labels, list(logits.T))[index] if labels[index].numeric else None
    return Scored(overall_logits(labels, logits, index), values[:, index], weights, None, expected)


def baseline_scores(scorer: Scorer, chunk: Chunk, logits: np.ndarray) -> np.ndarray:
    """Each label's logits or expected values, (rows, labels), at the rows' positions if those are given."""
    labels = scorer.labels
    if labels.positions and labels.positions.column in chunk.columns:
        logits = logits + scorer.position_terms(labels.positions.codes(chunk))
    expected = expectations(labels, list(logits.T))
    columns = [
        expected[i] if label.numeric else overall_logits(labels, logits, i)
        for i, label in enumerate(labels.items)
    ]
    return np.stack(columns, axis=1)


class Measurement:
    """The `headline` label gets the slices.

    Each label leaves out the rows where it is blank.
    """

    def __init__(self, scorer: Scorer, negative_rate: float, headline: int = 0) -> None:
        self.scorer, self.negative_rate, self.headline = scorer, negative_rate, headline
        self._served = defaultdict[int, MetricAccumulator](MetricAccumulator)
        self._placed = defaultdict[int, MetricAccumulator](MetricAccumulator)

    def add(
        self,
        logits: np.ndarray,
        values: np.ndarray,
        weights: np.ndarray,
        groups: np.ndarray | None,
        positions: np.ndarray | None,
        baseline: np.ndarray | None = None,
        slices: np.ndarray | None = None,
    ) -> None:
        """Take more rows. With `positions`, they are also measured with the terms that those add.

        `baseline` is as `baseline_scores` gives it, with NaN for a label that it lacks.
        """
        labels, weights = self.scorer.labels, undo_sampling(weights, values[:, 0], self.negative_rate)
        views = [(self._served, logits)]
        if positions is not None:
            views.append((self._placed, logits + self.scorer.position_terms(positions)))
        for accumulators, own in views:
            for index in range(len(labels)):
                rows, known = scored_label(labels, index, own, values, weights), ~np.isnan(values[:, index])
                more = {"slices": slices} if slices is not None and index == self.headline else {}
                if baseline is not None and not np.isnan(baseline[:, index]).all():
                    more["baseline"] = baseline[:, index]
                more = more if own is views[-1][1] else {}
                accumulators[index].add(
                    replace(rows, groups=groups).select(known),
                    **{name: array[known] for name, array in more.items()},
                )

    def result(self, slice_names: dict[int, str] | None = None) -> dict[str, Any] | None:
        """The headline label's metrics, and those of all under `labels`. None if no row has that label."""
        labels, found = self.scorer.labels, {}
        for index, accumulator in self._served.items():
            names = slice_names if index == self.headline else None
            own = accumulator.measure(None if self._placed else names)
            placed = self._placed and self._placed[index].measure(names)
            if own and placed:  # Comparisons are fair only where the rows were shown.
                own |= {key: placed.pop(key) for key in list(placed) if key not in own} | {
                    "with_position": placed
                }
            if own:
                found[labels.columns[index]] = own
        if (headline := found.get(labels.columns[self.headline])) is None or labels.plain:
            return headline
        result = headline | {"label": labels.columns[self.headline], "labels": found}
        # Only the other labels' losses count, since each further metric is a further chance of a false alarm.
        verdicts = {name: own.get("baseline", {}).get("verdicts", {}) for name, own in found.items()}
        if worse := [name for name, own in verdicts.items() if WORSE in (own.get("logloss"), own.get("mse"))]:
            result |= {"verdict": WORSE, "worse_labels": worse}
        return result
