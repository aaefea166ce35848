"""Gives the scores that a model is compared with: another model's, or those in a column."""

import numpy as np

from lowcross.errors import InputError
from lowcross.features.label import Label, Labels
from lowcross.features.seen import SeenRows, row_keys
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.batch import Batch
from lowcross.pipeline.pipeline import Events
from lowcross.scoring.measurement import baseline_scores
from lowcross.scoring.passes import score
from lowcross.tables.chunk import Chunk


def matching_labels(labels: Labels, theirs: Labels, headline: Label) -> list[int]:
    """For each of a model's labels, the place of the baseline's own, or -1. It must have the headline."""
    several = len(labels) * len(theirs) > 1
    if several:
        theirs.index(headline.column, "the baseline")

    def place(ours: Label) -> int:
        alike = (
            index
            for index, label in enumerate(theirs.items)
            if label.numeric == ours.numeric and (label.is_named(ours.column) or not several)
        )
        return next(alike, -1)

    if place(headline) < 0:
        raise InputError(
            f"only one of the two models takes {headline.column!r} for a number, so they cannot be compared."
        )
    return list(map(place, labels.items))


class ModelBaseline:
    """Scores raw batches with another model, which has a pipeline of its own.

    Args:
        places: From `matching_labels`.
        also: Its label and its position, if the rows have them.
    """

    def __init__(self, model: TrainedModel, events: Events, places: list[int], also: list[str]) -> None:
        self._model, self._events, self._places, self._also = model, events, places, also
        self._given = SeenRows()

    def scores(self, raw: Batch) -> np.ndarray:
        """As `baseline_scores` gives them, for the labels of the model that it is compared with."""
        model = self._model
        _, batch, encoded, logits = score(model, raw, self._events, self._also)
        self._given.add(
            row_keys(model.pipeline.encoder, batch.chunk, encoded.numbers, model.labels.read(batch.chunk))
        )
        scores = baseline_scores(model.scorer, batch.chunk, logits)
        return np.pad(scores, ((0, 0), (0, 1)), constant_values=np.nan)[:, self._places]

    def learned_share(self) -> float:
        """The share of the rows so far that it learned from."""
        return self._model.seen.learned_share(self._given)


def column_scores(chunk: Chunk, name: str, label: Label) -> np.ndarray:
    """A column of probabilities as logits, or a column of expected values."""
    remedy = f"--baseline needs {'a number' if label.numeric else 'a probability from 0 to 1'} in every row."
    scores = chunk.numbers(name, remedy)
    if len(bad := np.flatnonzero(~(np.isfinite(scores) if label.numeric else (scores >= 0) & (scores <= 1)))):
        raise chunk.error(name, bad[0], f"is not a {'number' if label.numeric else 'probability'}. {remedy}")
    if label.numeric:
        return scores
    scores = scores.clip(1e-15, 1 - 1e-15)
    return np.asarray(np.log(scores) - np.log1p(-scores))
