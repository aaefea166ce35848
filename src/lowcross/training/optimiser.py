"""The optimisers. A step never asks the device for a value, and a non-finite one changes nothing."""

import math

import torch
from torch import Tensor

from lowcross.arrays import Arrays
from lowcross.kernels import backend_for
from lowcross.kernels.reference import AdamStep, RowStep
from lowcross.nn.network import Network
from lowcross.schema.network import TABLE
from lowcross.schema.settings import ResolvedSettings

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
_MOST_RECALLED = 100_000  # gradients, since the sum fades


def _views(flat: Tensor, parameters: list[torch.nn.Parameter]) -> list[Tensor]:
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]


class TableOptimiser:
    """Row-wise Adagrad with a slowly fading memory, at a cost that follows the batch.

    Decay and averaging concern every row at every step, and yet touch none. The true table is
    `scale * table`, so decay is a change of `scale`. Its moving average is `fade * (lag + gain * table)`:
    a step changes the two scalars, and corrects `lag` in the rows that moved.
    """

    def __init__(self, table: Tensor, averaging: bool) -> None:
        self.table, self.averaging = table, averaging
        self.squares = self.table.new_zeros(len(self.table))
        self.lag = self.table.clone() if averaging else self.table.new_empty(len(self.table), 0)
        self.scale, self.fade, self.gain = 1.0, 1.0, 0.0

    def step(
        self, rows: Tensor, grads: Tensor, grad_scale: Tensor, rate: float, decay: float, blend: float
    ) -> None:
        """Shrink the table e-fold `decay` times, step the rows, and blend the result into the average."""
        scale = self.scale = self.scale * math.exp(-decay)
        step = RowStep(rate / scale, BETA2, EPSILON, self.gain)
        backend_for(grads).update_rows((self.table, self.lag, self.squares), rows, grads, grad_scale, step)
        if self.averaging:
            self.fade *= 1 - blend
            self.gain += blend * scale / self.fade
        if scale < 1e-3 or self.fade < 1e-20:  # float32 would start to lose digits
            self.settle()

    def recall(self, counts: Tensor, square: Tensor) -> None:
        """Take it that each row has had `counts` gradients of this mean square already.

        A fresh sum would move a value that was seen a million times as far as a new one.
        """
        self.squares += counts.clamp(max=_MOST_RECALLED) * square.nan_to_num(0, 0)

    def settle(self) -> None:
        """Apply the scalars, so that `table` is the true table and `lag` its average."""
        if self.averaging:
            self.lag.mul_(self.fade).add_(self.table, alpha=self.fade * self.gain)
        self.table.mul_(self.scale)
        self.scale, self.fade, self.gain = 1.0, 1.0, 0.0


