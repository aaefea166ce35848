"""Keeps encoded rows on disk, and maps them into memory a block at a time."""

import json
import mmap
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import numpy as np

from lowcross.arrays import Arrays
from lowcross.files import flush

DESCRIPTION = "store.json"
BLOCK_BYTES = 16 << 20  # a pass in order holds this much at a time
_FLUSHED_BYTES = 32 << 20


class StoreWriter:
    """Appends rows to a new store: one flat file for each named array.

    A `lasting` store goes to the disk as it grows, so that little is left to wait for at the end.
    """

    def __init__(self, folder: Path, lasting: bool) -> None:
        folder.mkdir(parents=True)
        self.folder, self.rows = folder, 0
        self.arrays: dict[str, tuple[str, tuple[int, ...]]] = {}
        self._flusher = ThreadPoolExecutor(1, "lowcross-flusher")  # It only waits for the disk.
        self._flushes: list[Future] = []
        self._lasting, self._unflushed = lasting, 0

    def append(self, **arrays: np.ndarray) -> None:
        """Add the same number of rows to each array."""
        for name, array in arrays.items():
            self.arrays[name] = (array.dtype.str, array.shape[1:])
            with (self.folder / name).open("ab") as file:
                self._unflushed += file.write(np.ascontiguousarray(array).reshape(-1).data)
        self.rows += len(array)
        if self._lasting and self._unflushed > _FLUSHED_BYTES and all(x.done() for x in self._flushes[-1:]):
            self._flushes += [self._flusher.submit(flush, self.folder / name) for name in arrays]
            self._unflushed = 0

    def finish(self) -> "Store":
        """Open what was written."""
        self._flusher.shutdown()
        for flushed in self._flushes:
            flushed.result()
        (self.folder / DESCRIPTION).write_text(json.dumps({"rows": self.rows, "arrays": self.arrays}))
        return Store(self.folder, self.rows, self.arrays)


class Store:
    """The arrays of one part: codes, values, labels, weights, and perhaps more."""

    def __init__(self, folder: Path, rows: int, arrays: Mapping[str, tuple[str, tuple[int, ...]]]) -> None:
        """`arrays` holds the type of each array, and the shape of one of its rows."""
        self.rows, self._described = rows, arrays
        self.arrays: dict[str, np.ndarray] = {}
        self._maps = []
        for name, (dtype, shape) in arrays.items():
            if 0 in shape:
                self.arrays[name] = np.empty((self.rows, *shape), dtype)
                continue
            with (folder / name).open("r+b") as file:
                self._maps.append(mmap.mmap(file.fileno(), 0))
            self.arrays[name] = np.frombuffer(self._maps[-1], dtype).reshape(self.rows, *shape)
        self.row_bytes = max(sum(array[:1].nbytes for array in self.arrays.values()), 1)
        self.block_rows = max(BLOCK_BYTES // self.row_bytes, 1)

    def moved_to(self, folder: Path) -> "Store":
        """Open the same rows again, after their folder has been renamed."""
        return Store(folder, self.rows, self._described)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def blocks(self) -> Iterator[slice]:
        """All rows in order, a block at a time."""
        for start in range(0, self.rows, self.block_rows):
            yield slice(start, min(start + self.block_rows, self.rows))
            self.release()

    def spaced(self, most: int) -> np.ndarray:
        """The numbers of at most so many rows: one at random from each of as many equal stretches."""
        edges = np.linspace(0, self.rows, min(most, self.rows) + 1).astype(np.int64)
        return np.random.default_rng(0).integers(edges[:-1], edges[1:])

    def pieces(self, size: int) -> Iterator[np.ndarray]:
        """The numbers of all rows in order, so many at a time."""
        return (np.arange(start, min(start + size, self.rows)) for start in range(0, self.rows, size))

    def take_all(self, rows: np.ndarray, names: Iterable[str] = ()) -> Arrays:
        """A copy of some rows, given in order, of the named arrays or of all. It maps a block at a time."""
        taken = {
            name: np.empty((len(rows), *self[name].shape[1:]), self[name].dtype)
            for name in names or self.arrays
        }
        for start, stop in pairwise([0, *np.flatnonzero(np.diff(rows // self.block_rows)) + 1, len(rows)]):
            for name, array in taken.items():
                self[name].take(rows[start:stop], axis=0, out=array[start:stop], mode="clip")
            self.release()
        return taken

    def take(self, name: str, rows: np.ndarray) -> np.ndarray:
        """The same for one array."""
        return self.take_all(rows, [name])[name]

    def close(self) -> None:
        """Unmap the files, which Windows can neither rename nor delete until then."""
        self.arrays, self._maps = {}, []

    def release(self) -> None:
        """Hand the pages read so far back to the system's file cache, out of this process's memory."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for mapped in self._maps:
                mapped.madvise(mmap.MADV_DONTNEED)
