"""The deep tower: linear layers with ReLU and dropout."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lowcross.kernels import backend_for
from lowcross.nn.norm import BatchNorm


class _Activate(torch.autograd.Function):
    """dropout(relu(x + bias)) in one pass over x, in place. The output doubles as the mask."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor, dropout: float) -> Tensor:
        ctx.mark_dirty(backend_for(x).activate(x, bias, dropout))
        ctx.save_for_backward(x)
        ctx.dropout = dropout
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        grad_x, grad_bias = backend_for(grad).activate_backward(grad.contiguous(), y, ctx.dropout)
        return grad_x, grad_bias, None


class Tower(nn.Module):
    """(rows, width) -> (rows, sizes[-1]), with dropout after every layer but the last."""

    def __init__(self, width: int, sizes: Sequence[int], dropout: float, batch_norm: bool = False) -> None:
        super().__init__()
        self.dropout = dropout
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in pairwise([width, *sizes]))
        self.norms = nn.ModuleList(BatchNorm(size, affine=False) for size in sizes if batch_norm)

    def forward(self, x: Tensor) -> Tensor:
        for index, layer in enumerate(self.layers):
            x = x @ layer.weight.T  # type: ignore[operator]
            if self.norms:
                x = self.norms[index](x)
            dropping = self.training and index + 1 < len(self.layers)
            x = _Activate.apply(x, layer.bias, self.dropout if dropping else 0.0)
        return x
