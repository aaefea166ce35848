"""The lean cross stack as one kernel each way, on the CPU. This side packs the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowcross.kernels import MANY_ROWS, compiled

# Each thread keeps its own copy of the weights' gradients. Past this size, memory counts for more.
MOST_WEIGHTS = 1 << 21


def fusable(x0: Tensor, layers: int, rank: int) -> bool:
    """Whether `FusedStack` serves a stack without norms."""
    return compiled(x0) and len(x0) >= MANY_ROWS and 2 * layers * rank * x0.shape[1] <= MOST_WEIGHTS


class FusedStack:
    """x' = x0 * (x·down·up + bias) + x for each layer, with float32 sums whatever x0's dtype."""

    def __init__(self, weights: Sequence[Sequence[Tensor]]) -> None:
        from lowcross.kernels.cpu.jit import BLOCK
        from lowcross.kernels.cpu.product import LANES

        downs, ups, biases = zip(*weights, strict=True)
        self.depth, (self.width, self.rank) = len(downs), downs[0].shape
        wider, higher = -self.width % BLOCK, -self.rank % LANES
        factors = downs[0].new_zeros(2, self.depth, self.width + wider, self.rank + higher)
        factors[0, :, : self.width, : self.rank] = torch.stack(downs)
        factors[1, :, : self.width, : self.rank] = torch.stack(ups).mT
        self.tall = factors.unflatten(2, (-1, BLOCK))
        self.flat = self.tall.mT.contiguous()
        self.biases = pad(torch.stack(biases), (0, wider)).view(self.depth, -1, BLOCK)

    def _scratch(self, x0: Tensor, arrays: int) -> tuple[Tensor, Tensor]:
        """For each worker, so many arrays of panels, and for bfloat16 room to round factors in."""
        panels, block, rank = self.tall.shape[2:]
        workers = min(torch.get_num_threads(), -(-len(x0) // block))
        room = block * max(block, rank) // 2 if x0.dtype == torch.bfloat16 else 0
        rooms = x0.new_empty(workers, 2, room, dtype=torch.int32)
        return self.tall.new_empty(workers, arrays, panels, block, block), rooms

    def forward(self, x0: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the codes that the backward pass needs."""
        from lowcross.kernels.cpu import cross

        block, rank = self.tall.shape[3:]
        out, codes = torch.empty_like(x0), self.tall.new_empty(-(-len(x0) // block), self.depth, block, rank)
        cross.forward(x0, self.tall, self.flat, self.biases, codes, out, *self._scratch(x0, 3))
        return out, codes

    def backward(self, x0: Tensor, codes: Tensor, grad: Tensor) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
        """The gradients of x0, and of each layer's down, up and bias."""
        from lowcross.kernels.cpu import cross

        grad_x0, (scratch, rooms) = torch.empty_like(x0), self._scratch(x0, self.depth + 5)
        sums = [item.new_empty(len(scratch), *item.shape) for item in (self.tall, self.biases, codes[0])]
        cross.backward(
            x0, grad.contiguous(), codes, self.tall, self.flat, self.biases, grad_x0, *sums, scratch, rooms
        )
        downs, ups = sums[0].sum(dim=0).flatten(2, 3)[:, :, : self.width, : self.rank]
        biases = sums[1].sum(dim=0).flatten(1)[:, : self.width]
        return grad_x0, list(zip(downs, ups.mT, biases, strict=True))
