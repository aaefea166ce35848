"""Keeps a log's rows as they were parsed and split, so that later passes need do neither again."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa

from lowcross.files import writing
from lowcross.tables.chunk import Chunk


@dataclass(frozen=True)
class Rows:
    """Labelled rows of one part."""

    part: int
    chunk: Chunk
    labels: np.ndarray  # (rows, labels)
    times: np.ndarray | None

    def select(self, keep: np.ndarray) -> "Rows":
        """The rows where `keep` is true."""
        return Rows(
            self.part,
            self.chunk.select(keep),
            self.labels[keep],
            None if self.times is None else self.times[keep],
        )


class Spool:
    """Holds the columns of the first full reading, in a file for each chunk."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._names = folder, list[str]()
        self._chunks: list[tuple[int, Chunk]] = []  # each one's part and origin
        self.filled = False

    def has(self, names: Collection[str]) -> bool:
        """Whether these columns can be read from here."""
        return self.filled and set(names) <= set(self._names)

    def filling(self, pieces: Iterator[Rows]) -> Iterator[Rows]:
        """Yield the same rows, and keep them."""
        self._chunks.clear()
        for rows in pieces:
            self._names, times = list(rows.chunk.columns), [] if rows.times is None else [rows.times]
            columns = [*rows.chunk.columns.values(), rows.chunk.rows, *rows.labels.T, *times]
            batch = pa.record_batch(
                columns,
                names=[*"c" * len(self._names), "row", *"l" * rows.labels.shape[1], *"t" * len(times)],
            )
            with (
                writing(self._folder.parent),
                pa.OSFile(self._path(len(self._chunks)), "w") as file,
                pa.ipc.new_stream(file, batch.schema) as stream,
            ):
                stream.write(batch)
            self._chunks.append((rows.part, replace(rows.chunk, columns={}, rows=np.empty(0))))
            yield rows
        self.filled = True

    def read(self, names: Sequence[str], last: bool) -> Iterator[Rows]:
        """The rows again, with the named columns. The `last` reading gives their space back as it goes."""
        self.filled = not last
        places = {name: place for place, name in enumerate(self._names)}
        for index, (part, chunk) in enumerate(self._chunks):
            with pa.OSFile(self._path(index)) as file:
                batch = pa.ipc.open_stream(file).read_next_batch()
            if last:
                Path(self._path(index)).unlink()
            numbers, *rest = (np.array(column) for column in batch.columns[len(places) :])
            times = rest.pop() if batch.schema.names[-1] == "t" else None
            chunk = replace(chunk, columns={name: batch.column(places[name]) for name in names}, rows=numbers)
            yield Rows(part, chunk, np.stack(rest, axis=1), times)

    def _path(self, index: int) -> str:
        return str(self._folder / f"{index}.arrow")
