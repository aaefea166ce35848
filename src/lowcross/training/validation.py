"""Scores and measures the encoded rows of a store."""

from typing import Any

import numpy as np

from lowcross.arrays import Arrays
from lowcross.dataset.store import Store
from lowcross.features.label import Labels
from lowcross.features.outputs import sigmoid
from lowcross.model.report import Metrics
from lowcross.model.scorer import Scorer
from lowcross.pipeline.pipeline import Pipeline
from lowcross.progress import Progress
from lowcross.schema.settings import BaseSettings
from lowcross.scoring.measurement import Measurement
from lowcross.scoring.metrics import Scored, fit_calibration
from lowcross.scoring.moments import logits_at_one_moment
from lowcross.training.history import Record


def store_logits(
    scorer: Scorer, store: Store, rows: np.ndarray, rank: int = 0, ranks: int = 1, alone: bool = False
) -> np.ndarray:
    """The logits that the loss sees: with any position's terms, and not yet corrected for sampling.

    Other ranks' rows stay at zero.
    """
    logits = np.zeros((len(rows), len(scorer.labels)), np.float32)
    ours = np.array_split(np.arange(len(rows)), ranks)[rank]
    for start in range(0, len(ours), store.block_rows):
        places = ours[start : start + store.block_rows]
        codes, values = (store.take(name, rows[places]) for name in ("codes", "values"))
        if alone:
            values[:, scorer.encoder.layout.comparison_columns] = 0
        logits[places] = scorer.sampled_logits(codes, values)
        if scorer.labels.positions:
            logits[places] += scorer.position_terms(store.take("positions", rows[places]))
    return logits


def loss_rows(
    labels: Labels, store: Store, rows: np.ndarray, logits: np.ndarray, negative_rate: float
) -> list[Scored]:
    """For each label, the rows as its loss takes them."""
    shares, masses = labels.targets(store.take("labels", rows), negative_rate)
    masses *= store.take("weights", rows)[:, None]
    return [Scored(*columns) for columns in zip(logits.T, shares.T, masses.T, strict=True)]


def alone_shifts(scorer: Scorer, store: Store, rows: np.ndarray) -> list[float]:
    """For each label, the shift that calibrates these rows' logits when each is scored alone."""
    by_label = loss_rows(scorer.labels, store, rows, store_logits(scorer, store, rows, alone=True), 1.0)
    shifts = []
    for scored in by_label:
        shift = 0.0
        for _ in range(8 * bool(scored.weights.any())):
            scores = sigmoid(scored.logits + shift)
            errors, spread = (
                scored.weights @ (scored.labels - scores),
                scored.weights @ (scores * (1 - scores)),
            )
            shift += float(np.clip(errors / (spread + scored.weights.max()), -1, 1))
        shifts.append(shift)
    return shifts


def judge(
    labels: Labels, by_label: list[Scored], balance: list[float], settings: BaseSettings[Any], warm: bool
) -> Record:
    """Calibrate each label on the validation rows, and measure it there. A `warm` model is near already."""
    records, total = {}, 0.0
    for index, (name, rows) in enumerate(zip(labels.columns, by_label, strict=True)):
        records[name] = {"auc": None, "logloss": 0.0, "slope": 1.0, "shift": 0.0}
        if rows.weights.any():
            slope, shift = fit_calibration(rows, 0.01 if warm else 0.1)
            rows = rows.calibrated(slope, shift)
            total += balance[index] * rows.logloss()[0] * float(rows.weights.mean())
            rows = rows.unsampled(1.0 if index else settings.negative_rate)
            records[name] = {
                "auc": rows.auc()[0],
                "logloss": rows.logloss()[0],
                "slope": slope,
                "shift": shift,
            }
    record: Record = records[labels.columns[labels.index(settings.focus)]]
    return record if len(labels) == 1 else record | {"balanced_loss": total, "labels": records}


def evaluate_store(pipeline: Pipeline, scorer: Scorer, store: Store, progress: Progress) -> Metrics | None:
    """The metrics of all rows, or None if there are none."""
    measurement = Measurement(pipeline, scorer, scorer.settings.negative_rate)
    progress.start("Measuring", len(store))
    for block in store.blocks():
        rows = {name: array[block] for name, array in store.arrays.items() if name != "live_keys"}
        codes, values = rows.pop("codes"), rows.pop("values")
        measurement.add(scorer.logits(codes, values), values, places=np.r_[block], **rows)
        progress.advance(len(codes))

    def rescore(sample: Arrays, lists: np.ndarray) -> np.ndarray:
        return logits_at_one_moment(pipeline, scorer, store.arrays, sample["places"], lists, sample["times"])

    def unknown(sample: Arrays, _: np.ndarray) -> np.ndarray:
        """The earlier model's rows are not kept, so it cannot score them again."""
        return np.full_like(sample["baseline"], np.nan)

    metrics = measurement.result(rescore, unknown) if pipeline.live else measurement.result()
    store.release()
    return metrics
