"""The processes of one job. A job that `torchrun` did not start is a group of one, which sends nothing."""

from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")


class ProcessGroup:
    """Rank 0 leads: it alone fits the pipeline and writes. Arguments may be arrays or tensors."""

    rank, size, leader = 0, 1, True
    bytes_sent = exchanges = 0  # the size of the gradients that this rank has sent, and in how many steps

    def sum(self, values: Result) -> Result:
        """Add up the ranks' values, in place."""
        return values

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        return list(flags)

    def join_gradients(self, dense: Any, rows: Any, grads: Any) -> tuple[Any, Any]:
        """Sum the dense gradient in place, and return the table rows that any rank touched, with theirs."""
        return rows, grads

    def each(self, work: Callable[[], Result]) -> Result:
        """Every rank works, for however long, and then waits for the rest."""
        return work()

    def lead(self, work: Callable[[], Result]) -> Result | None:
        """The leader works and gets the result, while the rest wait. Its `InputError` is raised on all."""
        return work()
