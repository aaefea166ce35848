"""Numbers hashes, and remembers the ids that they stand for."""

import numpy as np
import pyarrow as pa

from lowcross.arrays import Arrays, unique
from lowcross.features.index import KeyIndex
from lowcross.tables import cells

NO_KEYS = np.empty(0, np.int64)


def padded(array: np.ndarray, rows: int) -> np.ndarray:
    """A copy with more rows, which are zero."""
    return np.concatenate([array, np.zeros((rows - len(array), *array.shape[1:]), array.dtype)])


class Numbering:
    """Numbers keys from 1 as they come. An unknown key has the number 0."""

    def __init__(self) -> None:
        self.keys, self.used = np.zeros(256, np.int64), 0
        self._index = KeyIndex(NO_KEYS, NO_KEYS, len(self.keys))

    def of(self, keys: np.ndarray) -> np.ndarray:
        """The numbers of some keys."""
        return self._index.find(keys)

    def add(self, keys: np.ndarray) -> np.ndarray:
        """The same, after giving a number to each key that has none."""
        if (numbers := self.of(keys)).all():
            return numbers
        new, first = unique(keys[numbers == 0]), self.used + 1
        if first + len(new) > len(self.keys):
            self.keys = padded(self.keys, (first + len(new)) * 3 // 2)
            self._index = KeyIndex(self.keys[1:first], np.arange(1, first), len(self.keys))
        self.used += len(new)
        self.keys[first : self.used + 1] = new
        self._index.add(new, first + np.arange(len(new)))
        return self.of(keys)


class Names:
    """The id of each hash, as it was first written. Its arrays' names begin with the `prefix`."""

    def __init__(self, prefix: str, stored: Arrays) -> None:
        self._prefix, self._numbering = prefix, Numbering()
        self._ids: np.ndarray = np.zeros(1, np.dtypes.StringDType())
        if f"{prefix}.keys" in stored:
            keys, ends, text = (stored[f"{prefix}.{name}"] for name in ("keys", "ends", "text"))
            buffers = [None, pa.py_buffer(ends.astype(np.int32)), pa.py_buffer(text.astype(np.uint8))]
            (ids := pa.Array.from_buffers(pa.string(), len(keys), buffers)).validate(full=True)
            self.add(keys.astype(np.int64), ids)

    @property
    def keys(self) -> np.ndarray:
        """Every hash that has an id."""
        return self._numbering.keys[1 : self._numbering.used + 1]

    def add(self, keys: np.ndarray, ids: pa.Array) -> None:
        """Learn the ids of these hashes."""
        unknown = np.flatnonzero((self._numbering.of(keys) == 0) & (keys != 0))
        if len(new := unknown[np.unique(keys[unknown], return_index=True)[1]]):
            numbers = self._numbering.add(keys[new])
            if len(self._ids) < len(self._numbering.keys):
                self._ids = padded(self._ids, len(self._numbering.keys))
            self._ids[numbers] = cells.text(ids.take(new)).to_pylist()

    def of(self, keys: np.ndarray) -> pa.Array:
        """The ids of some hashes, with a blank for one that it was not told."""
        numbers = self._numbering.of(keys)
        return pa.array(self._ids[numbers].tolist(), pa.string(), mask=numbers == 0)

    def arrays(self, keys: np.ndarray) -> Arrays:
        """What restores those of these hashes that have an id."""
        keys = keys[self._numbering.of(keys) > 0]
        _, ends, text = self.of(keys).buffers()
        return {
            f"{self._prefix}.ends": np.frombuffer(ends, np.int32, len(keys) + 1),
            f"{self._prefix}.text": np.frombuffer(text or b"", np.uint8),
            f"{self._prefix}.keys": keys,
        }
