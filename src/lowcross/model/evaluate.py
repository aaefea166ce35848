"""Measuring a model on labelled rows."""

from dataclasses import replace
from typing import Any

import numpy as np

from lowcross.data import cells
from lowcross.data.index import text_keys
from lowcross.data.source import Chunk, Source
from lowcross.data.store import Store
from lowcross.errors import InputError
from lowcross.model.collector import Collector
from lowcross.model.metrics import Scored, undo_sampling
from lowcross.model.predict import Scoring
from lowcross.model.scorer import Scorer
from lowcross.progress import Progress

_MOST_SLICE_NAMES = 100_000


def evaluate_store(scorer: Scorer, store: Store, progress: Progress) -> dict[str, Any] | None:
    """The metrics of encoded rows, or None if there are none."""
    collector = Collector()
    progress.start("Measuring", len(store))
    for block in store.blocks():
        labels, groups = store["labels"][block], store.arrays.get("groups")
        weights = undo_sampling(store["weights"][block], labels, scorer.settings.negative_rate)
        logits = scorer.logits(store["codes"][block], store["values"][block])
        collector.add(Scored(logits, labels, weights, None if groups is None else groups[block]))
        progress.advance(len(labels))
    return collector.measure()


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

    def column(given: str | None, trained: str | None, option: str) -> str | None:
        name = given or (trained if trained and source.has(trained) else None)
        return name and source.find(name, f" for --{option}")

    target = replace(scorer.target, weight=column(weight, scorer.target.weight, "weight"))
    group, by = column(group, scorer.settings.group, "group"), column(by, None, "by")
    source.find(target.column, ", the label")
    if isinstance(baseline, str):
        baseline = source.find(baseline, " for --baseline, and there is no such model folder")
    needed = baseline.encoder.inputs if isinstance(baseline, Scorer) else [baseline]
    scoring = Scoring(
        scorer, source, progress, [*filter(None, [target.column, target.weight, group, by, *needed])]
    )
    rate = negative_rate or scorer.settings.negative_rate
    collector, blank = Collector(), 0
    slice_names: dict[int, str] = {}
    for chunk, logits in scoring:
        labels = target.labels(chunk)
        labelled = ~np.isnan(labels)
        chunk, labels, blank = chunk.select(labelled), labels[labelled], blank + int((~labelled).sum())
        extras = {}
        if baseline is not None:
            extras["baseline"] = (
                _logits_in(chunk, baseline) if isinstance(baseline, str) else baseline.score(chunk)
            )
        if by:
            values = cells.canonical(chunk.single(by))
            extras["slices"] = text_keys(values)
            if len(slice_names) < _MOST_SLICE_NAMES:
                names = values.unique()
                slice_names |= zip(
                    text_keys(names).tolist(), names.fill_null("(blank)").to_pylist(), strict=True
                )
        groups = text_keys(cells.canonical(chunk.single(group))) if group else None
        weights = undo_sampling(target.weights(chunk), labels, rate)
        collector.add(Scored(logits[labelled], labels, weights, groups), **extras)
    source.report_omissions(blank)
    if (found := collector.measure(slice_names if by else None)) is None:
        raise InputError(f"{source.name} has no rows with a label and a weight above 0. Check the data.")
    return found | {"weight": target.weight, "negative_rate": rate, "findings": scoring.findings}


def _logits_in(chunk: Chunk, name: str) -> np.ndarray:
    remedy = "--baseline needs a probability from 0 to 1 in every row."
    scores = chunk.numbers(name, remedy)
    if len(bad := np.flatnonzero(~((scores >= 0) & (scores <= 1)))):
        raise chunk.error(name, bad[0], f"is not a probability. {remedy}")
    scores = scores.clip(1e-15, 1 - 1e-15)
    return np.asarray(np.log(scores) - np.log1p(-scores))
