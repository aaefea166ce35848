"""A source whose rows or columns are worked out from another's."""

from collections.abc import Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import pyarrow as pa

from lowcross.tables.chunk import Chunk
from lowcross.tables.source import Source


class DerivedSource(Source):
    """It has the columns of the `inner` source, some of them `renamed`, and the `added` ones."""

    def __init__(self, inner: Source, added: Sequence[str], renamed: Mapping[str, str] = {}) -> None:
        vars(self).update(vars(inner))
        vars(self).pop("header", None)
        self.inner, self.parts = inner, [copy(part) for part in inner.parts]
        for part in self.parts:
            part.columns = [*(renamed.get(name, name) for name in part.columns), *added]

    def digests(self) -> list[str]:
        return self.inner.digests()

    def protect(self, out: Any) -> None:
        self.inner.protect(out)

    def report_omissions(self, blank_labels: int) -> None:
        self.inner.report_omissions(blank_labels)


class _Constant(DerivedSource):
    def __init__(self, inner: Source, name: str, value: str) -> None:
        super().__init__(inner, [name])
        self._name, self._value = name, value

    def chunks(self, names: Sequence[str]) -> Iterator[Chunk]:
        for chunk in self.inner.chunks([name for name in names if name != self._name]):
            yield replace(chunk, columns={**chunk.columns, self._name: pa.repeat(self._value, len(chunk))})


def with_constant(source: Source, name: str, value: str) -> Source:
    """The source with one value in a column, unless it has that column."""
    return source if source.has(name) else _Constant(source, name, value)
