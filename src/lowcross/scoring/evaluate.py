"""Measures a model on labelled rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lowcross.errors import InputError
from lowcross.features.index import id_keys, text_keys
from lowcross.features.label import Label, is_labelled
from lowcross.features.seen import SeenRows, row_keys
from lowcross.model.scorer import Scorer
from lowcross.progress import Progress
from lowcross.schema.findings import Finding, finding
from lowcross.scoring.drift import Drift
from lowcross.scoring.inputs import Inputs
from lowcross.scoring.measurement import Measurement, baseline_scores
from lowcross.scoring.predict import scored_chunks
from lowcross.scoring.verdict import BETTER, UNCLEAR
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source

_MOST_SLICE_NAMES = 100_000


def evaluate(
    scorer: Scorer,
    source: Source,
    progress: Progress,
    *,
    group: str | None = None,
    by: str | None = None,
    baseline: Scorer | str | None = None,
    weight: str | None = None,
    negative_rate: float | None = None,
    label: str | None = None,
) -> dict[str, Any]:
    """The metrics of raw rows. Training's group, weight and negative rate apply unless others are given."""

    raw, inputs = source, Inputs(scorer)
    source = inputs.joined(raw)

    def column(given: str | None, trained: str | None, option: str) -> str | None:
        name = given or (trained if trained and source.has(trained) else None)
        return name and source.find(name, f" for --{option}")

    labels = replace(scorer.labels, weight=column(weight, scorer.labels.weight, "weight"))
    headline, position = labels.index(label), column(None, scorer.settings.position, "position")
    group, by = column(group, scorer.settings.group, "group"), column(by, None, "by")
    if isinstance(baseline, str):
        baseline = source.find(baseline, " for --baseline, and there is no such model folder")
    compared = baseline if isinstance(baseline, str) else None
    also = [
        *labels.among(source, headline),
        *filter(None, [labels.weight, group, by, compared, position and scorer.settings.position]),
    ]
    rate = negative_rate or scorer.settings.negative_rate
    source = _replayed(inputs, raw, progress, rate, "the model")
    theirs = (
        _Baseline(baseline, scorer, labels[headline], raw, progress, rate)
        if isinstance(baseline, Scorer)
        else None
    )
    measurement, drift, blank = Measurement(scorer, rate, headline), Drift(scorer.encoder), 0
    slice_names: dict[int, str] = {}
    given = SeenRows()
    for chunk, encoded, logits in scored_chunks(scorer, source, drift, progress, also):
        labelled = is_labelled(outcomes := labels.read(chunk))
        given.add(row_keys(scorer.encoder, chunk, encoded.numbers, outcomes))
        chunk, outcomes, blank = chunk.select(labelled), outcomes[labelled], blank + int((~labelled).sum())
        extras = {}
        if theirs:
            extras["baseline"] = theirs.take(len(labelled))[labelled]
        elif compared:
            extras["baseline"] = np.full(outcomes.shape, np.nan)
            extras["baseline"][:, headline] = _scores_in(chunk, compared, labels[headline])
        if by:
            values = cells.canonical(chunk.single(by))
            extras["slices"] = text_keys(values)
            if len(slice_names) < _MOST_SLICE_NAMES:
                names = values.unique()
                slice_names |= zip(
                    text_keys(names).tolist(), names.fill_null("(blank)").to_pylist(), strict=True
                )
        groups = id_keys(chunk.single(group)) if group else None
        positions = labels.positions.codes(chunk) if position and labels.positions else None
        measurement.add(logits[labelled], outcomes, labels.weights(chunk), groups, positions, **extras)
    source.report_omissions(blank)
    if (found := measurement.result(slice_names if by else None)) is None:
        raise InputError(f"{source.name} has no rows with a label and a weight above 0. Check the data.")
    doubts = _learned(scorer.seen.learned_share(given), "the model")
    if (
        baseline
        and "with_position" in found
        and not (isinstance(baseline, Scorer) and baseline.labels.positions)
    ):
        evidence = "only the model allows for the rows' positions, so the baseline is at a disadvantage."
        doubts.append(finding("unfair-baseline", evidence, "Compare the two in an online test."))
    if theirs and theirs.lacks_events:
        evidence = "the baseline's live features lack events that the model has, so it is at a disadvantage."
        doubts.append(finding("unfair-baseline", evidence, "Give it those events with `observe`."))
    if doubts and found.get("verdict") == BETTER:
        found["verdict"] = UNCLEAR
    findings = doubts + (theirs.findings() if theirs else []) + inputs.findings() + drift.findings()
    return found | {"weight": labels.weight, "negative_rate": rate, "findings": findings} | inputs.summary()


