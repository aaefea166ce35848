"""Takes the sample of training rows from which roles, scales and pairs of fields are chosen."""

from typing import Any

import numpy as np

from lowcross.dataset.click_log import ClickLog, LabelledBatch
from lowcross.errors import InputError
from lowcross.tables.chunk import concatenate

SAMPLE_ROWS, SAMPLE_CELLS = 50_000, 4_000_000


def sample_rows(log: ClickLog, names: list[str]) -> LabelledBatch:
    """Training rows taken at random from the whole log, in their order. Fewer are taken of more columns."""
    if not names:
        raise InputError(f"{log.name} has no column to learn from. Check its separator and --drop.")
    chance = min(SAMPLE_ROWS, max(SAMPLE_CELLS // len(names), 1000)) / log.training_rows
    random, pieces = np.random.default_rng(0), []
    for batch in log.batches(log.pipeline, names, "Sampling columns", only_training=True):
        drawn = batch.trains
        drawn[drawn] = random.random(drawn.sum()) < chance
        pieces.append(log.pipeline.complete(batch.select(drawn), names))
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(piece, name) for piece in pieces])
        for name, value in vars(pieces[0]).items()
        if isinstance(value, np.ndarray)
    }
    return LabelledBatch(concatenate([piece.chunk for piece in pieces], names, log.name), **arrays)
