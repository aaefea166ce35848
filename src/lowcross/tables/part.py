"""What a `Source` needs of each of its files or frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Set
from pathlib import Path

import pyarrow as pa

from lowcross.errors import InputError
from lowcross.files import digest

MAX_COLUMNS = 20_000


class Part(ABC):
    """One file or frame."""

    name: str
    columns: list[str]
    path: Path | None = None
    has_header = True
    decimal_comma = False
    omits_blanks = False  # whether a column is left out when all its cells are blank
    structs: Set[str] = frozenset()  # the columns whose members became columns
    open_structs: Set[str] = frozenset()  # those that have no fixed members, so that an absent one is a blank

    @abstractmethod
    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        """The named columns, in the order of the rows."""

    def digest(self) -> str:
        """A checksum of the data."""
        assert self.path is not None
        return digest(self.path)

    def omissions(self) -> str:
        """After a full reading, what was skipped, if anything was."""
        return ""

    def check_width(self, count: int) -> None:
        """Refuse too many columns."""
        if count > MAX_COLUMNS:
            raise InputError(f"{self.name} has {count:,} columns; the limit is {MAX_COLUMNS:,}.")