class Optimiser:
    """Adam on one flat vector of all dense weights, the table's optimiser, and their moving average."""

    def __init__(
        self, network: Network, settings: ResolvedSettings, epoch_steps: int, loss_scaling: bool
    ) -> None:
        self.network, self.settings, self.epoch_steps, self.steps = network, settings, epoch_steps, 0
        embeddings, averaging = network.embeddings, settings.average > 0
        self.table = (
            TableOptimiser(embeddings.table.data, averaging) if settings.optimiser == "sparse" else None
        )
        names = [
            name for name, p in network.named_parameters() if p is not embeddings.table or not self.table
        ]
        parameters = [network.get_parameter(name) for name in names]
        self.weights = torch.cat([parameter.data.flatten() for parameter in parameters])
        self.grads, self.mean, self.square = (torch.zeros_like(self.weights) for _ in range(3))
        self.average = self.weights.clone() if averaging else self.weights
        views = (_views(flat, parameters) for flat in (self.weights, self.grads))
        for parameter, weight, grad in zip(parameters, *views, strict=True):
            parameter.data, parameter.grad = weight, grad
        self._averages = dict(zip(names, _views(self.average, parameters), strict=True))
        self._squares = dict(zip(names, _views(self.square, parameters), strict=True))
        norms = (module for module in network.modules() if isinstance(module, torch.nn.BatchNorm1d))
        statistics = [b for norm in norms for b in norm.buffers() if b.is_floating_point()]
        self._statistics = [(buffer, buffer.clone()) for buffer in statistics]  # and their last finite values
        self.loss_scaling = loss_scaling
        self.loss_scale = self.weights.new_tensor(1024.0 if loss_scaling else 1.0)
        self.skipped = self.weights.new_zeros(())

    @property
    def table_scale(self) -> float:
        """The factor by which the stored embedding table differs from the true one."""
        return self.table.scale if self.table else 1.0

    def step(self, rows: Tensor, row_grads: Tensor) -> None:
        """Update every weight from the gradients of the scaled loss, and clear them."""
        settings = self.settings
        self.steps += 1
        grad_scale = self._grad_scale(row_grads.flatten())
        for running, last in self._statistics:
            running.copy_(torch.where(running.isfinite(), running, last, out=last))
        warmth = min(self.steps / settings.warmup, 1.0) if settings.warmup else 1.0
        # Early on, the average forgets quickly: the initial weights are nothing to remember.
        horizon = max(settings.average * self.epoch_steps, 2)
        blend = max(1 / horizon, 4 / (self.steps + 4)) if settings.average else 0.0
        rate = settings.learning_rate * warmth
        if self.table:
            decay = settings.embedding_decay / self.epoch_steps
            self.table.step(rows, row_grads, grad_scale, settings.embedding_rate * warmth, decay, blend)
            l2, shrink = 0.0, math.exp(-rate * settings.weight_decay)
        else:
            table_grad = self.network.embeddings.table.grad
            assert table_grad is not None
            table_grad.index_add_(0, rows.clamp(min=0), row_grads)
            l2, shrink = settings.weight_decay, 1.0
        root = math.sqrt(1 - BETA2**self.steps)
        step = AdamStep(
            rate * root / (1 - BETA1**self.steps), BETA1, BETA2, EPSILON * root, l2, shrink, blend
        )
        state = (self.weights, self.mean, self.square, self.average)
        backend_for(self.weights).adam(state, self.grads, grad_scale, step)
        self.grads.zero_()

    def _grad_scale(self, row_grads: Tensor) -> Tensor:
        """The factor that unscales and clips the gradients, or 0 if any of them is not finite."""
        norm = (self.grads @ self.grads + row_grads @ row_grads).sqrt() / self.loss_scale
        finite = norm.isfinite()
        clipped = (self.settings.clip / norm).clamp(max=1) if self.settings.clip else 1.0
        grad_scale = torch.where(finite, clipped / self.loss_scale, 0)
        self.skipped += ~finite
        if self.loss_scaling:  # halve on an overflow; otherwise double every thousand steps
            self.loss_scale.mul_(torch.where(finite, 2**0.001, 0.5)).clamp_(1, 2.0**24)
        return grad_scale

    def gradient_sizes(self) -> dict[str, float]:
        """The typical recent gradient of each dense parameter."""
        return {name: float(square.mean().sqrt()) for name, square in self._squares.items()}

    def tensors(self) -> dict[str, Tensor]:
        """With `scalars`, the whole state. Decay that is still pending stays so: applying it would round."""
        state = {name: getattr(self, name) for name in ("weights", "mean", "square", "loss_scale", "skipped")}
        if self.table:
            state |= {"table": self.table.table, "energy": self.table.squares}
        if self.settings.average:
            state |= {"average": self.average} | ({"lag": self.table.lag} if self.table else {})
        return state

    def scalars(self) -> dict[str, float]:
        """The arguments of `restore`."""
        fade, gain = (self.table.fade, self.table.gain) if self.table else (1.0, 0.0)
        return {"steps": self.steps, "scale": self.table_scale, "fade": fade, "gain": gain}

    def restore(self, steps: int, scale: float, fade: float, gain: float) -> None:
        """Take up saved scalars."""
        self.steps = steps
        for running, last in self._statistics:
            last.copy_(running)
        if self.table:
            self.table.scale, self.table.fade, self.table.gain = scale, fade, gain

    def averaged(self) -> Arrays:
        """The averaged weights. On the CPU they share the optimiser's memory, until the next step."""
        weights = self.network.state_dict() | self._averages
        if self.table:
            self.table.settle()
            weights[TABLE] = self.table.lag if self.table.averaging else self.table.table
        return {name: tensor.cpu().numpy() for name, tensor in weights.items()}
