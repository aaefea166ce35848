"""The operations that a step spends its time in, other than matrix products.

Each public function here holds its plain twin, a few lines of PyTorch that run on any device and dtype,
and hands large float32 and bfloat16 tensors on the CPU to a Numba kernel in `lowcross.kernels.cpu`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

# Below this many elements, PyTorch's own operations finish before a kernel's threads have started.
_smallest_compiled: float = 4096
# From this many rows on, a batch repays the kernels that are slow to set up.
MANY_ROWS = 512


def compiled(tensor: torch.Tensor) -> bool:
    """Whether a kernel serves this tensor."""
    return (
        tensor.is_cpu
        and tensor.dtype in (torch.float32, torch.bfloat16)
        and tensor.numel() >= _smallest_compiled
    )


@contextmanager
def use_kernels(enabled: bool) -> Iterator[None]:
    """Take the kernels for tensors of every size, or of none: how tests hold them to their twins."""
    global _smallest_compiled
    before, _smallest_compiled = _smallest_compiled, 1 if enabled else float("inf")
    try:
        yield
    finally:
        _smallest_compiled = before
