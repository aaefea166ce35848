"""The names of a table's columns, and the ways in which users may write them."""

from collections.abc import Collection, Iterable, Set
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cached_property

from lowcross.errors import InputError, suggestion
from lowcross.tables.chunk import folded


def find_column(name: str, columns: Collection[str], where: str, purpose: str = "") -> str:
    """The column with this name, in any letter case."""
    if name in columns:
        return name
    matches = [column for column in columns if folded(column) == folded(name)]
    if len(matches) != 1:
        # Without a purpose, the user did not type this name: a model needs the column.
        hint = suggestion(name, columns, "Choose from" if purpose else "Add it to the columns")
        raise InputError(f"{where} has no column {name!r}{purpose}. {hint}")
    return matches[0]


@dataclass(frozen=True)
class Header:
    """Finds columns by their names."""

    name: str  # what a message calls the table
    columns: list[str]
    structs: Set[str]  # the columns whose members became columns

    @cached_property
    def _spellings(self) -> set[str]:
        return set(map(folded, self.columns))

    def extended(self, names: Iterable[str]) -> "Header":
        """The header with those of these columns that it lacks."""
        return replace(self, columns=[*self.columns, *(name for name in names if not self.has(name))])

    def has(self, name: str) -> bool:
        """Whether there is such a column, in any letter case."""
        return folded(name) in self._spellings

    def find(self, name: str, purpose: str = "") -> str:
        """The column that the user means."""
        return find_column(name, self.columns, self.name, purpose)

    def matching(self, pattern: str, purpose: str = "") -> list[str]:
        """The column with this name, a struct's members, or else the columns that it matches as a glob."""
        if pattern in self.structs:
            return [name for name in self.columns if f"{name}.".startswith(f"{pattern}.")]
        matches = (
            [] if pattern in self.columns else [name for name in self.columns if fnmatchcase(name, pattern)]
        )
        return matches or [self.find(pattern, purpose)]
