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
# How logs write that they do not know a position.
_PLACEHOLDER = (
    r"(?i)^[(<\[]?(not[ _]?(set|provided|available|applicable)|un(known|set|defined|specified)|missing|nil"
    r"|-+\d*|未知)[)>\]]?$"
)
_LARGEST = [*(10**digits - 1 for digits in range(2, 10)), *(2**bits - 1 for bits in (8, 15, 16, 31, 32, 63))]


@dataclass(frozen=True)
class Positions:
    """Rising numbers, of which each stands for those up to the next, or else names from the most frequent."""

    column: str
    values: list[Any]
    terms: list[float] = field(default_factory=list)  # a first estimate for each code, made before training
    sentinels: list[float] = field(default_factory=list)  # large numbers that stand for an unknown position

    @classmethod
    def fit(cls, column: str, sample: pa.Array) -> "Positions":
        """Rare numbers join their neighbours, since a few rows cannot tell what a position does."""
        written = cells.canonical(sample).drop_null()
        written = written.filter(pc.invert(pc.match_substring_regex(written, _PLACEHOLDER)))
        numbers, bad = cells.numbers(written, decimal_comma=True)
        sentinels: list[float] = []
        # A few words among numbers are unknown positions too, in whatever language.
        if len(bad) > len(written) * (0.5 if len(written.take(bad).unique()) <= 3 else 0.1):
            names, counts = pc.value_counts(written).flatten()
            values = names.take(np.argsort(-counts.to_numpy(), kind="stable")[:_MOST]).to_pylist()
        else:
            ordered = _without_rare_zeros(np.sort(numbers[numbers >= 0]))
            largest = ordered[np.isfinite(ordered) & ~np.isin(ordered, _LARGEST)].max(initial=0)
            sentinels = [
                number for number in map(float, _LARGEST) if number > 2 * largest and number in ordered
            ]
            ordered = ordered[np.isfinite(ordered) & ~np.isin(ordered, sentinels)]
            values = np.unique(ordered[:: len(ordered) // _MOST + 1]).tolist()
        if len(values) < 2:
            raise InputError(f"--position {column!r} has hardly more than one value. Leave it out.")
        return cls(column, values, sentinels=sentinels)

    def __len__(self) -> int:
        """How many codes there are."""
        return len(self.values) + 1

    def codes(self, chunk: Chunk) -> np.ndarray:
        """Each row's code."""
        if isinstance(self.values[0], str):
            places = pc.index_in(cells.canonical(chunk.single(self.column)), pa.array(self.values))
            return np.asarray(places.fill_null(-1).to_numpy() + 1, np.int32)
        numbers, _ = cells.numbers(chunk.single(self.column), decimal_comma=True)
        places = np.searchsorted(self.values, numbers, "right")  # It is 0 below the first position.
        return np.where(np.isnan(numbers) | np.isin(numbers, self.sentinels), 0, places).astype(np.int32)


def _without_rare_zeros(ordered: np.ndarray) -> np.ndarray:
    """Every list has a first position. So if 0 is clearly rarer than the next few, counting starts at 1."""
    positions, counts = np.unique(ordered, return_counts=True)
    if len(positions) < 3 or positions[0] != 0:
        return ordered
    usual = counts[1:4].mean()
    return ordered[counts[0] :] if counts[0] < min(0.75 * usual, usual - 3 * np.sqrt(usual)) else ordered
