"""Tries each GPU kernel once on its device, and puts the plain twin in the place of any that fails."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from lowcross.kernels import reference
from lowcross.progress import logger
from lowcross.schema.updates import RowStep

_backends: dict[tuple[torch.device, torch.dtype], Any] = {}


def examples(dtype: torch.dtype, rows: int = 70, size: int = 5) -> dict[str, tuple[Any, ...]]:
    """Arguments for each kernel, of sizes that fill no block. Only the cross layer's come in `dtype`."""
    generator = torch.Generator().manual_seed(rows)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    ids = torch.randint(-1, 9, (rows, 4), generator=generator, dtype=torch.int32, device="cpu")
    starts, dense = torch.tensor([0, 1, 1, 4]), 131
    width = dense + 3 * size
    x0, term, x, out = (normal(rows, width).to(dtype) for _ in range(4))
    state = normal(12, size), normal(12, size), normal(12).abs()
    merged = reference.merge_repeats(ids.flatten(), normal(4 * rows, size))
    return {
        "gather": (normal(9, size), 0.7, ids, starts, normal(rows, dense + 2), dense, normal(rows, width)),
        "spread": (normal(rows, width), ids, starts, size),
        "gate": (x0, term, normal(width), x, out),
        "gate_backward": (x / 4, x0, term, normal(width), out, True),
        "update_rows": (state, *merged, torch.tensor(0.5), RowStep(0.1, 0.9, 1e-8, 0.3)),
    }


def _copied(value: Any, device: Any) -> Any:
    if type(value) is tuple:
        return tuple(_copied(item, device) for item in value)
    return value.to(device, copy=True) if isinstance(value, Tensor) else value


def check(
    kernel: Callable[..., Any], twin: Callable[..., Any], arguments: Any, device: Any, dtype: torch.dtype
) -> None:
    """Raise unless the two return the same, and leave the same in their arguments."""
    results = []
    for function in (kernel, twin):
        copies = _copied(arguments, device)
        results.append((function(*copies), copies))
    tolerance = 1e-4 if dtype == torch.float32 else 5e-2
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)


def checked_backend(device: torch.device, dtype: torch.dtype) -> Any:
    """`reference`, with a Triton kernel in the place of each function whose kernel works on this device."""
    if (device, dtype) not in _backends:
        if device.type != "cuda" or torch.cuda.is_current_stream_capturing():  # A capture can run no check.
            return reference
        _backends[device, dtype] = working_kernels(device, dtype)
    return _backends[device, dtype]


def working_kernels(device: torch.device, dtype: torch.dtype) -> Any:
    """Try each kernel, and warn of those that fail."""
    try:
        from lowcross.kernels import gpu
    except ImportError:  # PyTorch brings Triton only on Linux.
        return reference
    backend = SimpleNamespace(**vars(reference))
    for name, arguments in examples(dtype).items():
        try:
            with torch.no_grad():
                check(getattr(gpu, name), getattr(reference, name), arguments, device, dtype)
            setattr(backend, name, getattr(gpu, name))
        except Exception as error:  # A compiler or a driver can fail in any way.
            reason = str(error).strip().partition("\n")[0]
            logger.warning(
                f"the GPU kernel {name} failed its check ({reason}), so PyTorch's slower operations are used."
            )
    return backend
