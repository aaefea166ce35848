"""Scores and measures the encoded rows of a store."""

from typing import Any

import numpy as np

from lowcross.dataset.store import Store
from lowcross.features.label import Labels
from lowcross.model.scorer import Scorer
from lowcross.progress import Progress
from lowcross.schema.settings import BaseSettings
from lowcross.scoring.measurement import Measurement
from lowcross.scoring.metrics import Scored, fit_calibration
from lowcross.training.history import Record


def store_logits(scorer: Scorer, store: Store, rows: np.ndarray, rank: int = 0, ranks: int = 1) -> np.ndarray:
    """The logits that the loss sees: with any position's terms, and not yet corrected for sampling.

    Other ranks' rows stay at zero.
    """
    logits = np.zeros((len(rows), len(scorer.labels)), np.float32)
    ours = np.array_split(np.arange(len(rows)), ranks)[rank]
    for start in range(0, len(ours), store.block_rows):
        places = ours[start : start + store.block_rows]
        logits[places] = scorer.sampled_logits(
            *(store.take(name, rows[places]) for name in ("codes", "values"))
        )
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


def judge(
    labels: Labels, by_label: list[Scored], balance: list[float], settings: BaseSettings[Any], warm: bool
) -> Record:
    """Calibrate each label on the validation rows, and measure it there. A `warm` model is near already."""
    found, total = {}, 0.0
    for index, (name, rows) in enumerate(zip(labels.columns, by_label, strict=True)):
        found[name] = {"auc": None, "logloss": 0.0, "slope": 1.0, "shift": 0.0}
        if rows.weights.any():
            slope, shift = fit_calibration(rows, 0.01 if warm else 0.1)
            rows = rows.calibrated(slope, shift)
            total += balance[index] * rows.logloss()[0] * float(rows.weights.mean())
            rows = rows.unsampled(1.0 if index else settings.negative_rate)
            found[name] = {"auc": rows.auc()[0], "logloss": rows.logloss()[0], "slope": slope, "shift": shift}
    record: Record = found[labels.columns[labels.index(settings.focus)]]
    return record if len(labels) == 1 else record | {"balanced_loss": total, "labels": found}


def evaluate_store(scorer: Scorer, store: Store, progress: Progress) -> dict[str, Any] | None:
    """The metrics of all rows, or None if there are none."""
    measurement = Measurement(scorer, scorer.settings.negative_rate)
    progress.start("Measuring", len(store))
    for block in store.blocks():
        arrays = {name: array[block] for name, array in store.arrays.items()}
        logits = scorer.logits(arrays["codes"], arrays["values"])
        others = (arrays.get(name) for name in ("groups", "positions", "baseline"))
        measurement.add(logits, arrays["labels"], arrays["weights"], *others)
        progress.advance(len(logits))
    return measurement.result()
