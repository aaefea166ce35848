"""Recognises the ids of requests, whose rows belong together and whose values are never met again."""

import numpy as np
import pyarrow as pa

from lowcross.features.index import id_keys

_LEAST_REPEATED = 30  # values that must recur, before anything is said of a column
_LONGEST_VISIT = 3600  # seconds


def never_returns(ids: pa.Array, seconds: np.ndarray) -> bool:
    """Whether the rows of nearly every id lie within a moment, compared with the whole log."""
    keys = id_keys(ids)
    usable = (keys != 0) & np.isfinite(seconds)
    order = np.lexsort((seconds[usable], keys[usable]))
    keys, seconds = keys[usable][order], seconds[usable][order]
    _, first, counts = np.unique(keys, return_index=True, return_counts=True)
    if (counts > 1).sum() < _LEAST_REPEATED:
        return False
    lifetimes = seconds[first + counts - 1] - seconds[first]
    brief = lifetimes < min(np.ptp(seconds) / 200, _LONGEST_VISIT)
    return bool(np.average(brief, weights=counts - 1) > 0.95)
