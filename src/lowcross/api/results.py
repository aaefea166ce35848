"""The results of the public functions: dicts that a notebook shows as tables and plots."""

from typing import Any, Self

from lowcross.files import AnyPath, as_path, write_text


class Result(dict[str, Any]):
    """A dict. `parts` are the arguments of the report that shows it."""

    def __init__(self, content: Any = (), **parts: Any) -> None:
        super().__init__(content)
        self._parts = parts

    def page(self, **changes: Any) -> str:
        """The HTML report."""
        from lowcross.analysis.report import page  # Its template engine would slow the start of scoring.

        return page(**self._parts | changes)

    def written_to(self, path: AnyPath | None) -> Self:
        """Write the report to a file, if one is named."""
        if path:
            write_text(as_path(path), self.page())
        return self

    def _repr_html_(self) -> str | None:
        return self.page(embedded=True) if self._parts else None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)  # A copy or a pickle is a plain dict, which opens without lowcross.
