"""Chooses the device, the precision and the threads of a run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from lowcross.errors import InputError
from lowcross.jit.compiler import CPU_FEATURES, is_forked
from lowcross.nn.backend import TorchBackend
from lowcross.progress import logger
from lowcross.schema.settings import AUTO
from lowcross.scoring.cpu import CpuBackend
from lowcross.scoring.scorer import Backend
from lowcross.threads import LibraryThreads, limited

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_torch_threads = LibraryThreads(torch.get_num_threads, torch.set_num_threads, per_thread=True)


def gpu_fault(name: str = "cuda") -> str | None:
    """Why PyTorch cannot run on a GPU that it sees, as when it was built for newer or older ones."""
    try:
        torch.ones(1, device=name).add(1).item()
    except (RuntimeError, AssertionError) as error:
        return str(error).partition("\n")[0]
    return None


def choose_device(name: str) -> torch.device:
    """The CPU or a CUDA device that works."""
    if name == AUTO:
        name = "cuda" if torch.cuda.is_available() else "cpu"
        if name == "cuda" and (fault := gpu_fault()):
            logger.warning(f"this PyTorch cannot run on the GPU ({fault}), so the CPU is used.")
            name = "cpu"
    kind, _, index = name.lower().partition(":")
    if kind not in ("cpu", "cuda") or not (index or "0").isdigit():
        raise InputError(f"--device takes auto, cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cuda" and int(index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"--device {name}: PyTorch sees {torch.cuda.device_count()} GPUs here. Use --device cpu."
        )
    if kind == "cuda" and (fault := gpu_fault(name.lower())):
        raise InputError(
            f"--device {name}: this PyTorch cannot run on that GPU ({fault})."
            " Install a build of PyTorch for it, or use --device cpu."
        )
    return torch.device("cpu" if kind == "cpu" else name.lower())


def scoring_backend(name: str) -> Backend:
    """What scores on the named device."""
    device = choose_device(name)
    return CpuBackend() if device.type == "cpu" else TorchBackend(device)


@contextmanager
def training_threads(threads: int | None) -> Iterator[None]:
    """Keep the block to so many threads, PyTorch's included. Numba's kernels follow PyTorch's count."""
    # A forked child would wait for ever for its parent's OpenMP threads.
    with limited(threads) as asked, _torch_threads.limited(1 if is_forked() else asked):
        yield


def has_bf16(device: torch.device) -> bool:
    """Whether the hardware multiplies bfloat16 itself. Where it is emulated, it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return bool(CPU_FEATURES & {"avx512bf16", "amx-bf16"})


def choose_precision(name: str, device: torch.device) -> str:
    """The precision of activations and products. Weights and scoring are always float32."""
    return name if name != AUTO else "bf16" if has_bf16(device) else "fp32"


def synchronise(device: torch.device) -> None:
    """Wait for the device, so that a clock can be read."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)
