"""The click network. The DCN and every baseline are arrangements of the same few parts."""

from typing import Any

import torch
from torch import Tensor, nn

from lowcross.kernels.dense import add_dots, dots_backward
from lowcross.nn.embeddings import Embeddings
from lowcross.nn.norm import BatchNorm


class _Head(torch.autograd.Function):
    """A linear layer with one output. Each input meets its own part of the weight, so none is copied."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, *inputs: Tensor) -> Tensor:
        logits = bias.expand(len(inputs[0])).clone()
        parts = weight[0].split([x.shape[1] for x in inputs])
        for x, part in zip(inputs, parts, strict=True):
            add_dots(x, part, logits)
        ctx.save_for_backward(*inputs)
        ctx.parts = parts
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        grad, pairs = grad.contiguous(), zip(ctx.saved_tensors, ctx.parts, strict=True)
        grad_inputs, grad_parts = zip(*(dots_backward(grad, x, part) for x, part in pairs), strict=True)
        return torch.cat(grad_parts)[None], grad.sum(dim=0, keepdim=True), *grad_inputs


class Network(nn.Module):
    """(ids, values) -> logits, (rows,).

    Args:
        embeddings: Makes x0.
        branches: Modules on x0. One linear head reads their outputs, joined.
        joined_width: The sum of their output widths.
        input_norm: Put BatchNorm on x0.
        pairwise: Add the dot products of all pairs of embeddings, as a factorisation machine does.
    """

    pairwise: Tensor | None

    def __init__(
        self,
        embeddings: Embeddings,
        branches: dict[str, nn.Module],
        joined_width: int,
        input_norm: bool = False,
        pairwise: bool = False,
    ) -> None:
        super().__init__()
        self.embeddings = embeddings
        self.register_buffer("pairwise", torch.tensor(0.5) if pairwise else None)  # the factor on that sum
        self.input_norm = BatchNorm(embeddings.width) if input_norm else nn.Identity()
        self.branches = nn.ModuleDict(branches)
        self.head = nn.Linear(joined_width, 1)

    def forward(self, ids: Tensor, values: Tensor) -> Tensor:
        return self.logits(self.embeddings(ids, values))

    @torch.no_grad()
    def calibrate(self, slope: float, shift: float) -> None:
        """Make the network return slope * logit + shift in place of each logit."""
        self.head.weight *= slope
        self.head.bias.mul_(slope).add_(shift)
        if self.pairwise is not None:
            self.pairwise *= slope

    def logits(self, x0: Tensor) -> Tensor:
        """Everything after the embeddings."""
        x0 = self.input_norm(x0)
        outputs = (branch(x0).contiguous() for branch in self.branches.values())
        logits: Tensor = _Head.apply(self.head.weight, self.head.bias, *outputs)
        if self.pairwise is not None:
            size = self.embeddings.size
            fields = x0[:, self.embeddings.plain :].unflatten(1, (-1, size)).to(logits.dtype)
            products = fields.sum(dim=1).square() - fields.square().sum(dim=1)
            logits = logits + self.pairwise * products.sum(dim=1)
        return logits
