"""What the two ways of running a lean cross stack share: its tensors, and BatchNorm.

BatchNorm needs nothing wide, because the statistics of a layer's term follow from those of its projection.
"""

import ctypes
import mmap
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowcross.kernels import suits_numba
from lowcross.nn.norm import BatchNorm

_LEAST_HUGE = 4 << 20  # bytes


class LayerWeights(NamedTuple):
    """One layer, as `lean_cross` takes it."""

    down: Tensor
    up: Tensor
    bias: Tensor
    batch_norm: BatchNorm | None
    layer_norm: nn.LayerNorm | None


class LayerTensors(NamedTuple):
    """One layer's tensors, or their gradients. `gain` is BatchNorm's weight; with it `bias` is its bias."""

    down: Any
    up: Any
    bias: Any
    gain: Any = None
    out_gain: Any = None  # LayerNorm's weight
    out_bias: Any = None


def fresh_like(x: Tensor) -> Tensor:
    """An empty tensor. As NumPy does, it asks Linux for huge pages, since small ones are slow to fault in."""
    out = torch.empty_like(x)
    if suits_numba(out) and out.nbytes >= _LEAST_HUGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -out.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(out.data_ptr() + skipped), ctypes.c_size_t(out.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return out


def _fold(projection: Tensor, up: Tensor, gain: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    """BatchNorm(h·up) as h·up' + bias'. Returns up', bias', and the batch's mean and variance."""
    projection = projection.to(up.dtype)
    centre = projection.mean(dim=0)
    covariance = (projection - centre).T @ (projection - centre) / len(projection)  # (rank, rank)
    mean = centre @ up
    variance = ((covariance @ up) * up).sum(dim=0).clamp(min=0)
    scale = gain * torch.rsqrt(variance + eps)
    return up * scale, bias - mean * scale, mean, variance


class LeanStack(ABC):
    """The state of one pass. `ups` and `biases` are the layers' own, or have BatchNorm folded into them."""

    grads: list[LayerTensors]
    grad_projections: Tensor

    def __init__(
        self,
        x0: Tensor,
        modules: Sequence[LayerWeights],
        layers: list[LayerTensors],
        projections: Tensor | None,
        factor_type: torch.dtype,
    ) -> None:
        self.x0, self.modules, self.layers, self.depth = x0, modules, layers, len(layers)
        shape = self.depth, len(x0), layers[0].down.shape[1]
        self.projections = x0.new_empty(shape, dtype=factor_type) if projections is None else projections
        self.downs = [layer.down.to(factor_type) for layer in layers]
        self.ups = [layer.up.to(factor_type) for layer in layers]
        self.biases = [layer.bias for layer in layers]
        self.batch_norm = any(layer.gain is not None for layer in layers)
        self.layer_norm = layers[0].out_gain is not None

    @abstractmethod
    def forward(self) -> Tensor:
        """The output. It also fills the `projections`, which the backward pass needs."""

    @abstractmethod
    def backward(self, grad: Tensor) -> tuple[Tensor, list[LayerTensors]]:
        """The gradients of x0 and of the layers' tensors."""

    def folded(self, index: int, projection: Tensor, layer: LayerTensors) -> tuple[Tensor, ...]:
        norm = self.modules[index].batch_norm
        assert norm is not None
        return _fold(projection, layer.up, layer.gain, layer.bias, norm.eps)

    def fold_batch_norm(self, index: int) -> tuple[Tensor, Tensor]:
        """Put BatchNorm into the layer's factor and bias. Returns the term's mean and variance."""
        up, bias, mean, variance = self.folded(index, self.projections[index], self.layers[index])
        self.ups[index] = up.to(self.ups[index].dtype)
        self.biases[index] = bias
        return mean, variance

    def track(self, module: LayerWeights, mean: Tensor, variance: Tensor) -> None:
        """Update BatchNorm's running statistics as its own forward pass would."""
        norm: Any = module.batch_norm
        norm.num_batches_tracked += 1
        momentum = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        unbiased = variance * len(self.x0) / (len(self.x0) - 1)
        norm.running_mean.lerp_((mean + module.bias).to(norm.running_mean.dtype), momentum)
        norm.running_var.lerp_(unbiased.to(norm.running_var.dtype), momentum)

    def unfold_gradients(self, index: int) -> None:
        """Turn the gradients of the folded factor and bias into those of what they were folded from."""
        layer, grads = self.layers[index], self.grads[index]
        sources = (self.projections[index], layer.up, layer.gain)
        projection, up, gain = (item.detach().requires_grad_() for item in sources)
        with torch.enable_grad():
            folded = self.folded(index, projection, layer._replace(up=up, gain=gain))[:2]
        grad_projection, grad_up, grad_gain = torch.autograd.grad(
            folded, (projection, up, gain), (grads.up, grads.bias)
        )
        self.grad_projections[index] += grad_projection
        self.grads[index] = grads._replace(up=grad_up, gain=grad_gain)
