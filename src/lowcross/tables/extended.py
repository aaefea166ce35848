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
    """The extension is shown a column that the `inner` source has too, unless it `overrides` that."""

    def __init__(self, inner: Source, extension: Extension, overrides: bool = False) -> None:
        self.inner, self.extension, self.parts, self.name = inner, extension, inner.parts, inner.name
        self.added = [name for name in extension.columns if overrides or not inner.has(name)]

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys([*self.inner.columns, *self.added]))

    def digests(self) -> list[str]:
        return self.inner.digests()

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        usable, offset = (
            self.extension.columns if all(map(self.inner.has, self.extension.needs)) else self.added,
            0,
        )
        added = [name for name in names if name in usable]
        own = [name for name in names if name not in self.added]
        for chunk in self.inner.chunks([*own, *self.extension.needs] if added else own):
            columns = self.extension.cells(chunk, added, offset) if added else {}
            yield replace(chunk, columns={**chunk.columns, **columns})
            offset += len(chunk)
