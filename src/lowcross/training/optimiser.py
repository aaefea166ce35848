"""The optimisers. A step never asks the device for a value, and a non-finite one changes nothing."""

import copy
import math

import torch
from torch import Tensor

from lowcross.kernels import dense, sparse
from lowcross.nn.embeddings import Embeddings
from lowcross.nn.network import Network
from lowcross.settings import Settings

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8


def _views(flat: Tensor, parameters: list[torch.nn.Parameter]) -> list[Tensor]:
    parts = flat.split([parameter.numel() for parameter in parameters])
    return [part.view_as(parameter) for part, parameter in zip(parts, parameters, strict=True)]


class TableOptimiser:
    """Row-wise Adagrad with a slowly fading memory, at a cost that follows the batch.

    Decay and averaging concern every row at every step, and yet touch none. The true table is
    `scale * table`, so decay is a change of `scale`. Its moving average is `fade * (lag + gain * table)`:
    a step changes the two scalars, and corrects `lag` in the rows that moved.
    """

    def __init__(self, embeddings: Embeddings, averaging: bool) -> None:
        self.embeddings, self.table, self.averaging = embeddings, embeddings.table.data, averaging
        self.energy = self.table.new_zeros(len(self.table))
        self.lag = self.table.clone() if averaging else self.table.new_empty(len(self.table), 0)
        self.fade, self.gain = 1.0, 0.0

    def step(
        self, rows: Tensor, grads: Tensor, grad_scale: Tensor, rate: float, decay: float, blend: float
    ) -> None:
        """Shrink the table e-fold `decay` times, step the rows, and blend the result into the average."""
        scale = self.embeddings.scale = self.embeddings.scale * math.exp(-decay)
        step = sparse.RowStep(rate / scale, BETA2, EPSILON, self.gain)
        sparse.update_rows(self.table, self.lag, self.energy, rows, grads, grad_scale, step)
        if self.averaging:
            self.fade *= 1 - blend
            self.gain += blend * scale / self.fade
        if scale < 1e-3 or self.fade < 1e-20:  # float32 would start to lose digits
            self.settle()

    def settle(self) -> None:
        """Apply the scalars, so that `table` is the true table and `lag` its average."""
        if self.averaging:
            self.lag.mul_(self.fade).add_(self.table, alpha=self.fade * self.gain)
        self.table.mul_(self.embeddings.scale)
        self.embeddings.scale, self.fade, self.gain = 1.0, 1.0, 0.0


class Optimiser:
    """Adam on one flat vector of all dense weights, the table's optimiser, and the averaged network."""

    def __init__(self, network: Network, settings: Settings, epoch_steps: int, loss_scaling: bool) -> None:
        self.network, self.settings, self.epoch_steps, self.steps = network, settings, epoch_steps, 0
        embeddings, averaging = network.embeddings, settings.average > 0
        self.table = TableOptimiser(embeddings, averaging) if settings.optimiser == "sparse" else None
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
        # The averaged network shares its weights with the optimiser, so it costs no memory of its own.
        twins = dict(zip(map(id, parameters), _views(self.average, parameters), strict=True))
        if self.table:
            twins[id(embeddings.table)] = self.table.lag if averaging else self.table.table
        shared = {key: torch.nn.Parameter(twin, requires_grad=False) for key, twin in twins.items()}
        self._averaged = copy.deepcopy(network, shared).eval()
        self._squares = dict(zip(names, _views(self.square, parameters), strict=True))
        norms = (module for module in network.modules() if isinstance(module, torch.nn.BatchNorm1d))
        statistics = [b for norm in norms for b in norm.buffers() if b.is_floating_point()]
        self._statistics = [(buffer, buffer.clone()) for buffer in statistics]  # and their last finite values
        self.loss_scaling = loss_scaling
        self.loss_scale = self.weights.new_tensor(1024.0 if loss_scaling else 1.0)
        self.skipped = self.weights.new_zeros(())

    def take_touched(self) -> tuple[Tensor, Tensor]:
        """The table rows that the backward passes since the last step touched, and their gradients."""
        touched, self.network.embeddings.touched = self.network.embeddings.touched, []
        if not touched:  # this rank's share of the step was empty
            table = self.network.embeddings.table.data
            return table.new_empty(0, dtype=torch.int32), table.new_empty(0, table.shape[1])
        return sparse.merge_repeats(
            *(touched[0] if len(touched) == 1 else map(torch.cat, zip(*touched, strict=True)))
        )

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
        step = dense.AdamStep(
            rate * root / (1 - BETA1**self.steps), BETA1, BETA2, EPSILON * root, l2, shrink, blend
        )
        dense.adam(self.weights, self.grads, self.mean, self.square, self.average, grad_scale, step)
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
            state |= {"table": self.table.table, "energy": self.table.energy}
        if self.settings.average:
            state |= {"average": self.average} | ({"lag": self.table.lag} if self.table else {})
        return state

    def scalars(self) -> dict[str, float]:
        """The arguments of `restore`."""
        fade, gain = (self.table.fade, self.table.gain) if self.table else (1.0, 0.0)
        return {"steps": self.steps, "scale": self.network.embeddings.scale, "fade": fade, "gain": gain}

    def restore(self, steps: int, scale: float, fade: float, gain: float) -> None:
        """Take up saved scalars."""
        self.steps, self.network.embeddings.scale = steps, scale
        for running, last in self._statistics:
            last.copy_(running)
        if self.table:
            self.table.fade, self.table.gain = fade, gain

    def averaged(self) -> Network:
        """The network with averaged weights, to be used before the next step."""
        if self.table:
            self.table.settle()
        for ours, theirs in zip(self._averaged.buffers(), self.network.buffers(), strict=True):
            ours.copy_(theirs)
        return self._averaged
