"""The plain twin of every kernel. None of them asks the device for a value, so a GPU never waits.

`ids` is (rows, slots) and holds table rows, with -1 in an empty slot. Field f owns the slots from
`starts[f]` to `starts[f + 1]`. x0 is (rows, dense values + fields * size).
On a GPU, the scalars of a step come as tensors.
"""

import torch
from torch import Tensor

from lowcross.schema.updates import AdamStep, RowStep


def gate(x0: Tensor, term: Tensor, bias: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """out = x0 * (term + bias) + x. `out` may be `x`."""
    return torch.addcmul(x, x0, term + bias.to(term.dtype), out=out)


def gate_backward(grad: Tensor, x0: Tensor, term: Tensor, bias: Tensor, grad_x0: Tensor, add: bool) -> Tensor:
    """Write (or add) x0's gradient to `grad_x0`, replace `term` by its gradient, and return the bias's."""
    term += bias
    if add:
        grad_x0.addcmul_(grad, term)
    else:
        torch.mul(grad, term, out=grad_x0)
    return torch.mul(grad, x0, out=term).sum(dim=0, dtype=bias.dtype)


def dropout_mask(x: Tensor, dropout: float, generator: torch.Generator | None) -> Tensor:
    """For each element, 0 with a chance of `dropout`, and otherwise the factor that keeps the mean."""
    return torch.empty_like(x).bernoulli_(1 - dropout, generator=generator).div_(1 - dropout)


def activate(x: Tensor, bias: Tensor, dropout: float, generator: torch.Generator | None = None) -> Tensor:
    """x = dropout(relu(x + bias)), in place."""
    x.add_(bias).relu_()
    return x.mul_(dropout_mask(x, dropout, generator)) if dropout else x


def activate_backward(grad: Tensor, y: Tensor, dropout: float) -> tuple[Tensor, Tensor]:
    """The gradients of `activate`'s input and bias, from its output `y`."""
    out = grad * (y > 0) / (1 - dropout)
    return out, out.sum(dim=0, dtype=torch.promote_types(y.dtype, torch.float32))


def add_dots(x: Tensor, weight: Tensor, logits: Tensor) -> None:
    """logits += x·weight.T. The weight and the logits may be more precise than x."""
    logits += x @ weight.to(x.dtype).T


def dots_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `add_dots`'s x and weight, from that of the logits."""
    grad = grad.to(x.dtype)
    return grad @ weight.to(x.dtype), (grad.T @ x).to(weight.dtype)


def adam(state: tuple[Tensor, ...], grad: Tensor, grad_scale: Tensor, step: AdamStep) -> None:
    """Update the flat weights, their two moments and their average. A `grad_scale` of 0 skips the step."""
    weight, mean, square, average = state
    go = (grad_scale > 0).to(weight.dtype)
    g = (grad * grad_scale).nan_to_num_(0, 0, 0) + step.l2 * weight
    mean.lerp_(g, go * (1 - step.beta1))
    square.lerp_(g * g, go * (1 - step.beta2))
    weight -= go * ((1 - step.shrink) * weight + step.rate * mean / (square.sqrt() + step.epsilon))
    average.lerp_(weight, go * step.blend)


def _pooling(ids: Tensor, starts: Tensor) -> tuple[Tensor, Tensor]:
    """The field of each slot, and each id's share of its field's mean."""
    slots = torch.arange(ids.shape[1], device=ids.device)
    field = torch.searchsorted(starts, slots, right=True) - 1
    filled = (ids >= 0).float()
    counts = filled.new_zeros(len(ids), len(starts) - 1).index_add_(1, field, filled)
    return field, filled / counts.clamp(min=1)[:, field]


def gather(
    table: Tensor, scale: float, ids: Tensor, starts: Tensor, values: Tensor, dense: int, x0: Tensor
) -> None:
    """Fill x0 with the first `dense` values, then with each field's mean embedding times `scale`."""
    field, share = _pooling(ids, starts)
    pooled = table.new_zeros(len(ids), len(starts) - 1, table.shape[1])
    pooled.index_add_(1, field, table[ids.clamp(min=0)] * (scale * share[..., None]))
    x0.copy_(torch.cat([values[:, :dense], pooled.flatten(start_dim=1)], dim=1))


def spread(grad: Tensor, ids: Tensor, starts: Tensor, size: int) -> Tensor:
    """The gradient of each slot's table row, (rows * slots, size), given x0's."""
    field, share = _pooling(ids, starts)
    fields = len(starts) - 1
    by_field = grad[:, grad.shape[1] - fields * size :].reshape(len(grad), fields, size)
    return (by_field[:, field] * share[..., None]).flatten(end_dim=1)


def _between(knots: Tensor, values: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The lower knot's row among all curves' knots, the way to the next one, and the columns in x0."""
    curves, count, size = knots.shape
    positions = values[:, values.shape[1] - curves :]
    low = positions.long().clamp(max=count - 2)
    columns = offsets[:, None] + torch.arange(size, device=knots.device)
    return low + count * torch.arange(curves, device=knots.device), (positions - low)[..., None], columns


def add_curves(knots: Tensor, values: Tensor, offsets: Tensor, x0: Tensor) -> None:
    """Add piecewise-linear embeddings to x0. `knots` is (curves, knots, size)."""
    low, part, columns = _between(knots, values, offsets)
    flat = knots.flatten(end_dim=1)
    x0[:, columns] += (flat[low] + part * (flat[low + 1] - flat[low])).to(x0.dtype)


def curves_backward(grad: Tensor, values: Tensor, offsets: Tensor, grad_knots: Tensor) -> None:
    """Add the knots' gradient to `grad_knots`, given x0's."""
    low, part, columns = _between(grad_knots, values, offsets)
    flat, points = grad_knots.flatten(end_dim=1), grad[:, columns].to(grad_knots.dtype)
    flat.index_add_(0, low.flatten(), (points * (1 - part)).flatten(end_dim=1))
    flat.index_add_(0, low.flatten() + 1, (points * part).flatten(end_dim=1))


def merge_repeats(ids: Tensor, grads: Tensor) -> tuple[Tensor, Tensor]:
    """Sum the gradients of equal ids. The result may overwrite the arguments, or be padded with the id -1."""
    ordered, order = ids.sort(stable=True)
    place = (ordered != ordered.roll(1)).cumsum(dim=0)
    place = place - place[:1]
    rows = torch.full_like(ids, -1).scatter_(0, place, ordered)
    return rows, torch.zeros_like(grads).index_add_(0, place, grads[order])


def update_rows(
    state: tuple[Tensor, ...], rows: Tensor, grads: Tensor, grad_scale: Tensor, step: RowStep
) -> None:
    """Step the rows that `merge_repeats` gave. A `grad_scale` of 0 skips the step.

    The state is the table; its `lag`, which has no columns unless the weights are averaged;
    and a fading sum of squared gradients for each row.
    """
    table, lag, squares = state
    go = (rows >= 0) & (grad_scale > 0)
    rows = rows.clamp(min=0)
    grads = torch.where(go[:, None], grads * grad_scale, 0)
    squares.index_add_(0, rows, go * ((step.beta - 1) * squares[rows] + grads.square().mean(dim=1)))
    change = step.rate * grads / (squares[rows, None].sqrt() + step.epsilon)
    table.index_add_(0, rows, change, alpha=-1)
    lag.index_add_(0, rows, step.lag_rate * change[:, : lag.shape[1]])
