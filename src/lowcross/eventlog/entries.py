"""What one entry of an event log holds, and its bytes."""

import json
import struct
import zlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowcross import migrations

EVENTS, SHOWN, TABLE = "events", "shown", "table"  # from `/events`, a recorded request, a side table's rows
_MARK = b"lowcrss3"
_START = struct.Struct("<8sII")  # the mark, a checksum of all that follows, and the length of the JSON
_EVENT = np.dtype([("names", "<i8", (2,)), ("time", "<f8")])

Record = dict[str, Any]


class Damaged(Exception):
    """An entry's bytes were altered."""


@dataclass(frozen=True)
class Entry:
    """Rows as a server took them. An entry makes sense without any model."""

    kind: str
    received: float
    rows: list[Record]
    names: np.ndarray | None = None  # of each row's event, as `live.identities` takes them
    times: np.ndarray | None = None  # at which each row was shown, in seconds
    negatives: Record = field(default_factory=dict)  # each label's cell for a row to which nothing happened
    outcomes: list[int] = field(default_factory=list)  # the rows that complete those of a recorded request
    due: float = 0.0  # the time of day from which a shown row without an outcome is a negative
    added: list[str] = field(default_factory=list)  # the columns that the server added to shown rows
    key: list[str] = field(default_factory=list)  # the columns by which a side table is joined
    versions: bool = False  # whether that table keeps a key's earlier rows

    def events(self) -> tuple[np.ndarray, np.ndarray]:
        """The names and the times. Where they are unknown, the names are 0 and the times NaN."""
        count = len(self.rows)
        return (
            np.zeros((count, 2), np.int64) if self.names is None else self.names,
            np.full(count, np.nan) if self.times is None else self.times,
        )

    def encode(self) -> bytes:
        """JSON, followed by the names and the times."""
        plain = {name: value for name, value in vars(self).items() if name not in ("names", "times")}
        text = json.dumps(plain, separators=(",", ":")).encode()
        events = np.empty(len(self.rows), _EVENT)
        events["names"], events["time"] = self.events()
        content = text + events.tobytes()
        return _START.pack(_MARK, zlib.crc32(content), len(text)) + content

    @classmethod
    def decode(cls, stored: bytes) -> "Entry":
        """Read what `encode` gave."""
        try:
            if not stored.startswith(_MARK):
                return cls(EVENTS, *migrations.upgrade_batch(stored))
            (_, checksum, length), content = _START.unpack_from(stored), stored[_START.size :]
            if zlib.crc32(content) != checksum:
                raise Damaged
            events = np.frombuffer(content, _EVENT, offset=length)
            return cls(**json.loads(content[:length]), names=events["names"], times=events["time"])
        except (ValueError, KeyError, TypeError, struct.error):
            raise Damaged from None


def spelled(cell: Any) -> str:
    """An id of a row in one spelling, so that 7, 7.0 and "7" are equal."""
    return str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell).strip()
