"""Trains any network on any device with PyTorch's autograd. A step never asks the device for a value."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowcross.arrays import Arrays
from lowcross.kernels import backend_for
from lowcross.network.spec import TABLE
from lowcross.nn.network import Network
from lowcross.training.batches import Minibatch
from lowcross.training.devices import DTYPES, limit_threads
from lowcross.training.engine import Engine, Stretch
from lowcross.training.schedule import Update


class AutogradEngine(Engine):
    """The dense weights and their gradients are views of one flat vector each, which Adam updates at once."""

    def __init__(self, weights: Arrays, *arguments: Any) -> None:
        super().__init__(*arguments)
        limit_threads()
        settings, averaging = self.settings, self.settings.average > 0
        self.device, self.dtype = torch.device(settings.device), DTYPES[settings.precision]
        self.network = network = Network(self.spec, weights).to(self.device).train()
        stored, learned = network.stored(), self.spec.learned_shapes()
        self.buffers = {name: tensor for name, tensor in stored.items() if name not in learned}
        parameters = [stored[name] for name in self.dense_shapes]
        self.weights = torch.cat([parameter.data.flatten() for parameter in parameters])
        self.grads, self.mean, self.square = (torch.zeros_like(self.weights) for _ in range(3))
        self.average = self.weights.clone() if averaging else self.weights
        views = (self.by_name(flat).values() for flat in (self.weights, self.grads))
        for parameter, weight, grad in zip(parameters, *views, strict=True):
            parameter.data, parameter.grad = weight, grad
        self.table = network.embeddings.table.data
        self.lag = (
            self.table.clone() if averaging and self.sparse else self.table.new_empty(len(self.table), 0)
        )
        self.row_squares = self.table.new_zeros(len(self.table) * self.sparse)

        norms = (module for module in network.modules() if isinstance(module, torch.nn.BatchNorm1d))
        statistics = [buffer for norm in norms for buffer in norm.buffers() if buffer.is_floating_point()]
        self._statistics = [(buffer, buffer.clone()) for buffer in statistics]  # and their last finite values
        self.loss_scale = self.weights.new_tensor(1024.0 if self.dtype == torch.float16 else 1.0)
        self.skipped, self.totals = self.weights.new_zeros(()), self.weights.new_zeros(2)
        self._renew_generator()

    def dense_state(self) -> list[Tensor]:
        """All that a step changes, apart from the rows of a sparse table."""
        flat = [self.weights, self.grads, self.mean, self.square, self.average]
        statistics = [last for _, last in self._statistics]
        return [*flat, self.loss_scale, self.skipped, self.totals, *self.network.buffers(), *statistics]

    def _renew_generator(self) -> None:
        self._generator = torch.Generator(self.device)
        self.network.drop_with(self._generator)

    def _take_steps(self, stretch: Stretch) -> None:
        batch, bounds, seeds, updates, recalled = stretch
        for (start, stop), seed, update in zip(pairwise(bounds), seeds, updates, strict=True):
            self._generator.manual_seed(seed)
            self._step(Minibatch(*map(torch.from_numpy, batch.rows(start, stop))), update, recalled)

    def _step(self, batch: Minibatch, update: Update, recalled: np.ndarray | None) -> None:
        rows, grads = self.group.join_gradients(self.grads, *self._gradients(batch, update.table_scale))
        if recalled is not None:
            total = (grads / self.loss_scale).square().mean(dim=1).sum().nan_to_num(0, 0)
            self.row_squares += torch.from_numpy(recalled).to(self.device) * total
        grad_scale = self._grad_scale(grads.flatten())
        for running, last in self._statistics:
            running.copy_(torch.where(running.isfinite(), running, last, out=last))
        if self.sparse:
            self.network.embeddings.backend_for(grads).update_rows(
                (self.table, self.lag, self.row_squares), rows, grads, grad_scale, update.rows
            )
        else:
            self.by_name(self.grads)[TABLE].index_add_(0, rows.clamp(min=0), grads)
        state = (self.weights, self.mean, self.square, self.average)
        backend_for(self.weights).adam(state, self.grads, grad_scale, update.adam)
        self.grads.zero_()

    def _gradients(self, batch: Minibatch, table_scale: Any) -> tuple[Tensor, Tensor]:
        """Fill in the dense gradients of the scaled loss, and return the batch's table rows with theirs."""
        group, embeddings = self.group, self.network.embeddings
        weight = group.sum(batch.weights.sum())
        factor, size = self.loss_scale / weight.clamp(min=1e-30), -(-self.settings.batch_size // group.size)
        self.totals[1] += weight / group.size
        touched = []
        for start in range(0, len(batch.labels), size):
            part = batch.rows(start, start + size)
            x0 = embeddings(part.ids, part.values, self.dtype, table_scale).requires_grad_()
            with torch.enable_grad():
                lower = self.dtype != torch.float32
                with torch.autocast(self.device.type, self.dtype, enabled=lower, cache_enabled=False):
                    logits = self.network(x0, part.positions)
                loss = torch.nn.functional.binary_cross_entropy_with_logits(
                    logits, part.labels, part.label_weights, reduction="sum"
                )
                loss.backward(factor)
                touched.append(embeddings.backward(part.ids, part.values, x0.grad, table_scale))
            self.totals[0] += loss.detach().nan_to_num(0, 0)  # Such a step is skipped, and counted.
        if not touched:  # This rank's share of the step was empty.
            return batch.ids.new_empty(0), batch.values.new_empty(0, embeddings.size)
        rows, grads = touched[0] if len(touched) == 1 else map(torch.cat, zip(*touched, strict=True))
        merged: tuple[Tensor, Tensor] = backend_for(grads).merge_repeats(rows, grads)
        return merged

    def _grad_scale(self, row_grads: Tensor) -> Tensor:
        """The factor that unscales and clips the gradients, or 0 if any of them is not finite."""
        norm = (self.grads @ self.grads + row_grads @ row_grads).sqrt() / self.loss_scale
        finite = norm.isfinite()
        clipped = (self.settings.clip / norm).clamp(max=1) if self.settings.clip else 1.0
        grad_scale = torch.where(finite, clipped / self.loss_scale, 0)
        self.skipped += ~finite
        if self.dtype == torch.float16:  # Halve on an overflow, and otherwise double every thousand steps.
            self.loss_scale.mul_(torch.where(finite, 2**0.001, 0.5)).clamp_(1, 2.0**24)
        return grad_scale

    def synchronise(self) -> None:
        if self.group.size > 1:
            for tensor in (self.totals, *(running for running, _ in self._statistics)):
                self.group.sum(tensor).div_(self.group.size)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)

    def _on_host(self, array: Tensor) -> np.ndarray:
        return array.cpu().numpy()

    def restore(self, read: Callable[[str], np.ndarray]) -> None:
        for name, tensor in self._parts().items():
            tensor.copy_(torch.from_numpy(read(name)))
        for running, last in self._statistics:
            last.copy_(running)
