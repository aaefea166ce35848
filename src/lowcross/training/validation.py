"""Scores and measures the encoded rows of a store."""

from typing import Any

import numpy as np

from lowcross.dataset.store import Store
from lowcross.progress import Progress
from lowcross.scoring.accumulator import MetricAccumulator
from lowcross.scoring.metrics import Scored
from lowcross.scoring.scorer import Scorer


def score_store(scorer: Scorer, store: Store, most: int, rank: int = 0, ranks: int = 1) -> Scored:
    """The logits of at most `most` rows, not yet corrected for sampling. Other ranks' rows stay at zero."""
    rows = store.spaced(most)
    logits = np.zeros(len(rows), np.float32)
    ours = np.array_split(np.arange(len(rows)), ranks)[rank]
    for start in range(0, len(ours), store.block_rows):
        places = ours[start : start + store.block_rows]
        logits[places] = scorer.sampled_logits(
            *(store.take(name, rows[places]) for name in ("codes", "values"))
        )
    return Scored(logits, store.take("labels", rows), store.take("weights", rows))


def evaluate_store(scorer: Scorer, store: Store, progress: Progress) -> dict[str, Any] | None:
    """The metrics of all rows, or None if there are none."""
    accumulator, groups = MetricAccumulator(), store.arrays.get("groups")
    progress.start("Measuring", len(store))
    for block in store.blocks():
        logits = scorer.sampled_logits(store["codes"][block], store["values"][block])
        rows = Scored(
            logits, store["labels"][block], store["weights"][block], None if groups is None else groups[block]
        )
        accumulator.add(rows.unsampled(scorer.settings.negative_rate))
        progress.advance(len(logits))
    return accumulator.measure()