def _learned(share: float, who: str) -> list[Finding]:
    if not share:
        return []
    evidence = f"{who} learned from about {share:.0%} of these rows, so these figures flatter it."
    return [finding("seen-rows", evidence, "Evaluate on rows that it has not met, such as newer ones.")]


def _replayed(inputs: Inputs, source: Source, progress: Progress, negative_rate: float, who: str) -> Source:
    replayed = inputs.replaying(source, progress, negative_rate)
    if inputs.seen_before:
        raise InputError(
            f"{source.name} has rows as old as those that {who} learned from, so its figures would flatter"
            " it."
            " Evaluate on rows that came after the training rows."
        )
    return replayed


class _Baseline:
    """Another model's scores for the model's labels, in pieces of any size.

    That model has inputs of its own.
    """

    def __init__(
        self,
        scorer: Scorer,
        model: Scorer,
        label: Label,
        source: Source,
        progress: Progress,
        negative_rate: float,
    ) -> None:
        labels = scorer.labels
        if len(labels) * len(model.labels) > 1:
            labels.index(label.column, "the baseline")
        # For each of the model's labels, the place of the baseline's own, or -1.
        self._places = [
            next(
                (
                    i
                    for i, own in enumerate(labels.items)
                    if own.numeric == ours.numeric
                    and (own.is_named(ours.column) or len(labels) * len(model.labels) == 1)
                ),
                -1,
            )
            for ours in model.labels.items
        ]
        if self._places[model.labels.items.index(label)] < 0:
            raise InputError(
                f"only one of the two models takes {label.column!r} for a number, so they cannot be compared."
            )
        self.lacks_events = False
        if (
            model.live
            and scorer.live
            and scorer.live.state.newest < model.live.state.newest - model.live.spec.patience
        ):
            if scorer.shares_events_with(model):  # Its server would have had these events too.
                scorer = replace(scorer, live=model.live)
            else:
                self.lacks_events = True
        source = _replayed(Inputs(scorer), source, progress, negative_rate, "the baseline")
        self._scorer, self._given = scorer, SeenRows()
        also = filter(source.has, [labels.columns[0], *filter(None, [scorer.settings.position])])
        self._chunks: Iterator[np.ndarray] = map(self._scores, source.chunks([*scorer.encoder.inputs, *also]))
        self._waiting = np.empty((0, len(model.labels)))

    def _scores(self, chunk: Chunk) -> np.ndarray:
        scorer = self._scorer
        self._given.add(
            row_keys(scorer.encoder, chunk, scorer.encoder.numbers(chunk), scorer.labels.read(chunk))
        )
        return np.pad(baseline_scores(scorer, chunk), ((0, 0), (0, 1)), constant_values=np.nan)[
            :, self._places
        ]

    def findings(self) -> list[Finding]:
        """Whether it had learned the rows that it has scored."""
        return _learned(self._scorer.seen.learned_share(self._given), "the baseline")

    def take(self, rows: int) -> np.ndarray:
        """The `baseline_scores` of the next rows."""
        while len(self._waiting) < rows:
            self._waiting = np.concatenate([self._waiting, next(self._chunks)])
        taken, self._waiting = self._waiting[:rows], self._waiting[rows:]
        return taken


def _scores_in(chunk: Chunk, name: str, label: Label) -> np.ndarray:
    """A column of probabilities as logits, or a column of expected values."""
    remedy = f"--baseline needs {'a number' if label.numeric else 'a probability from 0 to 1'} in every row."
    scores = chunk.numbers(name, remedy)
    if len(bad := np.flatnonzero(~(np.isfinite(scores) if label.numeric else (scores >= 0) & (scores <= 1)))):
        raise chunk.error(name, bad[0], f"is not a {'number' if label.numeric else 'probability'}. {remedy}")
    if label.numeric:
        return scores
    scores = scores.clip(1e-15, 1 - 1e-15)
    return np.asarray(np.log(scores) - np.log1p(-scores))
