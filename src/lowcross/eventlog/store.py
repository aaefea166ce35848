"""What a place must offer to keep an event log."""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator

KEPT_SECONDS = 7 * 86400  # An entry stays this long, for late outcomes, for retries and for training.
READ_BYTES, READ_ENTRIES = 4 << 20, 5000  # at a time, at the most
TRIMMED = "trimmed"  # the note that holds the position of the last entry that was dropped


class Unavailable(Exception):
    """The log cannot be used now."""


class Full(Unavailable):
    """The log takes no entry until some are trimmed."""


class Unsafe(Unavailable):
    """The log is set up so that it can lose what it has acknowledged."""


def position_at(seconds: float) -> int:
    """The first position of a moment. Positions follow the clock, so a restored log never reuses one."""
    return int(1000 * seconds) << 20


def time_of(position: int) -> float:
    """The moment of a position."""
    return (position >> 20) / 1000


class EventLog(ABC):
    """Entries at rising positions, and beside them named notes. Every method may raise `Unavailable`."""

    place: str  # as a message names it

    @abstractmethod
    def exists(self) -> bool:
        """Whether anything was ever stored. This alone leaves a missing log missing."""

    @abstractmethod
    def check_writable(self) -> None:
        """Raise `Unavailable` unless an entry could be stored for good."""

    @abstractmethod
    def append(self, key: str | None, entry: bytes) -> int | None:
        """Store an entry for good, and return its position, or None if its key came before."""

    @abstractmethod
    def read(self, after: int) -> list[tuple[int, bytes]]:
        """The next few entries, with their positions."""

    @abstractmethod
    def find(self, key: str) -> bytes | None:
        """The entry that has this key."""

    @abstractmethod
    def holds(self, position: int) -> bool:
        """Whether an entry lies at this position."""

    @abstractmethod
    def trim(self, through: int, before: float) -> None:
        """Drop the entries up to a position that came before a time, and their keys."""

    @abstractmethod
    def note(self, name: str) -> bytes | None:
        """A note's content."""

    @abstractmethod
    def note_names(self) -> list[str]:
        """The name of every note."""

    @abstractmethod
    def write_note(self, name: str, content: bytes, replace: bool = True) -> None:
        """Store a note, also if the log is `Full`."""

    @abstractmethod
    def delete_note(self, name: str) -> None:
        """Drop a note, if it is there."""

    @abstractmethod
    def former_bookmark(self, model: str) -> tuple[int, int, bytes] | None:
        """What an earlier release stored for one model, as `migrations` gives it."""

    def entries(self, after: int = 0) -> Iterator[tuple[int, bytes]]:
        """Every entry after a position."""
        while entries := self.read(after):
            yield from entries
            after = entries[-1][0]

    def trimmed(self) -> int:
        """The position of the last entry that was dropped, or 0."""
        return int(self.note(TRIMMED) or 0)

    def identity(self) -> str:
        """A name that tells this log from any other, wherever it is moved."""
        if self.note("identity") is None:
            self.write_note("identity", secrets.token_hex(8).encode(), replace=False)
        return (self.note("identity") or b"").hex()
