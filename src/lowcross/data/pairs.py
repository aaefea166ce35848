"""Which fields, and which pairs of them, get counters."""

from itertools import combinations

import numpy as np

from lowcross.data.encoder import Encoder
from lowcross.settings import AUTO, Settings

MOST_COUNTED = 200  # fields; past that, those with the most values


def choose_counters(encoder: Encoder, settings: Settings) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The slots to count, the sizes of their vocabularies, and the pairs among them."""
    single = [item for item in encoder.embedded if item.vocabulary is not None and item.kind != "list"]
    sizes = np.array([len(encoder.vocabularies[item.vocabulary or 0].values) for item in single], np.int64)
    chosen = np.sort(np.argsort(-sizes, kind="stable")[:MOST_COUNTED])
    slots = np.array([encoder.first_slot[single[index].name] for index in chosen], np.int64)
    pairs = list(combinations(range(len(slots)), 2))
    most = (45 if len(slots) <= 10 else 0) if settings.pairs == AUTO else settings.pairs
    return slots, sizes[chosen], np.array(pairs[:most], np.int64).reshape(-1, 2)
