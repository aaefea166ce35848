"""Runs a whole lean cross stack as one CPU kernel each way. This side packs the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowcross.jit import cross
from lowcross.jit.compiler import BLOCK
from lowcross.jit.product import LANES
from lowcross.kernels.cpu import launch


class FusedStack:
    """x' = x0 * (x·down·up + bias) + x for each layer, with float32 sums whatever x0's dtype."""

    def __init__(self, weights: Sequence[Sequence[Tensor]]) -> None:
        downs, ups, biases = zip(*weights, strict=True)
        self.depth = len(downs)
        self.width, self.rank = downs[0].shape
        wider, higher = -self.width % BLOCK, -self.rank % LANES
        factors = downs[0].new_zeros(2, self.depth, self.width + wider, self.rank + higher)
        factors[0, :, : self.width, : self.rank] = torch.stack(downs)
        factors[1, :, : self.width, : self.rank] = torch.stack(ups).mT
        self.tall = factors.unflatten(2, (-1, BLOCK))
        self.flat = self.tall.mT.contiguous()
        self.biases = pad(torch.stack(biases), (0, wider)).view(self.depth, -1, BLOCK)

    def _scratch(self, x0: Tensor, arrays: int) -> tuple[Tensor, Tensor]:
        """For each worker, this many arrays of panels, and two buffers to round factors to bfloat16 in."""
        panels, block, rank = self.tall.shape[2:]
        workers = min(torch.get_num_threads(), -(-len(x0) // block))
        size = block * max(block, rank) // 2 if x0.dtype == torch.bfloat16 else 0
        buffers = x0.new_empty(workers, 2, size, dtype=torch.int32)
        return self.tall.new_empty(workers, arrays, panels, block, block), buffers

    def forward(self, x0: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the projections that the backward pass needs."""
        block, rank = self.tall.shape[3:]
        out = torch.empty_like(x0)
        projections = self.tall.new_empty(-(-len(x0) // block), self.depth, block, rank)
        launch(cross.forward, x0, self.tall, self.flat, self.biases, projections, out, *self._scratch(x0, 3))
        return out, projections

    def backward(
        self, x0: Tensor, projections: Tensor, grad: Tensor
    ) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
        """The gradients of x0, and of each layer's down, up and bias."""
        grad_x0 = torch.empty_like(x0)
        scratch, buffers = self._scratch(x0, self.depth + 5)
        sums = [
            item.new_empty(len(scratch), *item.shape) for item in (self.tall, self.biases, projections[0])
        ]
        weights = self.tall, self.flat, self.biases
        launch(cross.backward, x0, grad.contiguous(), projections, *weights, grad_x0, *sums, scratch, buffers)
        downs, ups = sums[0].sum(dim=0).flatten(2, 3)[:, :, : self.width, : self.rank]
        biases = sums[1].sum(dim=0).flatten(1)[:, : self.width]
        return grad_x0, list(zip(downs, ups.mT, biases, strict=True))
