"""Keeps snapshots among a log's notes. Each lies in small pieces, so that no write is large or slow."""

import json
import math
import secrets
import time
import zlib
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from lowcross.arrays import Arrays
from lowcross.eventlog.store import EventLog, Unavailable
from lowcross.progress import logger

PIECE_BYTES = 1 << 20
KEPT_SNAPSHOTS = 5
_WRITING_SECONDS = 3600  # After this long, pieces without a head were left by a server that was killed.
_HEAD, _PIECE = "snapshot:", "piece:"

Part = bytes | memoryview


class _Head(NamedTuple):
    """The note that is written last, and that makes the pieces a snapshot."""

    position: int  # of the last entry that the snapshot holds
    prefix: str  # of its pieces' names, which sort by age
    pieces: int
    checksum: int


def _head(log: EventLog, note: str) -> _Head | None:
    with suppress(ValueError, TypeError):
        return _Head(*json.loads(log.note(note) or b""))
    return None


def saved_position(log: EventLog, name: str) -> int:
    """The last position that a snapshot holds, or 0."""
    return head.position if (head := _head(log, _HEAD + name)) else 0


def load(log: EventLog, name: str) -> tuple[int, bytearray] | None:
    """A snapshot's position and its content, if there is a whole one."""
    tried = None
    while (head := _head(log, _HEAD + name)) and head != tried:  # A replica may replace it meanwhile.
        tried, content = head, bytearray()
        for number in range(head.pieces):
            content += log.note(f"{head.prefix}{number}") or b""
        if zlib.crc32(content) == head.checksum:
            return head.position, content
    if head:
        logger.warning(f"a snapshot in {log.place} is damaged, so the stored events are replayed instead.")
    return None


def save(log: EventLog, name: str, position: int, content: Iterable[Part]) -> None:
    """Store some content, unless a replica has stored a later snapshot."""
    prefix, pieces, checksum = f"{_PIECE}{time.time():.0f}:{secrets.token_hex(4)}:", 0, 0
    spent = [prefix]
    try:
        for piece in _pieces(content):
            log.write_note(f"{prefix}{pieces}", piece)
            pieces, checksum = pieces + 1, zlib.crc32(piece, checksum)
        former = _head(log, _HEAD + name)
        if not former or former.position <= position:
            log.write_note(_HEAD + name, json.dumps(_Head(position, prefix, pieces, checksum)).encode())
            spent += [former.prefix] if former else []
    finally:
        with suppress(Unavailable):
            _tidy(log, tuple(spent))


def _pieces(content: Iterable[Part]) -> Iterator[bytes]:
    """No step copies more than a piece, since no request is scored meanwhile."""
    piece = bytearray()
    for part in content:
        for start in range(0, len(part), PIECE_BYTES):
            piece += part[start : start + PIECE_BYTES]
            if len(piece) >= PIECE_BYTES:
                yield bytes(piece)
                piece.clear()
    yield bytes(piece)


def packed(arrays: Arrays) -> Iterator[Part]:
    """A line that describes the arrays, and then their bytes. Each part is padded to a multiple of 8."""
    line = json.dumps([(name, array.dtype.str, array.shape) for name, array in arrays.items()]).encode()
    yield line + b" " * (-(len(line) + 1) % 8) + b"\n"
    for array in arrays.values():
        yield from (array.ravel().view(np.uint8).data, bytes(-array.nbytes % 8))


def unpacked(content: bytearray) -> Arrays:
    """The arrays that were `packed`."""
    arrays, offset = {}, content.index(b"\n") + 1
    for name, kind, shape in json.loads(content[:offset]):
        arrays[name] = array = np.frombuffer(content, kind, math.prod(shape), offset).reshape(shape)
        offset += array.nbytes + -array.nbytes % 8
    return arrays


def _tidy(log: EventLog, spent: tuple[str, ...]) -> None:
    """Drop the oldest snapshots, and the pieces that no head names and that nobody is still writing."""
    notes = log.note_names()
    heads = {note: head for note in notes if note.startswith(_HEAD) and (head := _head(log, note))}
    for note in sorted(heads, key=lambda note: heads[note].prefix)[:-KEPT_SNAPSHOTS]:
        log.delete_note(note)
        del heads[note]
    named = tuple(head.prefix for head in heads.values())
    abandoned = f"{_PIECE}{time.time() - _WRITING_SECONDS:.0f}"
    for note in notes:
        is_loose = note.startswith(_PIECE) and not note.startswith(named)
        if is_loose and (note.startswith(spent) or note < abandoned):
            log.delete_note(note)
