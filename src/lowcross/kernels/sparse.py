"""Reading and updating the embedding table, at a cost that follows the batch and not the table.

`ids` is (rows, slots): table rows, with -1 in an empty slot. Field f owns the slots from `starts[f]` to
`starts[f + 1]`. x0 is (rows, plain values + fields * size).
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowcross.kernels import compiled


def _pooling(ids: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The field of each slot, and each id's share of its field's mean."""
    slots = torch.arange(ids.shape[1], device=ids.device)
    field = torch.searchsorted(starts, slots, right=True) - 1
    filled = (ids >= 0).float()
    counts = filled.new_zeros(len(ids), len(starts) - 1).index_add_(1, field, filled)
    return field, filled / counts.clamp(min=1)[:, field]


def gather(table: Tensor, scale: float, ids: Tensor, starts: Tensor, values: Tensor, x0: Tensor) -> None:
    """Fill x0 with the plain `values`, then with each field's mean embedding times `scale`."""
    if compiled(x0):
        from lowcross.kernels.cpu import sparse

        sparse.gather(table, float(scale), ids, starts, values, x0)
        return
    field, share = _pooling(ids, starts)
    pooled = table.new_zeros(len(ids), len(starts) - 1, table.shape[1])
    pooled.index_add_(1, field, table[ids.clamp(min=0)] * (scale * share[..., None]))
    x0.copy_(torch.cat([values, pooled.flatten(start_dim=1)], dim=1))


def _between(knots: Tensor, positions: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The lower knot's row among all curves' knots, the way to the next one, and the columns in x0."""
    curves, count, size = knots.shape
    low = positions.long().clamp(max=count - 2)
    columns = offsets[:, None] + torch.arange(size, device=knots.device)
    return low + count * torch.arange(curves, device=knots.device), (positions - low)[..., None], columns


def add_curves(knots: Tensor, positions: Tensor, offsets: Tensor, x0: Tensor) -> None:
    """Add piecewise-linear embeddings to x0. `knots` is (curves, knots, size), `positions` (rows, curves)."""
    if compiled(x0):
        from lowcross.kernels.cpu import sparse

        sparse.add_curves(knots, positions, offsets, x0)
        return
    low, part, columns = _between(knots, positions, offsets)
    flat = knots.flatten(end_dim=1)
    x0[:, columns] += (flat[low] + part * (flat[low + 1] - flat[low])).to(x0.dtype)


def curves_backward(grad: Tensor, positions: Tensor, offsets: Tensor, grad_knots: Tensor) -> None:
    """Add the knots' gradient to `grad_knots`, given x0's."""
    if compiled(grad):
        from lowcross.kernels.cpu import sparse

        sparse.curves_backward(grad, positions, offsets, grad_knots)
        return
    low, part, columns = _between(grad_knots, positions, offsets)
    flat, points = grad_knots.flatten(end_dim=1), grad[:, columns].to(grad_knots.dtype)
    flat.index_add_(0, low.flatten(), (points * (1 - part)).flatten(end_dim=1))
    flat.index_add_(0, low.flatten() + 1, (points * part).flatten(end_dim=1))


def spread(grad: Tensor, ids: Tensor, starts: Tensor, size: int) -> Tensor:
    """The gradient of each slot's table row, (rows * slots, size), given x0's."""
    if compiled(grad):
        from lowcross.kernels.cpu import sparse

        out = grad.new_empty(*ids.shape, size, dtype=torch.float32)
        sparse.spread(grad, ids, starts, out)
        return out.flatten(end_dim=1)
    field, share = _pooling(ids, starts)
    fields = len(starts) - 1
    by_field = grad[:, grad.shape[1] - fields * size :].reshape(len(grad), fields, size)
    return (by_field[:, field] * share[..., None]).flatten(end_dim=1)


def merge_repeats(ids: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    """Sum the gradients of equal ids, and may overwrite both arguments.

    The twin keeps every shape fixed, which spares a GPU from asking the host: it pads with -1 and zeros.
    """
    if compiled(grads):
        from lowcross.kernels.cpu import sparse

        count = sparse.merge_repeats(ids.numpy(), grads.numpy())
        return ids[:count], grads[:count]
    ordered, order = ids.sort(stable=True)
    place = (ordered != ordered.roll(1)).cumsum(dim=0)
    place = place - place[:1]
    rows = torch.full_like(ids, -1).scatter_(0, place, ordered)
    return rows, torch.zeros_like(grads).index_add_(0, place, grads[order])


class RowStep(NamedTuple):
    """The scalars of one step on the table. `lowcross.training.optimiser.TableOptimiser` explains them."""

    rate: float
    memory: float
    epsilon: float
    lag_rate: float


def update_rows(
    table: Tensor, lag: Tensor, energy: Tensor, rows: Tensor, grads: Tensor, grad_scale: Tensor, step: RowStep
) -> None:
    """Step the rows that `merge_repeats` gave. A `grad_scale` of zero skips the step.

    `energy` holds a fading sum of squared gradients, one number a row. `lag` has no columns when
    the weights are not averaged.
    """
    if not compiled(grads):
        go = (rows >= 0) & (grad_scale > 0)
        rows, grads = rows.clamp(min=0), torch.where(go[:, None], grads * grad_scale, 0)
        energy.index_add_(0, rows, go * ((step.memory - 1) * energy[rows] + grads.square().mean(dim=1)))
        change = step.rate * grads / (energy[rows, None].sqrt() + step.epsilon)
        table.index_add_(0, rows, change, alpha=-1)
        lag.index_add_(0, rows, change[:, : lag.shape[1]], alpha=step.lag_rate)
    elif grad_scale > 0:
        from lowcross.kernels.cpu import sparse

        sparse.update_rows(
            table, lag, energy, rows, grads, tuple(map(np.float32, (float(grad_scale), *step)))
        )
