"""The deep tower: linear layers with ReLU and dropout."""

from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from lowcross.kernels import backend_for
from lowcross.kernels.reference import dropout_mask
from lowcross.network.blocks import TowerSpec
from lowcross.nn.norm import BatchNorm


class _Activate(torch.autograd.Function):
    """dropout(relu(x + bias)) in one pass over x, in place. The output doubles as the mask."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor, dropout: float, generator: torch.Generator | None
    ) -> Tensor:
        ctx.mark_dirty(backend_for(x).activate(x, bias, dropout, generator))
        ctx.save_for_backward(x)
        ctx.dropout = dropout
        return x

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (y,) = ctx.saved_tensors
        grad_x, grad_bias = backend_for(grad).activate_backward(grad.contiguous(), y, ctx.dropout)
        return grad_x, grad_bias, None, None


class Dropout(nn.Dropout):
    """Dropout that can be given a generator of its own."""

    generator: torch.Generator | None = None

    def forward(self, x: Tensor) -> Tensor:
        return x * dropout_mask(x, self.p, self.generator) if self.training and self.p else x


class Tower(nn.Module):
    """(rows, width) -> (rows, sizes[-1])"""

    def __init__(self, tower: TowerSpec) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(*shape) for shape in pairwise([tower.width, *tower.sizes]))
        self.norms = nn.ModuleList(BatchNorm(size, affine=False) for size in tower.sizes if tower.batch_norm)
        self.dropouts = nn.ModuleList(map(Dropout, tower.dropouts))

    def forward(self, x: Tensor) -> Tensor:
        for index, (layer, dropout) in enumerate(zip(self.layers, self.dropouts, strict=True)):
            x = x @ layer.weight.T  # type: ignore[operator]
            if self.norms:
                x = self.norms[index](x)
            x = _Activate.apply(x, layer.bias, dropout.p if self.training else 0.0, dropout.generator)
        return x
