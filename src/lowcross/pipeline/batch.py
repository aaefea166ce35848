"""A batch is what passes from one stage of the pipeline to the next."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np
import pyarrow as pa

from lowcross.features.comparison import ALONE
from lowcross.tables.chunk import Chunk, Taken


@dataclass(frozen=True)
class Batch:
    """Some rows, with what is known of each. Every array has one entry for each row."""

    chunk: Chunk
    places: np.ndarray  # in the whole log, from 0
    requests: np.ndarray  # a key that the rows of one request share, or ALONE
    times: np.ndarray | None = None  # in seconds, once a stage has read them
    # For each side table that was joined, by its number: the table's row, UNKNOWN_KEY or BLANK_KEY.
    matches: Mapping[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def of(cls, chunk: Chunk, request: int = ALONE) -> Self:
        """Rows that belong to no log. They stand alone, or all belong to one request."""
        return cls(chunk, np.arange(len(chunk)), np.full(len(chunk), request, np.int64))

    def __len__(self) -> int:
        return len(self.chunk)

    def with_columns(self, columns: Mapping[str, pa.Array | Taken]) -> Self:
        """The same rows with more columns, which replace any of the same names."""
        return replace(self, chunk=replace(self.chunk, columns={**self.chunk.columns, **columns}))

    def pieces(self, size: int) -> Iterator[Self]:
        """A raw batch's rows in order, at most so many at a time."""
        if 0 < len(self) <= size:
            yield self
            return
        for rows in (slice(start, start + size) for start in range(0, len(self), size)):
            chunk = self.chunk.sliced(rows)
            yield replace(self, chunk=chunk, places=self.places[rows], requests=self.requests[rows])

    def select(self, keep: np.ndarray) -> Self:
        """The rows where `keep` is true."""
        arrays = {name: value[keep] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        matches = {number: rows[keep] for number, rows in self.matches.items()}
        return replace(self, chunk=self.chunk.select(keep), matches=matches, **arrays)


AnyBatch = TypeVar("AnyBatch", bound=Batch)
