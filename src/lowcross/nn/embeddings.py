"""From a batch of ids and numbers to x0, the network's input."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from lowcross.kernels import sparse


@dataclass(frozen=True)
class Layout:
    """The sizes of an encoded row. A field is one embedding in x0."""

    plain: int  # values that enter x0 without an embedding
    numbers: int  # of those, the first are scaled numbers, and the rest counters
    slots: tuple[int, ...]  # for each field, how many ids it can hold; their embeddings are averaged
    curves: tuple[int, ...]  # the fields that add a piecewise-linear embedding of a number
    knots: int  # points on each curve
    table_rows: int

    def width(self, size: int) -> int:
        """The width of x0 with embeddings of this size."""
        return self.plain + len(self.slots) * size


class Embeddings(nn.Module):
    """One table for all fields: (ids, values) -> x0, (rows, plain + fields * size).

    `ids` is (rows, slots) with -1 in empty slots. `values` is the plain values, then each curve's position.

    Autograd never forms the table's gradient. Each backward pass appends its ids and their gradients
    to `touched`, for the optimiser to take.
    """

    starts: Tensor
    offsets: Tensor
    whitening: Tensor | None  # a fixed matrix on the scaled numbers

    def __init__(self, layout: Layout, size: int, deviation: float, curve_scale: float, whiten: bool) -> None:
        super().__init__()
        self.curve_scale = curve_scale
        whitened = layout.numbers if whiten else 0
        identity = torch.zeros(whitened, whitened).fill_diagonal_(1) if whitened else None
        self.register_buffer("whitening", identity)
        self.plain, self.size, self.width = layout.plain, size, layout.width(size)
        self.table = nn.Parameter(torch.normal(0, deviation, (layout.table_rows, size)))
        # A curve is stored as the steps between its knots, so a gradient moves all later knots together.
        self.steps = nn.Parameter(torch.normal(0, deviation, (len(layout.curves), layout.knots, size)))
        self.scale = 1.0  # a factor on the table, through which the optimiser decays every row at once
        self.touched: list[tuple[Tensor, Tensor]] = []
        starts = [0, *accumulate(layout.slots)]
        offsets = [layout.plain + field * size for field in layout.curves]
        self.register_buffer("starts", torch.tensor(starts, device="cpu"), persistent=False)
        self.register_buffer(
            "offsets", torch.tensor(offsets, dtype=torch.long, device="cpu"), persistent=False
        )

    def knots(self) -> Tensor:
        """Each curve's points, (curves, knots, size)."""
        return self.steps.cumsum(dim=1) * self.curve_scale if len(self.steps) else self.steps

    def fit_whitening(self, values: Tensor, ridge: float) -> None:
        """ZCA on a sample: of all ways to decorrelate the numbers, it leaves each most like itself."""
        if self.whitening is not None:
            numbers = values[:, : len(self.whitening)].double()
            centred = numbers - numbers.mean(dim=0)
            variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
            self.whitening.copy_(axes * (variances.clamp(min=0) + ridge).rsqrt() @ axes.T)

    def forward(self, ids: Tensor, values: Tensor) -> Tensor:
        device = values.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else self.table.dtype
        if self.whitening is not None:
            numbers, rest = values.tensor_split([len(self.whitening)], dim=1)
            with torch.autocast(device, enabled=False):  # small differences are the point
                values = torch.cat([numbers @ self.whitening, rest], dim=1)
        return _Embed.apply(self, ids, values, self.knots(), dtype)


class _Embed(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, module: Embeddings, ids: Tensor, values: Tensor, knots: Tensor, dtype: torch.dtype
    ) -> Tensor:
        plain, positions = values[:, : module.plain].contiguous(), values[:, module.plain :].contiguous()
        x0 = values.new_empty(len(values), module.width, dtype=dtype)
        sparse.gather(module.table, module.scale, ids, module.starts, plain, x0)
        if len(knots):
            sparse.add_curves(knots, positions, module.offsets, x0)
        ctx.module = module
        ctx.save_for_backward(ids, positions)
        return x0

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        module, (ids, positions), grad = ctx.module, ctx.saved_tensors, grad.contiguous()
        module.touched.append((ids.flatten(), sparse.spread(grad, ids, module.starts, module.size)))
        grad_knots = torch.zeros_like(module.steps)
        if len(grad_knots):
            sparse.curves_backward(grad, positions, module.offsets, grad_knots)
        return None, None, None, grad_knots, None
