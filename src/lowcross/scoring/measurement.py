"""Measures every label of a model on the same rows."""

from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from lowcross.features.label import Labels
from lowcross.features.outputs import expectations, overall_logits
from lowcross.scoring.accumulator import MetricAccumulator
from lowcross.scoring.metrics import Scored, undo_sampling
from lowcross.scoring.scorer import Scorer
from lowcross.tables.chunk import Chunk


def scored_label(
    labels: Labels, index: int, logits: np.ndarray, values: np.ndarray, weights: np.ndarray
) -> Scored:
    """One label over all rows, as the model's output gives it."""
    expected = expectations(labels, list(logits.T))[index] if labels[index].numeric else None
    return Scored(overall_logits(labels, logits, index), values[:, index], weights, None, expected)


def baseline_scores(scorer: Scorer, index: int, chunk: Chunk) -> np.ndarray:
    """One label's logits, or expected values, in the form in which a baseline is compared."""
    labels, logits = scorer.labels, scorer.score(chunk)
    return (
        expectations(labels, list(logits.T))[index]
        if labels[index].numeric
        else overall_logits(labels, logits, index)
    )


class Measurement:
    """The `headline` label gets the slices and the baseline.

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
        **extras: np.ndarray,
    ) -> None:
        """Take more rows. With `positions`, they are also measured with the terms that those add."""
        labels, weights = self.scorer.labels, undo_sampling(weights, values[:, 0], self.negative_rate)
        views = [(self._served, logits)]
        if positions is not None:
            views.append((self._placed, logits + self.scorer.position_terms(positions)))
        for accumulators, own in views:
            for index in range(len(labels)):
                rows, known = scored_label(labels, index, own, values, weights), ~np.isnan(values[:, index])
                more = extras if index == self.headline and accumulators is self._served else {}
                accumulators[index].add(
                    replace(rows, groups=groups).select(known),
                    **{name: array[known] for name, array in more.items()},
                )

    def result(self, slice_names: dict[int, str] | None = None) -> dict[str, Any] | None:
        """The headline label's metrics, and those of all under `labels`. None if no row has that label."""
        labels, found = self.scorer.labels, {}
        for index, accumulator in self._served.items():
            if own := accumulator.measure(slice_names if index == self.headline else None):
                found[labels.columns[index]] = own | (
                    {"with_position": self._placed[index].measure()} if self._placed else {}
                )
        if (headline := found.get(labels.columns[self.headline])) is None or labels.plain:
            return headline
        return headline | {"label": labels.columns[self.headline], "labels": found}
