"""Lets training draw from a generator of its own, since all threads share PyTorch's global one."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

# What dropout draws from. None is the global generator.
dropout_generator: ContextVar[torch.Generator | None] = ContextVar("lowcross.generator", default=None)


@contextmanager
def dropping_with(generator: torch.Generator) -> Iterator[None]:
    """Make the block's dropout draw from this generator."""
    token = dropout_generator.set(generator)
    try:
        yield
    finally:
        dropout_generator.reset(token)


def dropout_mask(x: Tensor, dropout: float) -> Tensor:
    """For each element, 0 with a chance of `dropout`, and otherwise the factor that keeps the mean."""
    return torch.empty_like(x).bernoulli_(1 - dropout, generator=dropout_generator.get()).div_(1 - dropout)


class Uninitialised(TorchFunctionMode):
    """Modules that this thread builds in the block draw no weights, since they are about to be given some."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return kwargs["tensor"] if "generator" in kwargs and "tensor" in kwargs else func(*args, **kwargs)
