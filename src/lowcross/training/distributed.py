"""Connects the processes of one job under `torchrun`. Only tensors travel between them, never a pickle."""

import os
import re
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from lowcross.errors import InputError, JobError, first_line
from lowcross.kernels import backend_for
from lowcross.training.devices import gpu_fault, limit_threads
from lowcross.training.group import ProcessGroup, Result

TIMEOUT = timedelta(seconds=120)  # of silence, after which a worker counts as lost
_POLL = 0.1  # seconds between two questions whether any rank is still at work
_BUSY, _DONE = -1, 0  # the leader's signals; a positive one is the length of an error message
_FAILURE = "failure"  # the key under which a rank that fails tells the others why
_SILENCE = re.compile(r"connection|timed out|timeout|broken pipe|socket|read error", re.IGNORECASE)


class TorchGroup(ProcessGroup):
    """Several processes, connected by `torch.distributed`."""

    def __init__(self, rank: int, size: int, store: dist.Store | None = None) -> None:
        self.rank, self.size, self.leader, self._store = rank, size, rank == 0, store

    def sum(self, values: Result) -> Result:
        with self._connected():
            dist.all_reduce(torch.as_tensor(values))
        return values

    def any(self, *flags: bool) -> list[bool]:
        return self.sum(torch.tensor(flags).int()).bool().tolist()

    def join_gradients(self, dense: Any, rows: Any, grads: Any) -> tuple[Any, Any]:
        rows, grads = torch.as_tensor(rows), torch.as_tensor(grads)
        self.sum(dense)
        most = torch.tensor(len(rows))
        with self._connected():
            dist.all_reduce(most, dist.ReduceOp.MAX)
            # One message a rank: each row's gradient, then the bits of its id. Padding has the id -1.
            ours = grads.new_zeros(int(most), grads.shape[1] + 1)
            ours[: len(rows), :-1] = grads
            ours.view(torch.int32)[:, -1] = torch.nn.functional.pad(
                rows, (0, len(ours) - len(rows)), value=-1
            )
            every = ours.new_empty(self.size, *ours.shape)
            dist.all_gather(list(every), ours)
        self.exchanges += 1
        self.bytes_sent += dense.nbytes + ours.nbytes
        every = every.flatten(end_dim=1)
        merged: tuple[Tensor, Tensor] = backend_for(every).merge_repeats(
            every.view(torch.int32)[:, -1].contiguous(), every[:, :-1].contiguous()
        )
        return merged

    def each(self, work: Callable[[], Result]) -> Result:
        with _beating(lambda finished: self.any(not finished.wait(_POLL))[0]):
            return work()

    def lead(self, work: Callable[[], Result]) -> Result | None:
        if not self.leader:
            while (signal := int(self._broadcast(torch.tensor(0)))) == _BUSY:
                pass
            if signal != _DONE:
                raise InputError(bytes(self._broadcast(torch.empty(signal, dtype=torch.uint8))).decode())
            return None
        try:
            with _beating(self._signal_busy):
                result = work()
        except InputError as error:
            message = torch.tensor(list(error.message.encode()), dtype=torch.uint8)
            self._broadcast(torch.tensor(len(message)))
            self._broadcast(message)
            raise
        self._broadcast(torch.tensor(_DONE))
        return result

    def _broadcast(self, tensor: Tensor) -> Tensor:
        with self._connected():
            dist.broadcast(tensor, src=0)
        return tensor

    def _signal_busy(self, finished: threading.Event) -> bool:
        if is_busy := not finished.wait(TIMEOUT.total_seconds() / 10):
            self._broadcast(torch.tensor(_BUSY))
        return is_busy

    @contextmanager
    def _connected(self) -> Iterator[None]:
        """Say why a collective broke off. Any other error is this rank's own, and passes as it is."""
        try:
            yield
        except RuntimeError as error:
            if not (isinstance(error, dist.DistError) or _SILENCE.search(str(error))):
                raise
            cause = first_line(error)[-160:]
            lost = f"a worker was lost ({cause}). Start the job again with --resume."
            raise JobError(self._failure() or lost) from None

    def _failure(self) -> str:
        """What a rank that failed has reported, if one has."""
        with suppress(RuntimeError):  # The store may have gone with a worker.
            if self._store is not None and self._store.check([_FAILURE]):
                return self._store.get(_FAILURE).decode()
        return ""

    def report(self, error: Exception) -> None:
        """Leave this rank's error for the others, unless it follows from an earlier one."""
        with suppress(RuntimeError):
            if self._store is not None and not isinstance(error, JobError):
                message = f"rank {self.rank} failed with {type(error).__name__}: {error}"
                self._store.compare_set(_FAILURE, "", message.encode(errors="replace").decode())


@contextmanager
def _beating(beat: Callable[[threading.Event], bool]) -> Iterator[None]:
    """Break the silence of a long block. `beat` learns of its end, and says whether to beat again."""
    finished = threading.Event()

    def keep_beating() -> None:
        with suppress(JobError):  # This rank meets the same fault at its next signal.
            while beat(finished):
                pass

    thread = threading.Thread(target=keep_beating, name="lowcross-heartbeat")
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()


@cache
def _job_store() -> tuple[dist.Store, int, int]:
    """The job's key-value store, this rank and their number. It is kept, as rank 0 may be its server."""
    return next(dist.rendezvous("env://", timeout=TIMEOUT))


def _fresh_store(store: dist.Store, rank: int, size: int) -> dist.Store:
    """A part of the store that no earlier group has used.

    The store outlives a training and a restart, so its keys may hold the addresses of dead workers. The
    leader draws a new prefix, and hands it out in answer to tickets that are new too.
    """
    store, drawn = dist.PrefixStore("lowcross", store), secrets.token_hex(8)
    if rank > 0:
        store.set(f"ticket/{rank}", drawn)
        store = dist.PrefixStore(store.get(f"answer/{drawn}").decode(), store)
        store.add("joined", 1)
        return store
    ours, deadline = dist.PrefixStore(drawn, store), time.monotonic() + TIMEOUT.total_seconds()
    while ours.add("joined", 0) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("timed out while waiting for the other ranks")
        for other in range(1, size):
            store.set(f"answer/{store.get(f'ticket/{other}').decode()}", drawn)
        time.sleep(0.02)
    return ours


def _join() -> dist.Store:
    """Start PyTorch's default group, and return its store."""
    gpus = torch.cuda.is_available() and dist.is_nccl_available()
    if gpus:
        index = int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count()
        if gpus := not gpu_fault(f"cuda:{index}"):
            torch.cuda.set_device(index)
    try:
        store, rank, size = _job_store()
        store = _fresh_store(store, rank, size)
        backend = "cpu:gloo,cuda:nccl" if gpus else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=TIMEOUT)
    except RuntimeError as error:
        cause = first_line(error)[-160:]
        raise JobError(f"the workers could not join ({cause}). Check that each of them started.") from None
    return store


@contextmanager
def torchrun_group() -> Iterator[ProcessGroup]:
    """Join the other processes for as long as the block runs."""
    limit_threads()
    store = None if dist.is_initialized() else _join()  # A group that the host started stays the host's.
    group = TorchGroup(dist.get_rank(), dist.get_world_size(), store)
    try:
        yield group
    except Exception as error:
        group.report(error)
        raise
    finally:
        if store is not None:
            dist.destroy_process_group()
