"""`explain`: the effect view and the weight view, put together."""

import math
from typing import Any, NamedTuple

import numpy as np

from lowcross.analysis import weights
from lowcross.analysis.combinations import top_combinations
from lowcross.analysis.effects import rank_effects
from lowcross.dataset.store import Store
from lowcross.errors import InputError
from lowcross.live.memory import LiveMemory
from lowcross.model.scorer import Scorer
from lowcross.model.swaps import Swaps
from lowcross.model.trained import TrainedModel
from lowcross.pipeline.pipeline import Pipeline
from lowcross.progress import Progress
from lowcross.scoring.measurement import scored_label
from lowcross.scoring.metrics import undo_sampling
from lowcross.scoring.passes import ScoringPass, prepare_source
from lowcross.tables.source import Source

DESCRIBED = 10  # pairs whose combinations of values are listed
LEAST_STRONG = 0.15  # in logits; see `_is_strong`
_SAMPLE_ROWS, _SAMPLE_BYTES = 50_000, 48 << 20


class Sample(NamedTuple):
    """Encoded rows. A label is NaN where there is none."""

    codes: np.ndarray
    values: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


def _sample_size(scorer: Scorer) -> int:
    return min(max(_SAMPLE_BYTES // scorer.encoder.layout.row_bytes, 500), _SAMPLE_ROWS)


def sample_store(scorer: Scorer, store: Store) -> Sample:
    """Rows from all over a store."""
    rows = store.spaced(_sample_size(scorer) // 4)
    return Sample(*(store.take(name, rows) for name in Sample._fields))


def sample_source(model: TrainedModel, live: LiveMemory | None, source: Source, progress: Progress) -> Sample:
    """Rows taken at random from all of a source, in one pass: those with the lowest random draws."""
    labels, size, random = model.labels, _sample_size(model.scorer), np.random.default_rng(0)
    extras = [name for name in (*labels.columns, labels.weight) if name and source.has(name)]
    chunks, events = prepare_source(model, live, source, source.has(labels.columns[0]), progress, extras)
    kept: list[np.ndarray] = []
    highest = 1.0
    for batch, encoded, _ in ScoringPass(model, chunks, events, extras).run(progress):
        draws = random.random(len(batch))
        arrays = draws, *encoded[:2], labels.read(batch.chunk), labels.weights(batch.chunk)
        new = [array[draws < highest] for array in arrays]
        kept = [np.concatenate(pair) for pair in zip(kept, new, strict=True)] if kept else new
        if len(kept[0]) > 1.25 * size:
            highest = np.partition(kept[0], size)[size]
            kept = [array[kept[0] < highest] for array in kept]
    if not kept or len(kept[0]) < 2:
        raise InputError(f"{source.name} has fewer than two rows. Give a few thousand, or no data at all.")
    return Sample(*kept[1:])


def _is_strong(score: float, first: float, second: float) -> bool:
    """A network fits even a sum of two columns with some error, which grows with the columns' own scores."""
    return score >= max(LEAST_STRONG, 0.2 * math.sqrt(first * second))


def explain(
    pipeline: Pipeline,
    scorer: Scorer,
    sample: Sample | None,
    progress: Progress,
    budget: int = 400_000,
    label: int = 0,
) -> dict[str, Any]:
    """Rank the columns and their pairs: by effect on a sample of rows, or without one by weight."""
    if sample is None:
        norms = weights.block_norms(pipeline, scorer)
        if not norms and len(scorer.encoder.inputs) > 1:
            raise InputError(
                "this model has no cross layers on its columns to read. Give data to explain it on."
            )
        crosses = [
            {"fields": list(pair), "score": math.hypot(*norms[pair]), "weights": norms[pair]}
            for pair in norms
        ]
        crosses.sort(key=lambda cross: -cross["score"])  # type: ignore[operator]
        return {
            "view": "weights",
            "rows": 0,
            "fields": [],
            "crosses": crosses,
            "layers": weights.spectra(scorer),
        }
    progress.start("Explaining")
    swaps = Swaps(pipeline, scorer, scorer.labels.columns[label])
    columns, pairs = rank_effects(swaps, sample.codes, sample.values, budget, progress)
    norms = (
        weights.block_norms(pipeline, scorer, list({name for pair in pairs for name in pair}))
        if pairs
        else {}
    )
    row_weights = undo_sampling(sample.weights, sample.labels[:, 0], scorer.settings.negative_rate)
    rows = scored_label(
        scorer.labels, label, scorer.logits(sample.codes, sample.values), sample.labels, row_weights
    )
    crosses = [
        {
            "fields": list(pair),
            "score": score,
            "strong": _is_strong(score, columns[pair[0]], columns[pair[1]]),
            "weights": norms.get(pair),
        }
        | (
            top_combinations(pair, scorer.encoder, sample.codes, sample.values, rows)
            if place < DESCRIBED and scorer.encoder.features.keys() >= set(pair)
            else {}
        )
        for place, (pair, score) in enumerate(pairs.items())
    ]
    fields = [{"name": name, "score": score} for name, score in columns.items()]
    return {
        "view": "effects",
        "label": scorer.labels.columns[label],
        "numeric": scorer.labels[label].numeric,
        "rows": len(rows.logits),
        "fields": fields,
        "crosses": crosses,
        "layers": weights.spectra(scorer),
    }
