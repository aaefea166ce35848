"""Tells drift from values that rows merely share, as one user's candidates share that user's.

However many rows repeat it, one user's odd or unknown value is one case, and says nothing of a column.
"""

import math
from collections.abc import Iterable, Sequence
from functools import cache

import numpy as np
import pyarrow as pa

from lowcross.features.entities import user_and_item
from lowcross.features.index import id_keys
from lowcross.pipeline.pipeline import Pipeline
from lowcross.tables.chunk import Chunk

_FEW = 10  # Fewer users or items than this are single cases.
_NARROW = 20  # Rows that agree on one of this many combinations of values are taken for one request's.


def shared_columns(pipeline: Pipeline, chunks: Sequence[Chunk], suspects: Iterable[str]) -> set[str]:
    """Those of the suspects that have no more values in these rows than the rows have users, or items."""

    @cache
    def values(name: str) -> set[int | str]:
        return {value for chunk in chunks if name in chunk.columns for value in _distinct(chunk[name])}

    suspects, live = set(suspects), pipeline.live
    ids = [*user_and_item(chunks[0].columns), *pipeline.request, *([live.user, live.item] if live else [])]
    owners = {
        name: len(values(name))
        for name in chunks[0].columns
        if name in ids and values(name) != {0} and len(values(name)) < _FEW
    }
    if not owners:  # The model may read no id. Then its other columns show whether the rows are one user's.
        choices = [
            max(len(item.knots), len(pipeline.encoder.vocabulary(item).values) if item.slots else 0)
            for name, feature in pipeline.encoder.features.items()
            if feature.role in ("categorical", "numeric") and name not in suspects
            for item in feature.fields
            if len(values(name)) == 1 and values(name) != {0}
        ]
        if math.prod(choices) < _NARROW:
            return set()
    # A side table's columns belong to its key, so they are not shared where that varies.
    keys = {name: table.key for table in pipeline.tables for name in table.columns}
    most = max(owners.values(), default=1)
    return {name for name in suspects if max(len(values(name)), len(values(keys.get(name, name)))) <= most}


def _distinct(cells: pa.Array) -> Iterable[int | str]:
    """A stand-in for each distinct cell, which is 0 for a blank."""
    if pa.types.is_nested(cells.type):
        return set(map(str, cells.to_pylist()))
    return list(np.unique(id_keys(cells)).tolist())
