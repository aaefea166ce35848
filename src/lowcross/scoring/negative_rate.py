"""Reads from a labelled log whether it kept all of its non-clicks, for a model whose training log did not."""

from collections.abc import Sequence

import numpy as np

from lowcross.features.label import Labels
from lowcross.features.sampling import kept_share
from lowcross.model.trained import TrainedModel
from lowcross.tables.source import Source


def negative_rate_of(source: Source, models: Sequence[TrainedModel], weight: str | None = None) -> float:
    """1, or the --negative-rate of one of the models. If any has one, this reads the source's first label."""
    model, rates = models[0], {model.settings.negative_rate for model in models} - {1}
    label = model.labels[0]
    if not rates or label.numeric or not source.header.extended(model.pipeline.joined).has(label.column):
        return 1.0
    totals = np.zeros(2)
    for batch in model.pipeline.read(source, [label.column, *filter(None, [weight])]):
        clicks, weights = label.read(batch.chunk), Labels((label,), weight).weights(batch.chunk)
        totals += [weights[clicks == side].sum(dtype=np.float64) for side in (1, 0)]
    valid = model.report.valid.get("with_position", model.report.valid)
    usual = np.clip(valid["mean_score"], 1e-9, 1 - 1e-9)  # Unlike those rows' click rate, this is never 0.
    return kept_share(totals[0], totals[1], usual / (1 - usual), sorted(rates))
