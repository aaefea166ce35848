"""Reads the label and the row weights."""

from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.errors import InputError, listing
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk

# Pairs that need no --positive, the click first.
_USUAL = [("1", "0"), ("1", "-1"), ("true", "false"), ("yes", "no"), ("是", "否")]


def spellings(values: pa.Array) -> pa.Array:
    """Labels in the one spelling by which they are compared."""
    return pc.utf8_ltrim(pc.utf8_lower(cells.canonical(values)), "+")


@dataclass(frozen=True)
class Label:
    """Which column is the label, which of its values is a click, and how much each row counts."""

    column: str
    positive: str
    negative: str
    weight: str | None = None

    @classmethod
    def infer(cls, column: str, seen: Collection[str], positive: str | None, weight: str | None) -> "Label":
        """Decide which value is the click, from the spellings that the label has in the data."""
        values = sorted(seen)
        if len(values) != 2:
            found = f"has only {listing(values)}" if len(values) == 1 else f"has {listing(values) or 'none'}"
            raise InputError(
                f"the label {column!r} must have two values, and {found}. Check --label, or mend those rows."
            )
        if positive is not None:
            click = spellings(pa.array([positive]))[0].as_py()
            if click not in values:
                raise InputError(f"--positive {positive!r} is not a value of {column!r}: {listing(values)}.")
        elif usual := [pair for pair in _USUAL if set(pair) == set(values)]:
            click = usual[0][0]
        else:
            raise InputError(
                f"the label {column!r} has the values {listing(values)}."
                f" Say which is a click, as in --positive {values[1]}."
            )
        return cls(column, click, values[values[0] == click], weight)

    def same_click(self, other: "Label") -> bool:
        """Whether both count the same rows as clicks."""
        ours, theirs = ((label.positive, label.negative) for label in (self, other))
        same_values = ours == theirs or {ours, theirs} <= set(_USUAL)
        return same_values and self.column.strip().casefold() == other.column.strip().casefold()

    def labels(self, chunk: Chunk) -> np.ndarray:
        """1 for a click, 0 for none and NaN for a blank. One usual pair of values stands for any other."""
        pair = tuple(spellings(pa.array([self.positive, self.negative])).to_pylist())  # format 1 saved 0e-10
        pairs = _USUAL if pair in _USUAL else [pair]
        written = spellings(chunk.single(self.column))
        clicks, others = (cells.mask(pc.is_in(written, pa.array(side))) for side in zip(*pairs, strict=True))
        if len(bad := np.flatnonzero(~clicks & ~others & cells.mask(written.is_valid()))):
            raise chunk.error(self.column, bad[0], f"is neither of the label's values, {listing(pair)}.")
        return np.where(clicks | others, clicks, np.nan).astype(np.float32)

    def clicks(self, chunk: Chunk) -> np.ndarray:
        """The labels as the live features count them, (rows, 1)."""
        return self.labels(chunk)[:, None]

    def weights(self, chunk: Chunk) -> np.ndarray:
        """Each row's weight: 1 where the chunk has no weight column."""
        if self.weight is None or self.weight not in chunk.columns:
            return np.ones(len(chunk), np.float32)
        weights = chunk.numbers(self.weight, "Give every row a weight.")
        if len(bad := np.flatnonzero(~((weights >= 0) & (weights < 1e30)))):
            raise chunk.error(self.weight, bad[0], "is not a weight. Give every row a number of 0 or more.")
        return weights.astype(np.float32)
