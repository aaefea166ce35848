"""The operations that a training step spends its time in, other than matrix products.

`reference` writes each as a few lines of PyTorch that run on any device and dtype. `cpu` has a function
of the same name and arguments for each, which calls a Numba kernel, and `gpu` has Triton kernels for some.
`backend_for` picks between them.
"""

from importlib import import_module
from typing import Any

import torch

from lowcross.kernels import reference
from lowcross.kernels.checked import checked_backend

# Below this many elements, PyTorch's own operations finish before a kernel's threads have started.
SMALLEST_COMPILED: float = 4096


def _suits_kernels(tensor: torch.Tensor) -> bool:
    """Kernels read a tensor's memory, which a subclass, such as a fake or a sharded tensor, may not have."""
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.numel() >= SMALLEST_COMPILED


def suits_numba(tensor: torch.Tensor) -> bool:
    """Whether the CPU's kernels take this tensor. Nothing else may be handed to NumPy."""
    return _suits_kernels(tensor) and tensor.is_cpu and tensor.dtype in (torch.float32, torch.bfloat16)


def backend_for(tensor: torch.Tensor) -> Any:
    """The module whose operations suit this tensor."""
    if suits_numba(tensor):
        return import_module("lowcross.kernels.cpu")  # It loads Numba, unlike the rest of `nn`.
    if _suits_kernels(tensor) and not tensor.is_cpu and tensor.dtype != torch.float64:
        return checked_backend(tensor.device, tensor.dtype)
    return reference
