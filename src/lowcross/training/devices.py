"""Asks PyTorch about its GPUs, and keeps it to a run's threads."""

import torch

from lowcross.errors import InputError, first_line
from lowcross.jit.compiler import is_forked
from lowcross.progress import logger
from lowcross.threads import LibraryThreads, limit_too

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_threads = LibraryThreads(torch.get_num_threads, torch.set_num_threads, per_thread=True)


def limit_threads() -> None:
    """Keep PyTorch to the running call's threads, until that call ends."""
    limit_too(_threads, 1 if is_forked() else None)  # A child would wait for ever for its parent's threads.


def gpu_fault(name: str = "cuda") -> str | None:
    """Why PyTorch cannot run on a GPU that it sees, as when it was built for newer or older ones."""
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return first_line(error)
    return None


def has_working_gpu() -> bool:
    """Whether there is a GPU that PyTorch can run on."""
    if not torch.cuda.is_available():
        return False
    if fault := gpu_fault():
        logger.warning(f"this PyTorch cannot run on the GPU ({fault}), so the CPU is used.")
    return not fault


def check_gpu(name: str, index: int) -> None:
    """Refuse a GPU that is not there, or does not work."""
    if index >= torch.cuda.device_count():
        raise InputError(
            f"--device {name}: PyTorch sees {torch.cuda.device_count()} GPUs here. Use --device cpu."
        )
    if fault := gpu_fault(name):
        raise InputError(
            f"--device {name}: this PyTorch cannot run on that GPU ({fault})."
            " Install a build of PyTorch for it, or use --device cpu."
        )


def gpu_has_bf16(name: str) -> bool:
    """Whether the GPU multiplies bfloat16 itself."""
    return torch.cuda.get_device_capability(name)[0] >= 8
