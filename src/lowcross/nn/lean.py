"""The lean cross stack keeps only x0 and each layer's projection, h = x·down, for the backward pass.

A layer's term is h·up + bias, so the wide tensors of all layers can be replayed from those. This file
joins that to autograd. The work is done by `FusedStack` where it applies, and else by `TiledStack`.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from lowcross.kernels import suits_numba
from lowcross.network.spec import NORM_EPSILON
from lowcross.nn.stack import LayerTensors, LayerWeights, LeanStack
from lowcross.nn.tiled import TiledStack

LEAST_FUSED_ROWS = 256  # A smaller batch does not repay packing the weights.
# LayerNorm needs whole rows, so that each thread of the fused kernel keeps a copy of all weights.
MOST_NORMED_WEIGHTS = 1 << 21


def _autocasting(x: Tensor) -> bool:
    return torch.amp.is_autocast_available(x.device.type) and torch.is_autocast_enabled(x.device.type)


def _without_autocast(x: Tensor) -> AbstractContextManager[Any]:
    return torch.autocast(x.device.type, enabled=False) if _autocasting(x) else nullcontext()


def lean_cross(x0: Tensor, weights: Sequence[LayerWeights]) -> Tensor:
    """Run the layers on x0, (rows, width). Under autocast the whole stack runs in the lower precision."""
    if _autocasting(x0):
        dtype = x0.dtype if x0.dtype == torch.float64 else torch.get_autocast_dtype(x0.device.type)
        with _without_autocast(x0):
            return lean_cross(x0.to(dtype), weights).to(x0.dtype)
    tensors: list[Tensor | None] = []
    for down, up, bias, batch_norm, layer_norm in weights:
        gain = None
        if batch_norm and batch_norm.uses_batch(len(x0)):
            # The batch's mean cancels the layer's own bias, whose gradient is therefore zero.
            gain, bias = batch_norm.weight, batch_norm.bias + 0 * bias
        elif batch_norm:
            assert batch_norm.running_mean is not None
            scale = batch_norm.scale()
            up, bias = up * scale, (bias - batch_norm.running_mean) * scale + batch_norm.bias
        out_norm = (layer_norm.weight, layer_norm.bias) if layer_norm else ()
        tensors += LayerTensors(down, up, bias, gain, *out_norm)
    return _LeanCross.apply(x0.contiguous(), weights, *tensors)


def stack_type(x0: Tensor, weights: Sequence[LayerWeights]) -> Any:
    """The `LeanStack` that runs these layers on x0."""
    if not suits_numba(x0) or len(x0) < LEAST_FUSED_ROWS:
        return TiledStack
    if any(layer.layer_norm for layer in weights):
        usual = all(layer.layer_norm and layer.layer_norm.eps == NORM_EPSILON for layer in weights)
        batch_norm = any(layer.batch_norm and layer.batch_norm.uses_batch(len(x0)) for layer in weights)
        if batch_norm or not usual or sum(2 * layer.down.numel() for layer in weights) > MOST_NORMED_WEIGHTS:
            return TiledStack
    from lowcross.nn.fused import FusedStack  # It loads Numba, which a GPU never needs.

    return FusedStack


class _LeanCross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x0: Tensor, weights: Sequence[LayerWeights], *tensors: Any) -> Tensor:
        ctx.weights, ctx.stack_type = weights, stack_type(x0, weights)
        stack: LeanStack = ctx.stack_type(x0, weights, _layers(x0, tensors))
        out = stack.forward()
        ctx.save_for_backward(x0, stack.projections, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x0, projections, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted: let autograd record the first
            inputs: list[Any] = [x0, None, *tensors]
            out = TiledStack(x0, ctx.weights, _layers(x0, tensors)).differentiable()
            wanted = [item for item, needed in zip(inputs, ctx.needs_input_grad, strict=True) if needed]
            computed = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
            return tuple(next(computed) if needed else None for needed in ctx.needs_input_grad)
        with _without_autocast(x0):
            grad_x0, grads = ctx.stack_type(x0, ctx.weights, _layers(x0, tensors), projections).backward(grad)
        return grad_x0, None, *(item for layer in grads for item in layer)


def _layers(x0: Tensor, tensors: Sequence[Tensor | None]) -> list[LayerTensors]:
    """Group the flat arguments of `_LeanCross` by layer, in float64 if x0 is and otherwise in float32."""
    exact = torch.promote_types(x0.dtype, torch.float32)
    size = len(LayerTensors._fields)
    tensors = [None if item is None else item.to(exact).contiguous() for item in tensors]
    return [LayerTensors(*tensors[start : start + size]) for start in range(0, len(tensors), size)]
