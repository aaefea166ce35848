"""The network as it trains in PyTorch: a module for each of the spec's operations."""

from typing import Any, assert_never

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from lowcross.arrays import Arrays
from lowcross.kernels import backend_for, reference
from lowcross.network import blocks
from lowcross.network.operations import follow
from lowcross.network.spec import POSITION_SCALE, NetworkSpec
from lowcross.nn.cross import CrossLayer, CrossNet, VectorCrossNet
from lowcross.nn.embeddings import Embeddings
from lowcross.nn.norm import BatchNorm
from lowcross.nn.tower import Dropout, Tower


class _Dots(torch.autograd.Function):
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


class _Head(nn.Linear):
    def forward(self, *inputs: Tensor) -> Tensor:
        return _Dots.apply(self.weight, self.bias, *(x.contiguous() for x in inputs))


class _Pairwise(nn.Module):
    def __init__(self, block: blocks.PairwiseSpec) -> None:
        super().__init__()
        self.block, self.value = block, nn.Buffer(torch.empty(block.outputs))

    def forward(self, logits: Tensor, x0: Tensor) -> Tensor:
        fields = x0[:, self.block.layout.dense :].unflatten(1, (-1, self.block.size)).to(logits.dtype)
        products = fields.sum(dim=1).square() - fields.square().sum(dim=1)
        return logits + self.value * products.sum(dim=1, keepdim=True)


class _Position(nn.Module):
    def __init__(self, block: blocks.PositionSpec) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.empty(block.positions, block.outputs))

    def forward(self, logits: Tensor, positions: Tensor | None) -> Tensor:
        return (
            logits if positions is None else logits + POSITION_SCALE * self.value.index_select(0, positions)
        )


def _module(block: blocks.Block) -> nn.Module:
    match block:
        case blocks.EmbeddingSpec():
            return Embeddings(block)
        case blocks.BatchNormSpec():
            return BatchNorm(block.width, affine=block.affine)
        case blocks.CrossSpec():
            return CrossNet(**vars(block))
        case blocks.VectorCrossSpec():
            return VectorCrossNet(**vars(block))
        case blocks.TowerSpec():
            return Tower(block)
        case blocks.HeadSpec():
            return _Head(sum(block.widths), block.outputs)
        case blocks.PairwiseSpec():
            return _Pairwise(block)
        case blocks.PositionSpec():
            return _Position(block)
    assert_never(block)


class _Uninitialised(TorchFunctionMode):
    """Modules that this thread builds in the block draw no weights, since they are about to be given some."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        return kwargs["tensor"] if "generator" in kwargs and "tensor" in kwargs else func(*args, **kwargs)


class Network(nn.Module):
    """x0 -> logits, (rows, labels). The first operation, `embeddings`, makes x0 outside autograd."""

    def __init__(self, spec: NetworkSpec, weights: Arrays) -> None:
        super().__init__()
        self.operations = spec.operations
        with _Uninitialised():
            self.steps = nn.ModuleList(_module(block) for _, block, _ in self.operations)
        for name, tensor in self.stored().items():
            tensor.data = torch.from_numpy(weights[name]).to(tensor.dtype).reshape(tensor.shape)
        for layer in [module for module in self.modules() if isinstance(module, CrossLayer)]:
            layer.dropout = Dropout(layer.dropout.p)

    @property
    def embeddings(self) -> Embeddings:
        assert isinstance(self.steps[0], Embeddings)
        return self.steps[0]

    def stored(self) -> dict[str, Tensor]:
        """The parameters and buffers, by their names in `NetworkSpec.shapes`."""
        return {
            f"{operation.name}.{key}".removesuffix(".value"): tensor
            for operation, module in zip(self.operations, self.steps, strict=True)
            for key, tensor in module.state_dict(keep_vars=True).items()
        }

    def drop_with(self, generator: torch.Generator) -> None:
        """Make dropout draw from this generator, since all threads share PyTorch's global one."""
        for module in self.modules():
            if isinstance(module, Dropout):
                module.generator = generator

    def use_fast_paths(self, fast: bool) -> None:
        """Choose between the lean cross stack with the table's kernels, and their plain twins."""
        self.embeddings.backend_for = backend_for if fast else lambda _: reference
        for module in self.modules():
            if isinstance(module, CrossNet):
                module.lean = fast

    def forward(self, x0: Tensor, positions: Tensor | None = None) -> Tensor:
        return follow(self.operations[1:], list(self.steps)[1:], embeddings=x0, positions=positions)
