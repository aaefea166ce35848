"""Lays the default network out for the kernel in `jit.step`, which needs no autograd."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from lowcross.jit import step
from lowcross.jit.layers import INPUTS, OUTPUTS, PACKED, SUMS
from lowcross.jit.product import LANES, PAIRS_ARE_FASTER
from lowcross.kernels.cpu import launch
from lowcross.nn.network import Network
from lowcross.schema.network import POSITION_SCALE, CrossSpec, NetworkSpec
from lowcross.schema.settings import ResolvedSettings
from lowcross.training.batches import Batch
from lowcross.training.optimiser import Optimiser

MOST_WEIGHTS = 1 << 22  # Each worker keeps its own copy of their gradients.


def is_fusable(spec: NetworkSpec, settings: ResolvedSettings) -> bool:
    """Whether the kernel knows this network and this precision."""
    cross, (total, embeddings) = spec.cross_stack()[1], spec.count_parameters()
    plain_cross = cross is None or (
        isinstance(cross, CrossSpec) and cross.rank and not (cross.batch_norm or cross.dropout)
    )
    plain = (
        plain_cross
        and spec.branches.keys() <= {"cross", "tower"}
        and not (settings.input_norm or settings.tower_norm)
    )
    precise = settings.precision == "fp32" or (settings.precision == "bf16" and PAIRS_ARE_FASTER)
    small = total - embeddings <= MOST_WEIGHTS
    return bool(settings.device == "cpu" and plain and precise and small)


def _aligned(shape: tuple[int, ...], dtype: Any = torch.float32) -> np.ndarray:
    """Zeros that start on a cache line, as PyTorch's do and NumPy's do not."""
    return torch.zeros(shape, dtype=dtype).numpy()


class FusedStep:
    """Works on the optimiser's own weights and gradients."""

    def __init__(self, network: Network, optimiser: Optimiser, settings: ResolvedSettings) -> None:
        self.network, self._weights, self._grads = network, optimiser.weights.numpy(), optimiser.grads.numpy()
        cross, tower, heads = self._describe(network)
        self._layers = layers = np.array([*cross, *tower, *heads], np.int64)
        inputs, outputs = (-(-layers[:, side] // LANES) * LANES for side in (INPUTS, OUTPUTS))
        for column, sizes in ((PACKED, 2 * inputs * outputs), (SUMS, (inputs + 1) * outputs)):
            layers[:, column] = np.cumsum(sizes) - sizes
        cross_layers, *self._rest = np.split(layers, [len(cross), len(cross) + len(tower)])
        self._cross = cross_layers.reshape(-1, 3, layers.shape[1])
        self._dropouts = settings.dropout * (np.arange(len(tower)) + 1 < len(tower))

        workers = min(torch.get_num_threads(), -(-settings.batch_size // step.TILE))
        size, kind = (
            step.TILE * int(max(inputs.max(), outputs.max())),
            torch.int32 if settings.precision == "bf16" else torch.float32,
        )
        self._packed = _aligned((2 * int(inputs @ outputs),), kind)
        self._scratch = (
            _aligned((workers, step.SHARED_TILES + step.CROSS_TILES * len(self._cross) + len(tower), size)),
            _aligned((workers, int((inputs + 1) @ outputs))),
            _aligned((workers, 2, size), kind),
        )
        self._losses = np.zeros(workers)

    @staticmethod
    def _describe(network: Any) -> tuple[list[list[int]], ...]:
        """The layers of the cross stack, the tower and the head."""

        def layer(weight: Tensor, bias: Tensor | None = None) -> list[int]:
            return [
                *weight.shape,
                int(weight.storage_offset()),
                *weight.stride(),
                -1 if bias is None else int(bias.storage_offset()),
                0,
                0,
            ]

        branches, cross, tower, widths = network.branches, [], [], []
        if "cross" in branches:
            widths.append(branches["cross"].width)
            for own in branches["cross"].layers:
                norm = (
                    layer(own.layer_norm.weight[None], own.layer_norm.bias)
                    if own.layer_norm
                    else layer(own.down[:0, :0])
                )
                cross += [layer(own.down), layer(own.up, own.bias), norm]
        if "tower" in branches:
            tower = [layer(own.weight.T, own.bias) for own in branches["tower"].layers]
            widths.append(tower[-1][OUTPUTS])
        first, *rest = network.head.weight.T.split(widths)
        return cross, tower, [layer(first, network.head.bias), *map(layer, rest)]

    def __call__(
        self, x0: Tensor, batch: Batch, factor: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Tensor]:
        """The loss and x0's gradient. The gradients, times the factor, are added to the optimiser's."""
        position = self.network.position
        offsets = (
            torch.zeros_like(batch.labels)
            if position is None
            else POSITION_SCALE * position.data[batch.positions]
        )
        seeds = np.array(
            [int(torch.randint(2**31, (), generator=generator)) if p else 0 for p in self._dropouts], np.int64
        )
        network = (self._cross, *self._rest, self._weights, self._packed, self._dropouts, seeds)
        rows = (
            *(tensor.numpy() for tensor in (x0, offsets, batch.labels, batch.label_weights)),
            float(factor),
        )
        launch(step.train_rows, self._layers, network, rows, *self._scratch, self._grads, self._losses)
        if position is not None and position.grad is not None:
            position.grad.index_add_(0, batch.positions, offsets, alpha=POSITION_SCALE)
        return torch.tensor(self._losses.sum(), dtype=torch.float32), x0
