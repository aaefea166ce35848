"""What a `Source` needs of each of its files or frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Set
from contextlib import suppress
from functools import cached_property

import pyarrow as pa

from lowcross.errors import InputError, listing
from lowcross.files import DataPath, digest
from lowcross.progress import logger
from lowcross.tables import summaries

MAX_COLUMNS = 20_000


class Part(ABC):
    """One file or frame."""

    name: str
    columns: list[str]
    path: DataPath | None = None
    has_header = True
    decimal_comma = False
    omits_blanks = False  # whether a column is left out when all its cells are blank
    keeps_summaries = False  # whether totals and footers are read as rows
    structs: Set[str] = frozenset()  # the columns whose members became columns
    open_structs: Set[str] = frozenset()  # those that have no fixed members, so that an absent one is a blank

    @abstractmethod
    def batches(self, names: list[str]) -> Iterator[pa.RecordBatch]:
        """The named columns, in the order of the rows."""

    def digest(self) -> str:
        """A checksum of the data."""
        assert self.path is not None
        return digest(self.path)

    def may_hold_summaries(self) -> bool:
        """Whether it is worth reading every column to look for totals and footers."""
        return summaries.has_suspects(self.batches(self.columns[:3]))

    @cached_property
    def summary_rows(self) -> list[int]:
        """The numbers of the rows that are no part of the table, such as totals. The user is told once."""
        marks: dict[int, str] = {}
        with suppress(InputError):  # The fault may lie in a column that is never needed.
            if self.columns and not self.keeps_summaries and self.may_hold_summaries():
                marks = dict(summaries.summary_rows(self.batches(self.columns)))
        if left_out := [*marks.values(), *self.summary_lines()]:
            what = "line is a total, footer or rule, and is"
            if len(left_out) > 1:
                what = "lines are totals, footers or rules, and are"
            logger.warning(
                f"{self.name}: {len(left_out):,} {what} left out: {listing(dict.fromkeys(left_out))}."
            )
        return list(marks)

    def summary_lines(self) -> list[str]:
        """The totals and footers that the last reading passed over, since they had not the shape of a row."""
        return []

    def omissions(self) -> str:
        """After a full reading, what was skipped, if anything was."""
        return ""

    def check_width(self, count: int) -> None:
        """Refuse too many columns."""
        if count > MAX_COLUMNS:
            raise InputError(f"{self.name} has {count:,} columns; the limit is {MAX_COLUMNS:,}.")
