"""Makes x0, the network's input, from a batch of ids and values."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowcross.kernels import backend_for
from lowcross.network.attention import attend
from lowcross.network.blocks import EmbeddingSpec
from lowcross.schema.layout import KNOTS


class Embeddings(nn.Module):
    """One table for all fields: (ids, values) -> x0, as `RowLayout` describes them.

    It stands outside autograd, which would form a gradient as large as the table. The training step
    hands x0's gradient to `backward`, and gets the gradients of the batch's own rows.
    """

    starts: Tensor
    offsets: Tensor
    whitening: Tensor | None  # a fixed matrix that decorrelates the scaled numbers

    def __init__(self, block: EmbeddingSpec) -> None:
        super().__init__()
        layout, size = block.layout, block.size
        self.dense, self.size, self.width = layout.dense, size, layout.width(size)
        self.curve_scale, self.attended = block.curve_scale, block.attended
        self.backend_for: Callable[[Tensor], Any] = backend_for
        self.register_buffer("whitening", torch.eye(block.whitened) if block.whitened else None)
        self.table = nn.Parameter(torch.empty(layout.table_rows, size))
        # A curve is stored as the steps between its knots, so a gradient moves all later knots together.
        self.steps = nn.Parameter(torch.empty(len(layout.curves), KNOTS, size))
        offsets = torch.tensor(layout.curve_offsets(size), dtype=torch.long)
        self.register_buffer("starts", torch.tensor(layout.slot_starts), persistent=False)
        self.register_buffer("offsets", offsets, persistent=False)
        if self.attended:
            self.attention = nn.Parameter(torch.empty(len(self.attended), 1 + size))

    def _attend(self, index: int, ids: Tensor, table_scale: float) -> tuple[Tensor, Tensor, Tensor]:
        """One list's pooled rows, and the list's and the candidate's rows that autograd traces them to."""
        listed, slot = ids[:, self.attended[index].slots], self.attended[index].candidate_slot
        rows = (self.table.data[listed] * table_scale).requires_grad_()
        candidate = (self.table.data[ids[:, slot]] * table_scale).requires_grad_()
        return attend(torch, rows, listed < 0, candidate, self.attention[index]), rows, candidate

    @torch.no_grad()
    def forward(self, ids: Tensor, values: Tensor, dtype: torch.dtype, table_scale: float = 1.0) -> Tensor:
        """x0 in this dtype. `table_scale` is the decay that the optimiser has yet to apply to the table."""
        if self.whitening is not None:
            numbers, rest = values.tensor_split([len(self.whitening)], dim=1)
            values = torch.cat([numbers @ self.whitening, rest], dim=1)
        x0 = values.new_empty(len(values), self.width)
        self.backend_for(x0).gather(self.table, table_scale, ids, self.starts, values, self.dense, x0)
        if len(self.steps):
            self.backend_for(x0).add_curves(
                self.steps.cumsum(dim=1) * self.curve_scale, values, self.offsets, x0
            )
        for index, attended in enumerate(self.attended):
            x0[:, attended.columns] = self._attend(index, ids, table_scale)[0]
        return x0.to(dtype)

    def backward(
        self, ids: Tensor, values: Tensor, grad: Tensor, table_scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        """Given x0's gradient, add to the dense gradients. Returns each slot's table row and its gradient."""
        grad = grad.to(self.table.dtype).contiguous()
        backend = self.backend_for(grad)
        if len(self.steps):
            assert self.steps.grad is not None
            grad_knots = torch.zeros_like(self.steps)
            backend.curves_backward(grad, values, self.offsets, grad_knots)
            self.steps.grad += (grad_knots * self.curve_scale).flip(1).cumsum(dim=1).flip(1)
        grads = backend.spread(grad, ids, self.starts, self.size)
        for index, (slots, columns, slot, _) in enumerate(self.attended):
            pooled, rows, candidate = self._attend(index, ids, table_scale)
            pooled.backward(grad[:, columns])
            by_slot: Any = grads.view(*ids.shape, self.size)
            by_slot[:, slots] = rows.grad
            by_slot[:, slot] += candidate.grad
        return ids.flatten(), grads
