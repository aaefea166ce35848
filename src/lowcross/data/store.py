"""Encoded rows on disk, memory-mapped."""

import json
import mmap
from collections.abc import Iterator
from pathlib import Path

import numpy as np

BLOCK_BYTES = 16 << 20  # a pass in order holds this much at a time


class StoreWriter:
    """Appends rows to a new store: one flat file for each named array."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        self.folder, self.rows = folder, 0
        self.arrays: dict[str, tuple[str, tuple[int, ...]]] = {}

    def append(self, **arrays: np.ndarray) -> None:
        """Add the same number of rows to each array."""
        for name, array in arrays.items():
            self.arrays[name] = (array.dtype.str, array.shape[1:])
            with (self.folder / name).open("ab") as file:
                file.write(np.ascontiguousarray(array).reshape(-1).data)
        self.rows += len(array)

    def finish(self) -> "Store":
        """Open what was written."""
        (self.folder / "store.json").write_text(json.dumps({"rows": self.rows, "arrays": self.arrays}))
        return Store(self.folder)


class Store:
    """The arrays of one part: codes, values, labels, weights, and perhaps periods and groups."""

    def __init__(self, folder: Path) -> None:
        description = json.loads((folder / "store.json").read_text())
        self.rows: int = description["rows"]
        self.arrays: dict[str, np.ndarray] = {}
        self._maps = []
        for name, (dtype, shape) in description["arrays"].items():
            if 0 in shape:
                self.arrays[name] = np.empty((self.rows, *shape), dtype)
                continue
            with (folder / name).open("r+b") as file:
                self._maps.append(mmap.mmap(file.fileno(), 0))
            self.arrays[name] = np.frombuffer(self._maps[-1], dtype).reshape(self.rows, *shape)
        self.row_bytes = max(sum(array[:1].nbytes for array in self.arrays.values()), 1)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, name: str) -> np.ndarray:
        return self.arrays[name]

    def blocks(self) -> Iterator[slice]:
        """All rows in order, a block at a time."""
        size = max(BLOCK_BYTES // self.row_bytes, 1)
        for start in range(0, self.rows, size):
            yield slice(start, min(start + size, self.rows))
            self.release()

    def release(self) -> None:
        """Hand the pages read so far back to the system's file cache, out of this process's memory."""
        if hasattr(mmap, "MADV_DONTNEED"):
            for mapped in self._maps:
                mapped.madvise(mmap.MADV_DONTNEED)
