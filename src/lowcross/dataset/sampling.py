"""Takes the sample of training rows from which roles, scales and pairs of fields are chosen."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lowcross.dataset.click_log import ClickLog, LabelledBatch
from lowcross.dataset.split import TRAIN, draw_requests
from lowcross.errors import InputError
from lowcross.pipeline.pipeline import Events, Pipeline
from lowcross.tables.chunk import concatenate
from lowcross.threads import streamed

SAMPLE_ROWS, SAMPLE_CELLS = 50_000, 4_000_000
_LARGEST_REQUEST = 1000


def sample_rows(
    log: ClickLog, pipeline: Pipeline, names: list[str], part: int = TRAIN, events: Events = None
) -> LabelledBatch:
    """Whole requests at random from one part of the log, in order. More columns make for fewer rows."""
    if not names:
        raise InputError(f"{log.name} has no column to learn from. Check its separator and --drop.")
    rows = log.training_rows if part == TRAIN else log.split.sizes[part]
    chance = min(SAMPLE_ROWS, max(SAMPLE_CELLS // len(names), 1000)) / max(rows, 1)

    def drawn_rows() -> Iterator[tuple[LabelledBatch, np.ndarray]]:
        random = np.random.default_rng(0)
        for batch in log.batches(pipeline, names, "Sampling columns", only_training=part == TRAIN):
            drawn = batch.parts == part
            draws, requests = random.random(drawn.sum()), batch.requests[drawn]
            if requests.any():  # One of only a few huge requests might not be drawn, so their rows go singly.
                _, places, sizes = np.unique(requests, return_inverse=True, return_counts=True)
                draws = draw_requests(requests * (sizes[places] <= _LARGEST_REQUEST), 0.25, draws)
            drawn[drawn] = draws < chance
            if drawn.any():
                yield batch, drawn

    def completed(batch: LabelledBatch, drawn: np.ndarray) -> LabelledBatch:
        chunk = (batch := batch.select(drawn)).chunk  # A coded column would hold on to the spool's memory.
        plain = {name: chunk[name] for name in chunk.columns}
        return pipeline.complete(batch.with_columns(plain), names, events)

    pieces = list(streamed(lambda pair: completed(*pair), drawn_rows()))
    arrays: dict[str, Any] = {
        name: np.concatenate([getattr(piece, name) for piece in pieces])
        for name, value in vars(pieces[0]).items()
        if isinstance(value, np.ndarray)
    }
    return LabelledBatch(concatenate([piece.chunk for piece in pieces], names, log.name), **arrays)
