"""Hashes values to 64-bit keys, and looks keys up or counts them, quickly for one row or a million."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lowcross.jit import lookup
from lowcross.tables import cells
from lowcross.tables.chunk import Chunk

_NO_ROWS, _NO_KEYS = np.zeros(1, np.int32), np.empty(0, np.int64)
_NULL_KEY = 0x6A09E667F3BCC908  # at random, so that it is as unlikely as any hash to be that of a value
_LEAST_ROOM = 500  # keys
LEAST_CODED = 22_000  # rows of a chunk. With fewer, a call for each column costs more than coding saves.


def _buckets(keys: np.ndarray, values: np.ndarray, room: int) -> np.ndarray:
    """A hash table of some distinct keys with positive values, which has room for so many keys in all."""
    buckets = np.zeros((1 << int(1.5 * room + 1).bit_length(), 2), np.int64)
    lookup.add_keys(
        buckets, np.array(keys, np.int64), np.array(values, np.int64), np.empty(len(keys), np.int64)
    )
    return buckets


class KeyIndex:
    """Finds the positive code of each of some distinct int64 keys, and 0 for any other key."""

    def __init__(self, keys: np.ndarray, codes: np.ndarray, room: int = 0) -> None:
        self.buckets = _buckets(keys, codes, max(len(keys), room))

    def add(self, keys: np.ndarray, codes: np.ndarray) -> None:
        """Take new keys, up to the `room` that it was made with."""
        lookup.add_keys(self.buckets, keys, codes, np.empty(len(keys), np.int64))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The codes, as int32 in the keys' shape."""
        lookup.find_keys(self.buckets, keys.ravel(), (codes := np.empty(keys.size, np.int32)))
        return codes.reshape(keys.shape)


class KeyCounts:
    """Counts int64 keys, starting from some distinct `keys` with positive `counts`."""

    def __init__(self, keys: np.ndarray = _NO_KEYS, counts: np.ndarray = _NO_KEYS) -> None:
        self._buckets, self._size = _buckets(keys, counts, len(keys) + _LEAST_ROOM), len(keys)

    def __len__(self) -> int:
        return self._size

    @property
    def nbytes(self) -> int:
        return self._buckets.nbytes

    def add(self, keys: np.ndarray, amounts: np.ndarray = _NO_KEYS) -> np.ndarray:
        """Count more keys, by 1 or by positive `amounts`. Returns where each new one first stands."""
        pieces, done = [_NO_KEYS], 0
        while done < len(keys):
            if 3 * self._size > 2 * len(self._buckets):
                self._buckets = _buckets(*self.items(), self._size)
            room = len(self._buckets) * 7 // 8 - self._size  # So many keys fit, even if all are new.
            piece, added = keys[done : done + room], amounts[done : done + room]
            count = lookup.add_keys(self._buckets, piece, added, new := np.empty(len(piece), np.int64))
            pieces.append(done + new[:count])
            self._size, done = self._size + count, done + len(piece)
        return np.concatenate(pieces)

    def of(self, keys: np.ndarray) -> np.ndarray:
        """The counts of some keys."""
        lookup.find_keys(self._buckets, keys, counts := np.empty(len(keys), np.int64))
        return counts

    def items(self) -> tuple[np.ndarray, np.ndarray]:
        """The keys and their counts, in no order."""
        keys, counts = self._buckets.compress(self._buckets[:, 1] > 0, axis=0).T
        return keys, counts


def _buffers(strings: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The offsets and the bytes."""
    _, ends, text = strings.buffers()
    offsets = (
        np.frombuffer(ends, np.int32, len(strings) + 1, 4 * strings.offset) if len(strings) else _NO_ROWS
    )
    data = np.frombuffer(text or b"", np.uint8)
    offsets.flags.writeable = data.flags.writeable = False  # so that one compiled version serves all
    return offsets, data


def text_keys(strings: pa.Array) -> np.ndarray:
    """A hash of each string, and 0 for a null. Models store these hashes, so they can never change."""
    bits = np.frombuffer(strings.buffers()[0] if strings.null_count else b"", np.uint8)
    keys = np.asarray(lookup.hash_text(*_buffers(strings)))
    if len(bits):
        keys *= np.unpackbits(bits, count=strings.offset + len(keys), bitorder="little")[strings.offset :]
    return keys


def untidy_places(strings: pa.Array, codes: np.ndarray) -> np.ndarray:
    """Where a string has no code, and `cells.canonical` might spell it otherwise."""
    return np.asarray(lookup.untidy_places(*_buffers(strings), codes))


def _untidy(strings: pa.Array) -> np.ndarray:
    """Where `cells.canonical` might spell a string otherwise. Most ids are written its way already."""
    return untidy_places(strings, np.zeros(len(strings), np.int32))


def id_keys(values: pa.Array) -> np.ndarray:
    """A hash of each id's one spelling."""
    written = cells.text(values)
    keys = text_keys(written)
    if not pa.types.is_integer(values.type) and len(odd := _untidy(written)):
        distinct = written.take(odd).dictionary_encode(null_encoding="encode")  # Times repeat, for one.
        keys[odd] = text_keys(cells.canonical(distinct.dictionary))[distinct.indices.to_numpy()]
    return keys


def column_keys(chunk: Chunk, name: str) -> np.ndarray:
    """The `id_keys` of a column that must hold one value a cell."""
    return chunk.per_cell((id_keys,), name, lambda rows: id_keys(rows.ids(name)))


def coded(chunk: Chunk) -> Chunk:
    """The chunk with each column of text or integers coded, if its cells repeat. Each is then read once."""
    if len(chunk) < LEAST_CODED:
        return chunk
    columns = dict(chunk.columns)
    buckets, firsts = np.empty(2 << len(chunk).bit_length(), np.int32), np.empty(len(chunk), np.int32)
    for name in (name for name in chunk.columns if not chunk.taken(name)):
        if (values := chunk[name]).type == pa.string():
            keys = text_keys(values)
        elif pa.types.is_integer(values.type):
            keys = np.array(values.cast(pa.int64(), safe=False).fill_null(0))
        else:
            continue
        if values.null_count:
            keys[cells.mask(values.is_null())] = _NULL_KEY
        buckets.fill(0)
        count = lookup.number_distinct(keys, buckets, firsts, places := np.empty(len(chunk), np.int32))
        if count < 0.7 * len(chunk):
            columns[name] = chunk.coded(name, values.take(firsts[:count]), places)
    return replace(chunk, columns=columns)


def canonical_ids(values: pa.Array) -> pa.Array:
    """A quicker `cells.canonical` of some strings."""
    odd = np.diff(_buffers(values)[0]) == 0
    odd[_untidy(values)] = True
    return pc.replace_with_mask(values, odd, cells.canonical(values.filter(odd))) if odd.any() else values


def number_keys(numbers: np.ndarray) -> np.ndarray:
    """A key for each float32, and 0 for NaN."""
    bits = (numbers + np.float32(0)).view(np.uint32)  # adding 0 turns -0 into 0
    return np.asarray(np.add(bits, 1, dtype=np.int64) * (numbers == numbers))
