"""Measures a model on labelled rows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from lowcross.errors import InputError
from lowcross.features.index import id_keys, text_keys
from lowcross.progress import Progress
from lowcross.schema.findings import announce
from lowcross.scoring.accumulator import MetricAccumulator
from lowcross.scoring.drift import Drift
from lowcross.scoring.inputs import Inputs
from lowcross.scoring.metrics import Scored, undo_sampling
from lowcross.scoring.predict import scored_chunks
from lowcross.scoring.scorer import Scorer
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
) -> dict[str, Any]:
    """The metrics of raw rows. Training's group, weight and negative rate apply unless others are given."""

    raw, inputs = source, Inputs(scorer)
    source = inputs.joined(raw)

    def column(given: str | None, trained: str | None, option: str) -> str | None:
        name = given or (trained if trained and source.has(trained) else None)
        return name and source.find(name, f" for --{option}")

    label = replace(scorer.label, weight=column(weight, scorer.label.weight, "weight"))
    group, by = column(group, scorer.settings.group, "group"), column(by, None, "by")
    source.find(label.column, ", the label")
    if isinstance(baseline, str):
        baseline = source.find(baseline, " for --baseline, and there is no such model folder")
    compared = baseline if isinstance(baseline, str) else None
    also = [name for name in (label.column, label.weight, group, by, compared) if name]
    rate = negative_rate or scorer.settings.negative_rate
    source = _replayed(inputs, raw, progress, rate, "the model")
    theirs = _Logits(baseline, raw, progress, rate) if isinstance(baseline, Scorer) else None
    accumulator, drift, blank = MetricAccumulator(), Drift(scorer.encoder), 0
    slice_names: dict[int, str] = {}
    for chunk, logits in scored_chunks(scorer, source, drift, progress, also):
        labels = label.labels(chunk)
        labelled = ~np.isnan(labels)
        chunk, labels, blank = chunk.select(labelled), labels[labelled], blank + int((~labelled).sum())
        extras = {}
        if theirs:
            extras["baseline"] = theirs.take(len(labelled))[labelled]
        elif compared:
            extras["baseline"] = _logits_in(chunk, compared)
        if by:
            values = cells.canonical(chunk.single(by))
            extras["slices"] = text_keys(values)
            if len(slice_names) < _MOST_SLICE_NAMES:
                names = values.unique()
                slice_names |= zip(
                    text_keys(names).tolist(), names.fill_null("(blank)").to_pylist(), strict=True
                )
        groups = id_keys(chunk.single(group)) if group else None
        weights = undo_sampling(label.weights(chunk), labels, rate)
        accumulator.add(Scored(logits[labelled], labels, weights, groups), **extras)
    source.report_omissions(blank)
    if (found := accumulator.measure(slice_names if by else None)) is None:
        raise InputError(f"{source.name} has no rows with a label and a weight above 0. Check the data.")
    findings = announce(inputs.findings() + drift.findings())
    return found | {"weight": label.weight, "negative_rate": rate, "findings": findings} | inputs.summary()


def _replayed(inputs: Inputs, source: Source, progress: Progress, negative_rate: float, who: str) -> Source:
    replayed = inputs.replaying(source, progress, negative_rate)
    if inputs.seen_before:
        raise InputError(
            f"{source.name} has rows as old as those that {who} learned from, so its figures would flatter"
            " it."
            " Evaluate on rows that came after the training rows."
        )
    return replayed


class _Logits:
    """Another model's logits for a source, in pieces of any size. That model has inputs of its own."""

    def __init__(self, scorer: Scorer, source: Source, progress: Progress, negative_rate: float) -> None:
        source = _replayed(Inputs(scorer), source, progress, negative_rate, "the baseline")
        self._chunks: Iterator[np.ndarray] = map(scorer.score, source.chunks(scorer.encoder.inputs))
        self._waiting = np.empty(0, np.float32)

    def take(self, rows: int) -> np.ndarray:
        """The logits of the next rows."""
        while len(self._waiting) < rows:
            self._waiting = np.concatenate([self._waiting, next(self._chunks)])
        taken, self._waiting = self._waiting[:rows], self._waiting[rows:]
        return taken


def _logits_in(chunk: Chunk, name: str) -> np.ndarray:
    remedy = "--baseline needs a probability from 0 to 1 in every row."
    scores = chunk.numbers(name, remedy)
    if len(bad := np.flatnonzero(~((scores >= 0) & (scores <= 1)))):
        raise chunk.error(name, bad[0], f"is not a probability. {remedy}")
    scores = scores.clip(1e-15, 1 - 1e-15)
    return np.asarray(np.log(scores) - np.log1p(-scores))
