"""The network as it trains. The DCN and every baseline are arrangements of the same few parts."""

from typing import Any

import torch
from torch import Tensor, nn

from lowcross.kernels import backend_for
from lowcross.kernels.randomness import dropout_mask
from lowcross.network.spec import POSITION_SCALE, CrossSpec, NetworkSpec, TowerSpec, VectorCrossSpec
from lowcross.nn.cross import CrossLayer, CrossNet, VectorCrossNet
from lowcross.nn.embeddings import Embeddings
from lowcross.nn.norm import BatchNorm
from lowcross.nn.tower import Tower

_MODULES = {CrossSpec: CrossNet, VectorCrossSpec: VectorCrossNet, TowerSpec: Tower}


class _Head(torch.autograd.Function):
    """A linear layer with few outputs. Each input meets its own part of the weight, so none is copied."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, bias: Tensor, *inputs: Tensor) -> Tensor:
        logits = bias.repeat(len(inputs[0]), 1)
        ctx.parts = [part.contiguous() for part in weight.split([x.shape[1] for x in inputs], dim=1)]
        for x, part in zip(inputs, ctx.parts, strict=True):
            backend_for(x).add_dots(x, part, logits)
        ctx.save_for_backward(*inputs)
        return logits

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        grad = grad.contiguous()
        pairs = zip(ctx.saved_tensors, ctx.parts, strict=True)
        grads = [backend_for(x).dots_backward(grad, x, part) for x, part in pairs]
        grad_inputs, grad_parts = zip(*grads, strict=True)
        return torch.cat(grad_parts, dim=1), grad.sum(dim=0), *grad_inputs


class _Dropout(nn.Dropout):
    """Dropout that draws from the training run's own generator."""

    def forward(self, x: Tensor) -> Tensor:
        return x * dropout_mask(x, self.p) if self.training and self.p else x


class Network(nn.Module):
    """x0 -> logits, (rows, labels). Its `embeddings` make x0, and `training.initial` draws its weights."""

    pairwise: Tensor | None  # the factor on a factorisation machine's sum of products

    def __init__(self, spec: NetworkSpec) -> None:
        super().__init__()
        self.embeddings = Embeddings(spec)
        self.register_buffer("pairwise", torch.empty(spec.outputs) if spec.pairwise else None)
        self.input_norm = BatchNorm(spec.width) if spec.input_norm else nn.Identity()
        self.branches = nn.ModuleDict()
        for name, blocks in spec.branches.items():
            modules = [_MODULES[type(block)](**vars(block)) for block in blocks]
            self.branches[name] = modules[0] if len(modules) == 1 else nn.Sequential(*modules)
        for layer in [module for module in self.modules() if isinstance(module, CrossLayer)]:
            layer.dropout = _Dropout(layer.dropout.p)
        self.head = nn.Linear(sum(map(spec.output_width, spec.branches)), spec.outputs)
        self.position = nn.Parameter(torch.zeros(spec.positions, spec.outputs)) if spec.positions else None

    def forward(self, x0: Tensor, positions: Tensor | None = None) -> Tensor:
        x0 = self.input_norm(x0)
        outputs = (branch(x0).contiguous() for branch in self.branches.values())
        logits: Tensor = _Head.apply(self.head.weight, self.head.bias, *outputs)
        if self.pairwise is not None:
            fields = x0[:, self.embeddings.dense :].unflatten(1, (-1, self.embeddings.size)).to(logits.dtype)
            products = fields.sum(dim=1).square() - fields.square().sum(dim=1)
            logits = logits + self.pairwise * products.sum(dim=1, keepdim=True)
        if self.position is not None and positions is not None:
            logits = logits + POSITION_SCALE * self.position.index_select(0, positions)
        return logits
