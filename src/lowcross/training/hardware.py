"""Chooses a run's device, precision and processes. Only a GPU or `torchrun` loads PyTorch, which is slow."""

import os
import sys
from contextlib import AbstractContextManager, nullcontext
from importlib import import_module
from pathlib import Path

from lowcross.errors import InputError, needs_extra
from lowcross.jit.tile import takes_bf16
from lowcross.model.scorer import Backend
from lowcross.network.cpu import CpuBackend
from lowcross.progress import logger
from lowcross.schema.settings import AUTO
from lowcross.training.group import ProcessGroup

# The files by which programs on Linux reach a GPU: NVIDIA's, WSL's, Jetson's and AMD's.
_GPU_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/nvmap", "/dev/kfd")


def has_pytorch() -> bool:
    """Whether the extra `torch` is installed. If it is, this loads it."""
    try:
        import_module("torch")
    except ModuleNotFoundError:
        return False
    return True


def _may_use_gpu() -> bool:
    if not any(Path(name).exists() for name in _GPU_FILES):
        return ("torch" in sys.modules or sys.platform == "win32") and has_pytorch()
    if not (installed := has_pytorch()):
        logger.info("The CPU is used. To use this machine's GPU, run: pip install 'lowcross[torch]'")
    return installed


def choose_device(name: str) -> str:
    """The name of the CPU, or of a CUDA device that works."""
    kind, _, index = name.lower().partition(":")
    if name != AUTO and (kind not in ("cpu", "cuda") or not (index or "0").isdigit()):
        raise InputError(f"--device takes auto, cpu, cuda or cuda:N, not {name!r}.")
    if kind == "cpu" or (name == AUTO and not _may_use_gpu()):
        return "cpu"
    with needs_extra("torch", f"--device {name}"):
        from lowcross.training import devices

    if name == AUTO:
        return "cuda" if devices.has_working_gpu() else "cpu"
    devices.check_gpu(name.lower(), int(index or 0))
    return name.lower()


def scoring_backend(name: str) -> Backend:
    """What scores on the named device."""
    if (device := choose_device(name)) == "cpu":
        return CpuBackend()
    from lowcross.nn.backend import TorchBackend

    return TorchBackend(device)


def has_bf16(device: str) -> bool:
    """Whether training multiplies bfloat16 faster than float32 on this device."""
    if device == "cpu":
        return takes_bf16()
    from lowcross.training.devices import gpu_has_bf16

    return gpu_has_bf16(device)


def choose_precision(name: str, device: str) -> str:
    """The precision of products in training. Weights and scoring are always float32."""
    return name if name != AUTO else "bf16" if has_bf16(device) else "fp32"


def joined_group() -> AbstractContextManager[ProcessGroup]:
    """The group that `torchrun` started, or a group of one."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1 or "MASTER_ADDR" not in os.environ:
        return nullcontext(ProcessGroup())
    with needs_extra("torch", "training in several processes"):
        from lowcross.training.distributed import torchrun_group

    return torchrun_group()
