"""A fixed look-up from 64-bit keys to codes, built once and quick for one row or a million."""

import numpy as np
import pyarrow as pa

from lowcross.jit import lookup
from lowcross.tables import cells

_NO_ROWS = np.zeros(1, np.int32)


class KeyIndex:
    """Finds the positive code of each of some distinct int64 keys, and 0 for any other key."""

    def __init__(self, keys: np.ndarray, codes: np.ndarray) -> None:
        self.buckets = np.zeros((1 << int(1.5 * len(keys) + 1).bit_length(), 2), np.int64)
        lookup.fill_buckets(self.buckets, np.array(keys, np.int64), np.array(codes, np.int64))

    def find(self, keys: np.ndarray) -> np.ndarray:
        """The codes, as int32 in the keys' shape."""
        return np.asarray(lookup.find_keys(self.buckets, keys.ravel()).reshape(keys.shape))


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
    """A hash of each string, and 0 for a null. Hashes are never stored: a model holds the strings."""
    bits = np.frombuffer(strings.buffers()[0] if strings.null_count else b"", np.uint8)
    keys = np.asarray(lookup.hash_text(*_buffers(strings)))
    if len(bits):
        keys *= np.unpackbits(bits, count=strings.offset + len(keys), bitorder="little")[strings.offset :]
    return keys


def untidy_places(strings: pa.Array, codes: np.ndarray) -> np.ndarray:
    """Where a string has no code, and `cells.canonical` might spell it otherwise."""
    return np.asarray(lookup.untidy_places(*_buffers(strings), codes))


def id_keys(values: pa.Array) -> np.ndarray:
    """A hash of each id's one spelling. Most ids are written so already, and only the others are tidied."""
    written = cells.text(values)
    keys = text_keys(written)
    if not pa.types.is_integer(values.type) and len(
        odd := untidy_places(written, np.zeros(len(keys), np.int32))
    ):
        keys[odd] = text_keys(cells.canonical(written.take(odd)))
    return keys


def number_keys(numbers: np.ndarray) -> np.ndarray:
    """A key for each float32, and 0 for NaN."""
    bits = (numbers + np.float32(0)).view(np.uint32)  # adding 0 turns -0 into 0
    return np.where(np.isnan(numbers), 0, bits.astype(np.int64) + 1)
