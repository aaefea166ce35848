"""Gives the scores that a model is compared with: another model's, or those in a column."""

import numpy as np

from lowcross.arrays import Arrays
from lowcross.errors import InputError
from lowcross.features.label import Label, Labels
from lowcross.features.outputs import expectations, overall_logits
from lowcross.features.seen import SeenRows, row_keys
from lowcross.live.memory import LiveMemory
from lowcross.model.scorer import Scorer
from lowcross.model.trained import TrainedModel
from lowcross.progress import Progress
from lowcross.schema.findings import Finding, finding
from lowcross.scoring.moments import column_at_one_moment
from lowcross.scoring.passes import ScoredBatch, ScoringPass, columns_to_read
from lowcross.scoring.replayed import Replayed
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source


class ColumnBaseline:
    """A column of probabilities for the `headline` label, or of expected values if that is a number."""

    def __init__(self, column: str, labels: Labels, headline: int) -> None:
        self.column, self._labels, self._headline = column, labels, headline

    def scores(self, scored: ScoredBatch, labelled: np.ndarray) -> Arrays:
        """The `baseline` of the labelled rows."""
        chunk, numeric = scored.batch.chunk.select(labelled), self._labels[self._headline].numeric
        kind = "number" if numeric else "probability"
        remedy = f"--baseline needs a {kind}{'' if numeric else ' from 0 to 1'} in every row."
        values = chunk.numbers(self.column, remedy)
        if len(bad := np.flatnonzero(~(np.isfinite(values) if numeric else (values >= 0) & (values <= 1)))):
            raise chunk.error(self.column, bad[0], f"is not a {kind}. {remedy}")
        if not numeric:
            values = values.clip(1e-15, 1 - 1e-15)
            values = np.log(values) - np.log1p(-values)
        scores = np.full((len(chunk), len(self._labels)), np.nan)
        scores[:, self._headline] = values
        return {"baseline": scores}

    def at_one_moment(self, sample: Arrays, lists: np.ndarray) -> np.ndarray:
        """The scores by which a sample's lists would have been ranked, or NaN if that is not known."""
        scores, index = sample["baseline"].copy(), self._headline
        scores[:, index] = column_at_one_moment(
            scores[:, index], sample["labels"][:, index], lists, sample["times"]
        )
        return scores


def caught_up(
    baseline: TrainedModel, live: LiveMemory, successor: TrainedModel, newer: LiveMemory
) -> tuple[LiveMemory, list[Finding]]:
    """The events for a baseline: those of its successor, as its server would have them, if they fit it."""
    if live.state.newest >= newer.state.newest - newer.spec.usual_wait:
        return live, []
    if baseline.shares_events_with(successor):
        return newer, []
    evidence = "the baseline's live features lack events that the model has, so it is at a disadvantage."
    return live, [finding("unfair-baseline", evidence, "Give it those events with `observe`.")]


class ModelBaseline:
    """Another model, which has a pipeline of its own. Its scores are for the `labels` of the first."""

    def __init__(
        self, model: TrainedModel, live: LiveMemory | None, labels: Labels, headline: int, source: Source
    ) -> None:
        self.model, self.live, self.given = model, live, SeenRows()
        self._places = _matching_labels(labels, model.labels, labels[headline])
        self._also = [
            name for name in (model.labels.columns[0], model.settings.position) if name and source.has(name)
        ]
        self.columns = columns_to_read(model, source, self._also, replaying=True)

    def replay(self, source: Source, progress: Progress, negative_rate: float) -> None:
        """Get ready to score a spooled source, whose chunks are the same for both models."""
        self._replayed = Replayed.of(self.model, self.live, source, progress, negative_rate, "the baseline")
        scoring = ScoringPass(self.model, source.chunks(self.columns), self._replayed.events, self._also)
        self._scored = scoring.run(Progress())

    def scores(self, scored: ScoredBatch, labelled: np.ndarray) -> Arrays:
        """The `baseline` of the labelled rows and, for `at_one_moment`, any `baseline_positions`."""
        model = self.model
        batch, encoded, logits = next(self._scored)
        self.given.add(
            row_keys(model.pipeline.encoder, batch.chunk, encoded.numbers, model.labels.read(batch.chunk))
        )
        positions = _positions(model.labels, batch.chunk)
        scores = {"baseline": self._matched(logits, positions)[labelled]}
        return scores if positions is None else scores | {"baseline_positions": positions[labelled]}

    def at_one_moment(self, sample: Arrays, lists: np.ndarray) -> np.ndarray:
        """The scores by which a sample's lists would have been ranked."""
        if not self.live:
            return sample["baseline"]
        return self._matched(self._replayed.at_one_moment(sample, lists), sample.get("baseline_positions"))

    def _matched(self, logits: np.ndarray, positions: np.ndarray | None) -> np.ndarray:
        scores = _scores(self.model.scorer, logits, positions)
        return np.pad(scores, ((0, 0), (0, 1)), constant_values=np.nan)[:, self._places]


def baseline_scores(scorer: Scorer, chunk: Chunk, logits: np.ndarray) -> np.ndarray:
    """Each label's logits or expected values, (rows, labels), at the rows' positions if those are given."""
    return _scores(scorer, logits, _positions(scorer.labels, chunk))


def _positions(labels: Labels, chunk: Chunk) -> np.ndarray | None:
    return (
        labels.positions.codes(chunk)
        if labels.positions and labels.positions.column in chunk.columns
        else None
    )


def _scores(scorer: Scorer, logits: np.ndarray, positions: np.ndarray | None) -> np.ndarray:
    labels = scorer.labels
    if positions is not None:
        logits = logits + scorer.position_terms(positions)
    expected = expectations(labels, list(logits.T))
    columns = [
        expected[i] if label.numeric else overall_logits(labels, logits, i)
        for i, label in enumerate(labels.items)
    ]
    return np.stack(columns, axis=1)


def _matching_labels(labels: Labels, theirs: Labels, headline: Label) -> list[int]:
    """Each label's place among the baseline's, or -1. The baseline must have the headline."""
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
