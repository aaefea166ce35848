"""Operations of the cross stack, tower, head and optimiser, on contiguous tensors."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lowcross.kernels import MANY_ROWS, compiled


def gate(x0: Tensor, term: Tensor, bias: Tensor, x: Tensor, out: Tensor) -> Tensor:
    """out = x0 * (term + bias) + x. `out` may be `x`."""
    if not compiled(x0):
        return torch.addcmul(x, x0, term + bias.to(term.dtype), out=out)
    from lowcross.kernels.cpu import dense

    dense.gate(x0, term, bias, None if x is out else x, out)
    return out


def gate_backward(grad: Tensor, x0: Tensor, term: Tensor, bias: Tensor, grad_x0: Tensor, add: bool) -> Tensor:
    """Write (or add) x0's gradient to `grad_x0`, replace `term` by its gradient, and return the bias's."""
    if not compiled(x0):
        term += bias
        if add:
            grad_x0.addcmul_(grad, term)
        else:
            torch.mul(grad, term, out=grad_x0)
        return torch.mul(grad, x0, out=term).sum(dim=0, dtype=bias.dtype)
    from lowcross.kernels.cpu import dense

    sums = _block_sums(x0)
    dense.gate_backward(grad, x0, term, bias, grad_x0, add, sums)
    return sums.sum(dim=0)


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x·weight.T. Scoring takes oneDNN for it, since PyTorch's usual MKL leaves AMD's AVX-512 unused."""
    scoring = torch.is_inference_mode_enabled() and len(x) >= MANY_ROWS
    if scoring and compiled(x) and torch.backends.mkldnn.is_available():
        return torch.nn.functional.linear(x.to_mkldnn(), weight).to_dense()
    return x @ weight.T


def activate(x: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """x = dropout(relu(x + bias)), in place."""
    if not compiled(x):
        return torch.nn.functional.dropout(x.add_(bias).relu_(), dropout, inplace=True)
    from lowcross.kernels.cpu import dense

    dense.activate(x, bias, float(dropout), int(torch.randint(2**31, ())) if dropout else 0)
    return x


def activate_backward(grad: Tensor, y: Tensor, dropout: float) -> tuple[Tensor, Tensor]:
    """The gradients of `activate`'s input and bias, from its output `y`."""
    if not compiled(y):
        out = grad * (y > 0) / (1 - dropout)
        return out, out.sum(dim=0, dtype=torch.promote_types(y.dtype, torch.float32))
    from lowcross.kernels.cpu import dense

    out, sums = torch.empty_like(y), _block_sums(y)
    dense.activate_backward(grad, y, float(dropout), out, sums)
    return out, sums.sum(dim=0)


def add_dots(x: Tensor, weight: Tensor, logits: Tensor) -> None:
    """logits += x·weight. The weight and the logits may be more precise than x."""
    if not compiled(x):
        logits += x @ weight.to(x.dtype)
        return
    from lowcross.kernels.cpu import dense

    dense.add_dots(x, weight, logits)


def dots_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `add_dots`'s x and weight, from that of the logits."""
    if not compiled(x):
        grad = grad.to(x.dtype)
        return grad.outer(weight.to(x.dtype)), (grad @ x).to(weight.dtype)
    from lowcross.kernels.cpu import dense

    grad_x, sums = torch.empty_like(x), _block_sums(x)
    dense.dots_backward(grad, x, weight, grad_x, sums)
    return grad_x, sums.sum(dim=0)


def _block_sums(x: Tensor) -> Tensor:
    from lowcross.kernels.cpu.jit import BLOCK

    return x.new_zeros(-(-len(x) // BLOCK), x.shape[1], dtype=torch.float32)


class AdamStep(NamedTuple):
    """The scalars of one step, with bias correction folded into `rate` and `epsilon`."""

    rate: float
    beta1: float
    beta2: float
    epsilon: float
    l2: float  # weight decay as a part of the gradient
    shrink: float  # decoupled weight decay, as a factor
    blend: float  # the new weights' share of the moving average


def adam(
    weight: Tensor,
    grad: Tensor,
    mean: Tensor,
    square: Tensor,
    average: Tensor,
    grad_scale: Tensor,
    step: AdamStep,
) -> None:
    """Update flat vectors in place. A `grad_scale` of zero skips the step, without asking the host."""
    if not compiled(weight):
        go = (grad_scale > 0).to(weight.dtype)
        g = (grad * grad_scale).nan_to_num_(0, 0, 0).add_(weight, alpha=step.l2)
        mean.lerp_(g, go * (1 - step.beta1))
        square.lerp_(g * g, go * (1 - step.beta2))
        weight -= go * ((1 - step.shrink) * weight + step.rate * mean / (square.sqrt() + step.epsilon))
        average.lerp_(weight, go * step.blend)
    elif grad_scale > 0:
        from lowcross.kernels.cpu import dense

        dense.adam(weight, grad, mean, square, average, tuple(map(np.float32, (float(grad_scale), *step))))
