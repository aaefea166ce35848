"""Tells the caller what is going on. The library never prints; the command line does."""

import logging
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

logger = logging.getLogger("lowcross")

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


listener: ContextVar[Progress] = ContextVar("lowcross.progress")


def current_progress() -> Progress:
    """The receiver that the command line has set, or a silent one."""
    return listener.get(Progress())
