"""A source with more columns, which are worked out from its own."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Protocol

import pyarrow as pa

from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source


class Extension(Protocol):
    """Computes some `columns` from those that it `needs`."""

    columns: list[str]
    needs: list[str]

    def cells(self, chunk: Chunk, names: Sequence[str], offset: int) -> dict[str, pa.Array]:
        """At least the named columns, for a chunk that begins `offset` rows into its source."""

    def findings(self) -> list[Any]:
        """What was wrong with the rows so far."""


class ExtendedSource(Source):
    """The `inner` source with the extension's columns.

    If both have a column, the extension gets the inner cells and may fill their blanks. With `overrides`,
    the inner column is not read at all.
    """

    def __init__(self, inner: Source, extension: Extension, overrides: bool = False) -> None:
        self.inner, self.extension = inner, extension
        self.parts, self.name = inner.parts, inner.name
        self.added = [name for name in extension.columns if overrides or not inner.has(name)]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.inner.columns, *self.added]))

    def digests(self) -> list[str]:
        return self.inner.digests()

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        has_needs = all(map(self.inner.has, self.extension.needs))
        usable = self.extension.columns if has_needs else self.added
        added = [name for name in names if name in usable]
        own = [name for name in names if name not in self.added]
        offset = 0
        for chunk in self.inner.chunks([*own, *self.extension.needs] if added else own):
            columns = self.extension.cells(chunk, added, offset) if added else {}
            yield replace(chunk, columns={**chunk.columns, **columns})
            offset += len(chunk)
