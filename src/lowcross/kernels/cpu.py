"""Hands tensors to the Numba kernels. `reference` documents each function, under the same name."""

import multiprocessing
import sys
import threading
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from lowcross.jit import dense, embedding
from lowcross.jit.compiler import BLOCK, Threaded, is_forked
from lowcross.schema.updates import AdamStep, RowStep

_starting = threading.Lock()


@cache
def _start_pool() -> None:
    """Start Numba's threads, and undo what that does to the rest of the process."""
    with _starting:
        threads, method = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
        if sys.platform == "darwin" and numba.config.THREADING_LAYER == "default":
            # PyTorch brings its own OpenMP runtime, and a second one would abort the process.
            numba.config.THREADING_LAYER = "workqueue"
        numba.get_num_threads()
        if method is None:
            multiprocessing.set_start_method(None, force=True)
        if torch.get_num_threads() != threads:  # The two share OpenMP's count.
            torch.set_num_threads(threads)


def launch(kernel: Threaded, *arguments: Any) -> None:
    """Run a kernel on the tensors' own memory, with as many threads as PyTorch uses."""
    arrays = [_array(item) if isinstance(item, Tensor) else item for item in arguments]
    if is_forked():
        kernel.serial(*arrays)
        return
    _start_pool()
    before = numba.get_num_threads()
    try:
        kernel.run(torch.get_num_threads(), *arrays)
    finally:
        numba.set_num_threads(before)


def _array(tensor: Tensor) -> np.ndarray:
    """NumPy has no bfloat16, so kernels see its bits and use `load` and `store`."""
    tensor = tensor.detach()
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _block_sums(x: Tensor) -> Tensor:
    return x.new_zeros(-(-len(x) // BLOCK), x.shape[1], dtype=torch.float32)


def gate(x0: Tensor, term: Tensor, bias: Tensor, x: Tensor, out: Tensor) -> Tensor:
    launch(dense.gate, x0, term, bias, None if x is out else x, out)
    return out


def gate_backward(grad: Tensor, x0: Tensor, term: Tensor, bias: Tensor, grad_x0: Tensor, add: bool) -> Tensor:
    sums = _block_sums(x0)
    launch(dense.gate_backward, grad, x0, term, bias, grad_x0, add, False, sums)
    return sums.sum(dim=0)


def activate(x: Tensor, bias: Tensor, dropout: float, generator: torch.Generator | None = None) -> Tensor:
    seed = int(torch.randint(2**31, (), generator=generator)) if dropout else 0
    launch(dense.activate, x, bias, float(dropout), seed)
    return x


def activate_backward(grad: Tensor, y: Tensor, dropout: float) -> tuple[Tensor, Tensor]:
    out, sums = torch.empty_like(y), _block_sums(y)
    launch(dense.activate_backward, grad, y, float(dropout), out, sums)
    return out, sums.sum(dim=0)


def add_dots(x: Tensor, weight: Tensor, logits: Tensor) -> None:
    launch(dense.add_dots, x, weight, logits)


def dots_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    grad_x, sums = torch.empty_like(x), weight.new_zeros(-(-len(x) // BLOCK), *weight.shape)
    launch(dense.dots_backward, grad, x, weight, grad_x, False, sums.flatten(end_dim=1))
    return grad_x, sums.sum(dim=0)


def adam(state: tuple[Tensor, ...], grad: Tensor, grad_scale: Tensor, step: AdamStep) -> None:
    if grad_scale > 0:
        launch(dense.adam, *state, grad, np.float32(grad_scale.item()), np.array(step, np.float32))


def gather(
    table: Tensor, scale: float, ids: Tensor, starts: Tensor, values: Tensor, dense: int, x0: Tensor
) -> None:
    launch(embedding.gather, table, float(scale), ids, starts, values, dense, x0)


def spread(grad: Tensor, ids: Tensor, starts: Tensor, size: int) -> Tensor:
    out = grad.new_zeros(ids.numel(), size)
    launch(embedding.spread, grad, ids, starts, out)
    return out


def add_curves(knots: Tensor, values: Tensor, offsets: Tensor, x0: Tensor) -> None:
    launch(embedding.add_curves, knots, values, offsets, x0)


def curves_backward(grad: Tensor, values: Tensor, offsets: Tensor, grad_knots: Tensor) -> None:
    embedding.curves_backward(*map(_array, (grad, values, offsets, grad_knots)))


def merge_repeats(ids: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    rows, sums = torch.empty_like(ids), torch.empty_like(grads)
    places = np.empty(embedding.places_for(len(ids)), np.int32)
    count = embedding.sum_by_id(
        grads.numpy(),
        ids[:, None].numpy(),
        np.arange(2),
        np.zeros(1, np.int64),
        0,
        places,
        rows.numpy(),
        sums.numpy(),
    )
    return rows[:count], sums[:count]


def update_rows(
    state: tuple[Tensor, ...], rows: Tensor, grads: Tensor, grad_scale: Tensor, step: RowStep
) -> None:
    if grad_scale > 0:
        scale = np.float32(grad_scale.item())
        launch(embedding.update_rows, *state, rows, grads, scale, np.array(step, np.float32))
