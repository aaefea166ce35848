"""Takes the sample of training rows from which roles, scales and pairs of fields are chosen."""

import numpy as np

from lowcross.dataset.click_log import ClickLog
from lowcross.errors import InputError
from lowcross.tables.chunk import Chunk, concatenate

SAMPLE_ROWS, SAMPLE_CELLS = 50_000, 4_000_000


def sample_rows(log: ClickLog, names: list[str], width: int = 0) -> tuple[Chunk, np.ndarray]:
    """Training rows taken at random from the whole log, in their order, and their `Labels.clicks`.

    Fewer are taken of more columns.
    To get the same rows as an earlier call, give its number of columns as `width`.
    """
    if not names:
        raise InputError(f"{log.source.name} has no column to learn from. Check its separator and --drop.")
    wanted = min(SAMPLE_ROWS, max(SAMPLE_CELLS // (width or len(names)), 1000))
    chance, random = wanted / max(log.rows * log.training_share, 1), np.random.default_rng(0)
    pieces = log.read(names, "Sampling columns", only_training=True)
    found = [rows.select(random.random(len(rows.chunk)) < chance) for rows in pieces]
    if not any(len(rows.chunk) for rows in found):
        raise InputError("no rows are left to train on. Check --split.")
    sample = concatenate([rows.chunk for rows in found], names, log.source.name)
    return sample, log.labels.clicks(np.concatenate([rows.labels for rows in found]))
