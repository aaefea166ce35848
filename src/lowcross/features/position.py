"""Where an item was shown. Each position has a term of its own on the logit, which only training adds."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.errors import InputError
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk

REFERENCE = 1  # the code of the position that scores are for; 0 is a blank or an unknown one
_MOST = 100  # positions


@dataclass(frozen=True)
class Positions:
    """Rising numbers, of which each stands for those up to the next, or else names from the most frequent."""

    column: str
    values: list[Any]
    terms: list[float] = field(default_factory=list)  # a first estimate for each code, made before training

    @classmethod
    def fit(cls, column: str, sample: pa.Array) -> "Positions":
        """Rare numbers join their neighbours, since a few rows cannot tell what a position does."""
        numbers, bad = cells.numbers(sample)
        if len(bad):
            names, counts = pc.value_counts(cells.canonical(sample).drop_null()).flatten()
            values = names.take(np.argsort(-counts.to_numpy(), kind="stable")[:_MOST]).to_pylist()
        else:
            ordered = np.sort(numbers[np.isfinite(numbers)])
            values = np.unique(ordered[:: len(ordered) // _MOST + 1]).tolist()
        if len(values) < 2:
            raise InputError(f"--position {column!r} has hardly more than one value. Leave it out.")
        return cls(column, values)

    def __len__(self) -> int:
        """How many codes there are."""
        return len(self.values) + 1

    def codes(self, chunk: Chunk) -> np.ndarray:
        """Each row's code."""
        if isinstance(self.values[0], str):
            places = pc.index_in(cells.canonical(chunk.single(self.column)), pa.array(self.values))
            return np.asarray(places.fill_null(-1).to_numpy() + 1, np.int32)
        numbers = chunk.numbers(self.column, "--position held numbers in training.")
        places = np.searchsorted(self.values, numbers, "right").clip(min=REFERENCE)
        return np.where(np.isnan(numbers), 0, places).astype(np.int32)
