"""Triton kernels for a GPU. `reference` documents each function, under the same name.

A scalar is read from the device's memory, so that a CUDA graph can be replayed with another value.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from lowcross.kernels import reference
from lowcross.schema.updates import RowStep

ROWS, COLUMNS = 32, 128  # of one program's block


def _scalar(value: Any, like: Tensor) -> Tensor:
    return value if isinstance(value, Tensor) else like.new_full((), value, dtype=torch.float32)


def _launch(kernel: Any, grid: tuple[int, ...], first: Tensor, *arguments: Any, **sizes: Any) -> None:
    """Triton launches on the current device, which need not be the tensors' own."""
    if all(grid):
        with torch.cuda.device_of(first):
            kernel[grid](first, *arguments, **sizes)


@triton.jit
def _block(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tuple:
    """The rows and the columns of this program's block, as a column and as a row."""
    return tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :]


@triton.jit
def gather_kernel(
    table: tl.tensor,
    scale: tl.tensor,
    ids: tl.tensor,
    starts: tl.tensor,
    x0: tl.tensor,
    rows: tl.int32,
    slots: tl.int32,
    width: tl.int32,
    dense: tl.int32,
    size: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, j = _block(ROWS, COLUMNS)
    field = tl.program_id(1)
    total, count = tl.zeros((ROWS, COLUMNS), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    slot, end = tl.load(starts + field), tl.load(starts + field + 1)
    while slot < end:
        table_row = tl.load(ids + row * slots + slot, row < rows, -1).to(tl.int64)
        total += tl.load(table + table_row * size + j, (table_row >= 0) & (j < size), 0.0)
        count += (table_row >= 0).to(tl.float32)
        slot += 1
    mean = total * tl.load(scale) / tl.maximum(count, 1.0)
    tl.store(x0 + row * width + dense + field * size + j, mean, (row < rows) & (j < size))


def gather(
    table: Tensor, scale: Any, ids: Tensor, starts: Tensor, values: Tensor, dense: int, x0: Tensor
) -> None:
    x0[:, :dense] = values[:, :dense]
    grid = triton.cdiv(len(ids), ROWS), len(starts) - 1
    size = table.shape[1]
    arguments = (_scalar(scale, x0), ids.contiguous(), starts, x0, *ids.shape, x0.shape[1], dense, size)
    _launch(gather_kernel, grid, table, *arguments, ROWS=ROWS, COLUMNS=triton.next_power_of_2(size))


@triton.jit
def spread_kernel(
    grad: tl.tensor,
    ids: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    slots: tl.int32,
    width: tl.int32,
    dense: tl.int32,
    size: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, j = _block(ROWS, COLUMNS)
    field = tl.program_id(1)
    inside, count = (row < rows) & (j < size), tl.zeros((ROWS, 1), tl.float32)
    slot, end = tl.load(starts + field), tl.load(starts + field + 1)
    while slot < end:
        count += (tl.load(ids + row * slots + slot, row < rows, -1) >= 0).to(tl.float32)
        slot += 1
    share = tl.load(grad + row * width + dense + field * size + j, inside, 0.0) / tl.maximum(count, 1.0)
    slot = tl.load(starts + field)
    while slot < end:
        filled = tl.load(ids + row * slots + slot, row < rows, -1) >= 0
        tl.store(out + (row * slots + slot) * size + j, tl.where(filled, share, 0.0), inside)
        slot += 1


def spread(grad: Tensor, ids: Tensor, starts: Tensor, size: int) -> Tensor:
    out = grad.new_empty(ids.numel(), size)
    fields, width = len(starts) - 1, grad.shape[1]
    grid = triton.cdiv(len(ids), ROWS), fields
    arguments = (ids.contiguous(), starts, out, *ids.shape, width, width - fields * size, size)
    _launch(spread_kernel, grid, grad, *arguments, ROWS=ROWS, COLUMNS=triton.next_power_of_2(size))
    return out


@triton.jit
def gate_kernel(
    x0: tl.tensor,
    term: tl.tensor,
    bias: tl.tensor,
    x: tl.tensor,
    out: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, j = _block(ROWS, COLUMNS)
    j += tl.program_id(1) * COLUMNS
    at, inside = row * width + j, (row < rows) & (j < width)
    shifted = tl.load(term + at, inside).to(tl.float32) + tl.load(bias + j, j < width).to(tl.float32)
    tl.store(
        out + at,
        tl.load(x0 + at, inside).to(tl.float32) * shifted + tl.load(x + at, inside).to(tl.float32),
        inside,
    )


def _grid(x: Tensor) -> tuple[int, int]:
    return triton.cdiv(len(x), ROWS), triton.cdiv(x.shape[1], COLUMNS)


def gate(x0: Tensor, term: Tensor, bias: Tensor, x: Tensor, out: Tensor) -> Tensor:
    if not all(tensor.is_contiguous() for tensor in (x0, term, bias, x, out)):
        return reference.gate(x0, term, bias, x, out)
    _launch(gate_kernel, _grid(x0), x0, term, bias, x, out, *x0.shape, ROWS=ROWS, COLUMNS=COLUMNS)
    return out


@triton.jit
def gate_backward_kernel(
    grad: tl.tensor,
    x0: tl.tensor,
    term: tl.tensor,
    bias: tl.tensor,
    grad_x0: tl.tensor,
    sums: tl.tensor,
    rows: tl.int32,
    width: tl.int32,
    ADD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, j = _block(ROWS, COLUMNS)
    j += tl.program_id(1) * COLUMNS
    at, inside = row * width + j, (row < rows) & (j < width)
    incoming = tl.load(grad + at, inside, 0.0).to(tl.float32)
    through_gate = incoming * (
        tl.load(term + at, inside).to(tl.float32) + tl.load(bias + j, j < width).to(tl.float32)
    )
    if ADD:
        through_gate += tl.load(grad_x0 + at, inside).to(tl.float32)
    grad_term = incoming * tl.load(x0 + at, inside, 0.0).to(tl.float32)
    tl.store(grad_x0 + at, through_gate, inside)
    tl.store(term + at, grad_term, inside)
    tl.store(sums + tl.program_id(0).to(tl.int64) * width + j, tl.sum(grad_term, axis=0)[None, :], j < width)


def gate_backward(grad: Tensor, x0: Tensor, term: Tensor, bias: Tensor, grad_x0: Tensor, add: bool) -> Tensor:
    if not all(tensor.is_contiguous() for tensor in (grad, x0, term, bias, grad_x0)):
        return reference.gate_backward(grad, x0, term, bias, grad_x0, add)
    sums = x0.new_empty(_grid(x0)[0], x0.shape[1], dtype=torch.float32)  # by block, so no atomics are needed
    arguments = (grad, x0, term, bias, grad_x0, sums, *x0.shape)
    _launch(gate_backward_kernel, _grid(x0), *arguments, ADD=add, ROWS=ROWS, COLUMNS=COLUMNS)
    return sums.sum(dim=0).to(bias.dtype)


@triton.jit
def update_rows_kernel(
    table: tl.tensor,
    lag: tl.tensor,
    squares: tl.tensor,
    rows: tl.tensor,
    grads: tl.tensor,
    grad_scale: tl.tensor,
    rate: tl.tensor,
    beta: tl.tensor,
    epsilon: tl.tensor,
    lag_rate: tl.tensor,
    count: tl.int32,
    size: tl.int32,
    AVERAGING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    place, j = _block(ROWS, COLUMNS)
    row, scale = tl.load(rows + place, place < count, -1).to(tl.int64), tl.load(grad_scale + 0 * place)
    moving = (row >= 0) & (scale > 0)
    at, inside = row * size + j, moving & (j < size)
    grad = tl.load(grads + place * size + j, inside, 0.0) * scale
    square = tl.load(beta) * tl.load(squares + row, moving, 0.0) + tl.sum(grad * grad, axis=1)[:, None] / size
    change = tl.load(rate) * grad / (tl.sqrt(square) + tl.load(epsilon))
    tl.debug_barrier()  # Several threads have read each row's square, and one is about to write it.
    tl.store(squares + row, square, moving)
    tl.store(table + at, tl.load(table + at, inside) - change, inside)
    if AVERAGING:
        tl.store(lag + at, tl.load(lag + at, inside) + tl.load(lag_rate) * change, inside)


def update_rows(
    state: tuple[Tensor, ...], rows: Tensor, grads: Tensor, grad_scale: Tensor, step: RowStep
) -> None:
    table, lag, squares = state
    size = grads.shape[1]
    scalars = [_scalar(value, table) for value in step]
    arguments = (lag, squares, rows, grads, grad_scale, *scalars, len(rows), size)
    sizes = {"AVERAGING": lag.numel() > 0, "ROWS": ROWS, "COLUMNS": triton.next_power_of_2(size)}
    _launch(update_rows_kernel, (triton.cdiv(len(rows), ROWS),), table, *arguments, **sizes)
