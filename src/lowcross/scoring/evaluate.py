"""Measures a model on labelled rows."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lowcross.errors import InputError
from lowcross.features.index import id_keys, text_keys
from lowcross.features.label import Label, is_labelled
from lowcross.features.seen import SeenRows, row_keys
from lowcross.progress import Progress
from lowcross.schema.findings import Finding, finding
from lowcross.scoring.drift import Drift
from lowcross.scoring.inputs import Inputs
from lowcross.scoring.measurement import Measurement, baseline_scores
from lowcross.scoring.predict import scored_chunks
from lowcross.scoring.scorer import Scorer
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
        _Baseline(baseline, labels[headline], raw, progress, rate) if isinstance(baseline, Scorer) else None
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
            extras["baseline"] = _scores_in(chunk, compared, labels[headline])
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
    if (learned := _learned(scorer.seen.learned_share(given))) and found.get("verdict") == BETTER:
        found["verdict"] = UNCLEAR
    findings = learned + inputs.findings() + drift.findings()
    return found | {"weight": labels.weight, "negative_rate": rate, "findings": findings} | inputs.summary()


def _learned(share: float) -> list[Finding]:
    evidence = f"the model learned from about {share:.0%} of these rows, so these figures flatter it."
    return [
        finding("seen-rows", evidence, "Evaluate on rows that it has not met, such as newer ones.")
    ] * bool(share)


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
    """Another model's scores for one label, in pieces of any size. That model has inputs of its own."""

    def __init__(
        self, scorer: Scorer, label: Label, source: Source, progress: Progress, negative_rate: float
    ) -> None:
        labels = scorer.labels
        index = labels.index(label.column, "the baseline") if len(labels) > 1 else 0
        if labels[index].numeric != label.numeric:
            raise InputError(
                f"only one of the two models takes {label.column!r} for a number, so they cannot be compared."
            )

        source = _replayed(Inputs(scorer), source, progress, negative_rate, "the baseline")
        self._chunks: Iterator[np.ndarray] = map(
            partial(baseline_scores, scorer, index), source.chunks(scorer.encoder.inputs)
        )
        self._waiting = np.empty(0, np.float32)

    def take(self, rows: int) -> np.ndarray:
        """The logits, or expected values, of the next rows."""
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
