"""Tells the caller what is going on. The library never prints, but it shows a bar in a notebook."""

import logging
import sys
import time
from collections.abc import Iterable, Iterator, Sized
from contextlib import closing, contextmanager
from html import escape
from typing import Any, TypeVar

from lowcross import errors


def _reword(record: logging.LogRecord) -> bool:
    """Python's callers see keywords. The command shows `with_flags`, the message as it was written."""
    record.with_flags = record.getMessage()
    record.msg = errors.in_keywords(str(record.msg))
    return True


logger = logging.getLogger("lowcross")
logger.addFilter(_reword)

REDRAW_SECONDS = 0.3
Item = TypeVar("Item", bound=Sized)


class Progress:
    """Receives the events of a job. This base class ignores them."""

    run = ""  # which of several runs the events belong to

    @contextmanager
    def within(self, run: str) -> Iterator[None]:
        """Name the run that the block's events belong to."""
        self.run = run
        try:
            yield
        finally:
            self.run = ""

    def start(self, task: str, total: int | None = None) -> None:
        """A task of `total` rows begins, in place of the last one."""

    def advance(self, rows: int) -> None:
        """More rows of the task are done."""

    def planned(self, plan: dict[str, Any]) -> None:
        """The columns and the network are decided."""

    def validated(self, record: dict[str, Any]) -> None:
        """The model was measured on the validation rows."""

    def track(self, task: str, chunks: Iterable[Item], total: int | None = None) -> Iterator[Item]:
        """Report a task that goes through chunks of rows."""
        self.start(task, total)
        for chunk in chunks:
            yield chunk
            self.advance(len(chunk))


class NotebookProgress(Progress):
    """A bar under the cell, which appears once a call has taken a moment and goes when that ends."""

    def __init__(self) -> None:
        self._task, self._note, self._done, self._total = "", "", 0, 0
        self._shown_at = time.monotonic()
        self._display: Any = None

    def start(self, task: str, total: int | None = None) -> None:
        self._task, self._done, self._total = f"{self.run}: {task}" if self.run else task, 0, total or 0
        self.advance(0)

    def advance(self, rows: int) -> None:
        self._done += rows
        if time.monotonic() - self._shown_at > REDRAW_SECONDS:
            amount = f' value="{self._done}" max="{self._total}"' if self._total else ""
            self._show(f"<progress{amount}></progress> {escape(self._task)}, {self._done:,} rows{self._note}")

    def validated(self, record: dict[str, Any]) -> None:
        auc = "" if record["auc"] is None else f" and AUC {record['auc']:.4f}"
        self._note = f". After epoch {record['epoch']:.3g}: validation log loss {record['logloss']:.4f}{auc}"

    def _show(self, html: str) -> None:
        from IPython.display import DisplayHandle

        first, self._display = self._display is None, self._display or DisplayHandle()
        (self._display.display if first else self._display.update)({"text/html": html}, raw=True)
        self._shown_at = time.monotonic()

    def close(self) -> None:
        """Take the bar away."""
        if self._display:
            self._show("")


@contextmanager
def showing(progress: Progress | None) -> Iterator[Progress]:
    """The caller's receiver. Without one, a notebook gets a bar while the block runs."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    if progress or not hasattr(shell, "kernel"):
        yield progress or Progress()
        return
    with closing(NotebookProgress()) as bar:
        yield bar
