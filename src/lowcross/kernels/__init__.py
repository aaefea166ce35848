"""The operations that a training step spends its time in, other than matrix products.

`reference` writes each as a few lines of PyTorch that run on any device and dtype. `cpu` has a function
of the same name and arguments for each, which calls a Numba kernel, and `gpu` has Triton kernels for some.
`backend_for` picks between them.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from importlib import import_module
from typing import Any

import torch

from lowcross.kernels import reference
from lowcross.kernels.checked import checked_backend

# Below this many elements, PyTorch's own operations finish before a kernel's threads have started.
_smallest_compiled: ContextVar[float] = ContextVar("lowcross.smallest_compiled", default=4096)


def backend_for(tensor: torch.Tensor) -> Any:
    """The module whose operations suit this tensor."""
    large = tensor.numel() >= _smallest_compiled.get()
    if large and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16):
        return import_module("lowcross.kernels.cpu")  # It loads Numba, unlike the rest of `nn`.
    if large and tensor.is_cuda and tensor.dtype != torch.float64:
        return checked_backend(tensor.device, tensor.dtype)
    return reference


@contextmanager
def use_kernels(enabled: bool) -> Iterator[None]:
    """Take the kernels for tensors of every size, or of none. Tests hold them to their twins this way."""
    token = _smallest_compiled.set(1 if enabled else float("inf"))
    try:
        yield
    finally:
        _smallest_compiled.reset(token)
