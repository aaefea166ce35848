"""The lean cross stack as one kernel each way, for float32 on the CPU. This side packs the weights."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from lowcross.kernels import compiled

# Each thread keeps its own copy of the weights' gradients. Past this size, memory counts for more.
MOST_WEIGHTS = 1 << 19


def fusable(x0: Tensor, layers: int, rank: int) -> bool:
    """Whether `FusedStack` serves a stack without norms. Only large training batches repay compiling it."""
    worthwhile = (
        torch.is_grad_enabled() and len(x0) >= 512 and 2 * layers * rank * x0.shape[1] <= MOST_WEIGHTS
    )
    return worthwhile and compiled(x0) and x0.dtype == torch.float32


class FusedStack:
    """One pass of x' = x0 * (x·down·up + bias) + x. The backward pass is given the forward one's `codes`."""

    def __init__(self, x0: Tensor, weights: Sequence[Sequence[Tensor]], codes: Tensor | None = None) -> None:
        from lowcross.kernels.cpu.jit import BLOCK
        from lowcross.kernels.cpu.product import LANES

        downs, ups, biases = (torch.stack(tensors) for tensors in zip(*weights, strict=True))
        self.x0, (self.depth, self.width, self.rank) = x0, downs.shape
        wider, higher, panels = -self.width % BLOCK, -self.rank % LANES, (-1, BLOCK)
        self.downs = pad(downs, (0, higher, 0, wider)).unflatten(1, panels)
        self.ups = pad(ups, (0, wider, 0, higher)).unflatten(2, panels).transpose(1, 2).contiguous()
        self.biases = pad(biases, (0, wider)).unflatten(1, panels)
        shape = (-(-len(x0) // BLOCK), self.depth, BLOCK, self.rank + higher)
        self.codes = x0.new_empty(shape) if codes is None else codes
        self.workers = min(torch.get_num_threads(), len(self.codes))

    def _scratch(self, arrays: int) -> Tensor:
        _, panels, block = self.biases.shape
        return self.x0.new_empty(self.workers, arrays, panels, block, block)

    def forward(self) -> Tensor:
        from lowcross.kernels.cpu import cross

        out = torch.empty_like(self.x0)
        cross.forward(self.x0, self.downs, self.ups, self.biases, self.codes, out, self._scratch(3))
        return out

    def backward(self, grad: Tensor) -> tuple[Tensor, list[tuple[Tensor, ...]]]:
        """The gradients of x0, and of each layer's down, up and bias."""
        from lowcross.kernels.cpu import cross

        grad_x0, scratch = torch.empty_like(self.x0), self._scratch(self.depth + 5)
        scratch[:, 4] = 1
        sums = [item.new_zeros(self.workers, *item.shape) for item in (self.downs, self.ups, self.biases)]
        grad_codes = grad.new_empty(self.workers, *self.codes.shape[2:])
        weights = (self.ups, self.biases, self.downs.mT.contiguous(), self.ups.mT.contiguous())
        cross.backward(self.x0, grad.contiguous(), self.codes, *weights, grad_x0, *sums, grad_codes, scratch)
        downs, ups, biases = (item.sum(dim=0) for item in sums)
        downs = downs.flatten(1, 2)[:, : self.width, : self.rank]
        ups = ups.transpose(1, 2).flatten(2)[:, : self.rank, : self.width]
        return grad_x0, list(zip(downs, ups, biases.flatten(1)[:, : self.width], strict=True))
