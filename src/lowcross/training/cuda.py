"""Keeps a GPU busy: rows are copied to it while it works, and each step is one replay of a CUDA graph."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowcross.errors import first_line
from lowcross.progress import logger
from lowcross.schema.updates import AdamStep, RowStep
from lowcross.training.autograd import AutogradEngine
from lowcross.training.batches import Minibatch
from lowcross.training.engine import Stretch
from lowcross.training.schedule import Update
from lowcross.training.trial import fault_of

_WARM_UP = 3  # steps that run as usual before the capture, so that every library has set itself up


class Streams:
    """One stream that computes, and one that copies. These are all the calls that need a real device."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._compute, self._copy = device, torch.cuda.Stream(device), torch.cuda.Stream(device)

    @contextmanager
    def computing(self) -> Iterator[None]:
        """Queue the block's work after the caller's, and the caller's later work after it."""
        callers = torch.cuda.current_stream(self._device)
        self._compute.wait_stream(callers)
        with torch.cuda.stream(self._compute):
            yield
        callers.wait_stream(self._compute)

    def upload(self, arrays: list[np.ndarray]) -> list[Tensor]:
        """Start copying some arrays, without waiting for the steps that are queued."""
        with torch.cuda.stream(self._copy):
            tensors = [
                torch.from_numpy(array).pin_memory().to(self._device, non_blocking=True) for array in arrays
            ]
        self._compute.wait_stream(self._copy)
        for tensor in tensors:
            tensor.record_stream(self._compute)
        return tensors

    def capture(self, work: Callable[[], None], generator: torch.Generator) -> Callable[[], None]:
        """A function that queues `work` again, on whatever its tensors hold by then."""
        graph = torch.cuda.CUDAGraph()
        if torch.__version__ < "2.14":  # Later versions register each generator that the work draws from.
            graph.register_generator_state(generator)
        with torch.cuda.graph(graph, stream=self._compute, capture_error_mode="thread_local"):
            work()
        return graph.replay


def _update(scalars: Any) -> Update:
    """An update whose scalars are views of one tensor."""
    table_scale, *rest = scalars
    count = len(AdamStep._fields)
    return Update(table_scale, AdamStep(*rest[:count]), RowStep(*rest[count:]))


class CudaEngine(AutogradEngine):
    """A step that the graph does not fit, such as an epoch's shorter last one, runs as usual.

    The first step is tried beside plain PyTorch, and the first replay beside a usual step.
    """

    _takes_several = True

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._streams, self._full_steps = Streams(self.device), 0
        self._capturable = self.group.size == 1  # The ranks' exchange has a size that the host must know.
        self._tried = False
        self._replay: Callable[[], None] | None = None
        self._inputs: list[Tensor] = []  # what the graph reads: a batch, and then the scalars

    def _take_steps(self, stretch: Stretch) -> None:
        batch, bounds, seeds, updates, recalled = stretch
        scalars = np.array([(scale, *adam, *rows) for scale, adam, rows in updates], np.float32)
        with self._streams.computing():
            *arrays, on_device = self._streams.upload([*batch, scalars])
            for step, seed in enumerate(seeds):
                rows = Minibatch(*arrays).rows(bounds[step], bounds[step + 1])
                full = len(rows.ids) == self.batches.share_rows
                if not self._tried:
                    self._try_fast_paths(rows, on_device[step], seed)
                if full and self._capturable and self._full_steps == _WARM_UP:
                    self._capture(rows, on_device[step], seed)
                self._full_steps += full
                if full and self._replay:
                    self._replayed_step(rows, on_device[step], seed)
                else:
                    self._usual_step(rows, on_device[step], seed, recalled)

    def _usual_step(
        self, rows: Minibatch, scalars: Tensor, seed: int, recalled: np.ndarray | None = None
    ) -> None:
        self._generator.manual_seed(seed)
        self._step(rows, _update(scalars), recalled)

    def _replayed_step(self, rows: Minibatch, scalars: Tensor, seed: int) -> None:
        assert self._replay
        self._generator.manual_seed(seed)
        for target, source in zip(self._inputs, (*rows, scalars), strict=True):
            target.copy_(source)
        self._replay()

    def _try_fast_paths(self, rows: Minibatch, scalars: Tensor, seed: int) -> None:
        def step(fast: bool) -> None:
            self.network.use_fast_paths(fast)
            self._usual_step(rows, scalars, seed)

        fault, self._tried = fault_of(self, rows.ids, partial(step, True), partial(step, False)), True
        self.network.use_fast_paths(not fault)
        if fault:
            logger.warning(
                f"the first step failed on this GPU ({fault}), so plain PyTorch is used, which is slower."
            )

    def _capture(self, rows: Minibatch, scalars: Tensor, seed: int) -> None:
        *arrays, update = self._inputs = [tensor.clone() for tensor in (*rows, scalars)]
        try:
            self._replay = self._streams.capture(
                lambda: self._step(Minibatch(*arrays), _update(update), None), self._generator
            )
        except RuntimeError as error:
            fault: str | None = first_line(error)
        else:
            replay, usual = (
                partial(way, rows, scalars, seed) for way in (self._replayed_step, self._usual_step)
            )
            fault = fault_of(self, rows.ids, replay, usual)
        if fault:
            logger.warning(f"the step could not be made a CUDA graph ({fault}), so training is slower.")
            self._replay = None
            self._renew_generator()  # The old one may still take itself to be capturing.
