"""The processes of one job. A job that `torchrun` did not start is a group of one, which sends nothing."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

Result = TypeVar("Result")


class ProcessGroup:
    """Rank 0 leads: it alone prepares the data and writes. Arguments may be arrays or tensors."""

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

    def lead(self, work: Callable[[], Result]) -> Result | None:
        """The leader works and gets the result, while the rest wait. Its `InputError` is raised on all."""
        return work()


def joined_group() -> AbstractContextManager[ProcessGroup]:
    """The group that `torchrun` started, or a group of one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        return nullcontext(ProcessGroup())
    from lowcross.training.distributed import torchrun_group

    return torchrun_group()
