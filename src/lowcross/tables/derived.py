"""A source whose rows or columns are worked out from another's."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import Any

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
