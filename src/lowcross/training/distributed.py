"""Connects the processes of one job under `torchrun`. Only tensors travel between them, never a pickle."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from lowcross.errors import InputError, JobError
from lowcross.kernels import backend_for

TIMEOUT = timedelta(seconds=120)  # of silence, after which a worker counts as lost
_BUSY, _DONE = -1, 0  # the leader's signals; a positive one is the length of an error message

Result = TypeVar("Result")


class ProcessGroup:
    """Rank 0 leads: it alone prepares the data and writes. A group of one sends nothing."""

    def __init__(self, rank: int = 0, size: int = 1) -> None:
        self.rank, self.size, self.leader = rank, size, rank == 0
        self.bytes_sent = 0  # the size of this rank's tensors in the collectives of training steps

    def sum(self, tensor: Tensor) -> Tensor:
        """Add up the ranks' tensors, in place."""
        if self.size > 1:
            with _connected():
                dist.all_reduce(tensor)
        return tensor

    def any(self, *flags: bool) -> list[bool]:
        """For each flag, whether any rank raised it."""
        return list(flags) if self.size == 1 else self.sum(torch.tensor(flags).int()).bool().tolist()

    def join_gradients(self, dense: Tensor, rows: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
        """Sum the dense gradient in place, and return the table rows that any rank touched, with theirs."""
        if self.size == 1:
            return rows, grads
        self.sum(dense)
        most = torch.tensor(len(rows))
        with _connected():
            dist.all_reduce(most, dist.ReduceOp.MAX)
            # One message a rank: each row's gradient, then the bits of its id. Padding has the id -1.
            ours = grads.new_zeros(int(most), grads.shape[1] + 1)
            ours[: len(rows), :-1] = grads
            ours.view(torch.int32)[:, -1] = torch.nn.functional.pad(
                rows, (0, len(ours) - len(rows)), value=-1
            )
            every = ours.new_empty(self.size, *ours.shape)
            dist.all_gather(list(every), ours)
        self.bytes_sent += dense.nbytes + ours.nbytes
        every = every.flatten(end_dim=1)
        return backend_for(every).merge_repeats(
            every.view(torch.int32)[:, -1].contiguous(), every[:, :-1].contiguous()
        )

    def lead(self, work: Callable[[], Result]) -> Result | None:
        """The leader works and gets the result, while the rest wait. Its `InputError` is raised on all."""
        if self.size == 1:
            return work()
        if not self.leader:
            while (signal := int(self._broadcast(torch.tensor(0)))) == _BUSY:
                pass
            if signal != _DONE:
                raise InputError(bytes(self._broadcast(torch.empty(signal, dtype=torch.uint8))).decode())
            return None
        try:
            with self._heartbeat():
                result = work()
        except InputError as error:
            message = torch.tensor(list(str(error).encode()), dtype=torch.uint8)
            self._broadcast(torch.tensor(len(message)))
            self._broadcast(message)
            raise
        self._broadcast(torch.tensor(_DONE))
        return result

    def _broadcast(self, tensor: Tensor) -> Tensor:
        with _connected():
            dist.broadcast(tensor, src=0)
        return tensor

    @contextmanager
    def _heartbeat(self) -> Iterator[None]:
        finished = threading.Event()

        def beat() -> None:
            try:
                while not finished.wait(TIMEOUT.total_seconds() / 10):
                    self._broadcast(torch.tensor(_BUSY))
            except JobError:  # the leader meets the same fault at its next signal
                pass

        thread = threading.Thread(target=beat, name="lowcross-heartbeat")
        thread.start()
        try:
            yield
        finally:
            finished.set()
            thread.join()


@contextmanager
def _connected() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).splitlines()[0][-160:]
        raise JobError(f"a worker was lost ({cause}). Start the job again with --resume.") from None


@contextmanager
def joined_group() -> Iterator[ProcessGroup]:
    """The group that `torchrun` started, or a group of one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        yield ProcessGroup()
        return
    ours = not dist.is_initialized()
    if ours:
        if torch.cuda.is_available():
            torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
        with _connected():
            dist.init_process_group(
                "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=TIMEOUT
            )
    try:
        yield ProcessGroup(dist.get_rank(), dist.get_world_size())
    finally:
        if ours:
            dist.destroy_process_group()
