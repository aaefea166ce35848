"""Keeps snapshots among a log's notes. Each lies in small pieces, so that no write is large or slow."""

import json
import secrets
import time
import zlib
from contextlib import suppress
from typing import IO, NamedTuple

from lowcross.eventlog.store import EventLog, Unavailable
from lowcross.progress import logger

PIECE_BYTES = 1 << 20
KEPT_SNAPSHOTS = 5
_WRITING_SECONDS = 3600  # After this long, pieces without a head were left by a server that was killed.
_HEAD, _PIECE = "snapshot:", "piece:"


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


def load(log: EventLog, name: str, file: IO[bytes]) -> int | None:
    """Write a snapshot's content to a file, and return its position, if there is a whole one."""
    tried = None
    while (head := _head(log, _HEAD + name)) and head != tried:  # A replica may replace it meanwhile.
        tried, checksum = head, 0
        file.seek(0)
        for number in range(head.pieces):
            file.write(piece := log.note(f"{head.prefix}{number}") or b"")
            checksum = zlib.crc32(piece, checksum)
        if checksum == head.checksum:
            file.truncate()
            file.seek(0)
            return head.position
    if head:
        logger.warning(f"a snapshot in {log.place} is damaged, so the stored events are replayed instead.")
    return None


def save(log: EventLog, name: str, position: int, file: IO[bytes]) -> None:
    """Store a file's content, unless a replica has stored a later snapshot."""
    prefix, pieces, checksum = f"{_PIECE}{time.time():.0f}:{secrets.token_hex(4)}:", 0, 0
    file.seek(0)
    spent = [prefix]
    try:
        while piece := file.read(PIECE_BYTES):
            log.write_note(f"{prefix}{pieces}", piece)
            pieces, checksum = pieces + 1, zlib.crc32(piece, checksum)
        former = _head(log, _HEAD + name)
        if not former or former.position <= position:
            log.write_note(_HEAD + name, json.dumps(_Head(position, prefix, pieces, checksum)).encode())
            spent += [former.prefix] if former else []
    finally:
        with suppress(Unavailable):
            _tidy(log, tuple(spent))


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
