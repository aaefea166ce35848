"""What the training loop needs of whatever takes its steps."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lowcross.arrays import Arrays
from lowcross.network.spec import TABLE, NetworkSpec
from lowcross.schema.settings import ResolvedSettings
from lowcross.training.batches import Batches, Minibatch
from lowcross.training.group import ProcessGroup
from lowcross.training.schedule import Schedule, Update

MOST_STEPS = 256  # in one call, for an engine that takes several
_MOST_RECALLED = 100_000  # gradients, since the sum fades


class Stretch(NamedTuple):
    """Steps that an engine takes in one go. Each has a seed and an update."""

    batch: Minibatch
    bounds: list[int]
    seeds: list[int]
    updates: list[Update]
    recalled: np.ndarray | None  # from `Engine._recalled_counts`


class Engine(ABC):
    """Holds a network's weights and its optimiser's state. A step with a non-finite gradient changes neither.

    Args:
        warm: Whether the weights have learned these labels already.
    """

    # The state, as arrays or tensors. The first four are flat, and hold the weights that Adam moves.
    weights: Any
    mean: Any
    square: Any
    average: Any
    table: Any  # `Schedule` describes this and the next.
    lag: Any
    row_squares: Any
    totals: Any  # of the loss, and of the rows' weights
    skipped: Any  # how many steps were
    loss_scale: Any
    buffers: dict[str, Any]  # the stored arrays that no gradient moves
    _takes_several = False  # steps in one call

    def __init__(
        self, spec: NetworkSpec, settings: ResolvedSettings, batches: Batches, group: ProcessGroup, warm: bool
    ) -> None:
        self.spec, self.settings, self.batches, self.group, self.warm = spec, settings, batches, group, warm
        self.schedule, self.sparse = Schedule(settings, batches.steps), settings.optimiser == "sparse"
        # The weights that Adam moves. A checkpoint joins them into one vector, in this order.
        self.dense_shapes = {
            name: shape for name, shape in spec.learned_shapes().items() if name != TABLE or not self.sparse
        }

    @property
    def most_steps(self) -> int:
        """How many steps the next call of `train` may take."""
        return MOST_STEPS if self._takes_several and self.group.size == 1 and self.schedule.steps else 1

    def train(self, batch: Minibatch) -> None:
        """Take the steps whose rows these are, each on the weighted mean loss of all ranks' rows."""
        rows = len(batch.ids)
        bounds = [*range(0, max(rows, 1), self.batches.share_rows), rows]
        while len(bounds) > 1:
            recalled, seeds = self._recalled_counts(), []
            updates: list[Update] = []
            while len(updates) + 1 < len(bounds) and not self.schedule.must_settle:
                seeds.append(self._seed())
                updates.append(self.schedule.advance())
            self._take_steps(Stretch(batch, bounds[: len(updates) + 1], seeds, updates, recalled))
            bounds = bounds[len(updates) :]
            if self.schedule.must_settle:
                self.schedule.settle(self.table, self.lag)

    @abstractmethod
    def _take_steps(self, stretch: Stretch) -> None:
        """Take a step on the rows between each two bounds."""

    @abstractmethod
    def _on_host(self, array: Any) -> np.ndarray:
        """A part of the state as a checkpoint holds it."""

    def take_totals(self) -> tuple[float, float]:
        """The loss and the weight of the rows since the last call."""
        loss, weight = self.totals.tolist()
        self.totals[:] = 0
        return loss, weight

    def averaged(self) -> Arrays:
        """The averaged weights. They may share the engine's memory, until the next step."""
        averaging = self.settings.average > 0
        weights = self.by_name(self._on_host(self.average if averaging else self.weights))
        if self.sparse:
            self.schedule.settle(self.table, self.lag)
            weights[TABLE] = self._on_host(self.lag if averaging else self.table)
        return weights | {name: self._on_host(array) for name, array in self.buffers.items()}

    def _parts(self) -> dict[str, Any]:
        """The state, by its names in a checkpoint."""
        parts = {"weights": self.weights, "mean": self.mean, "square": self.square}
        parts |= {"loss_scale": self.loss_scale, "skipped": self.skipped, "totals": self.totals}
        if self.sparse:
            parts |= {"table": self.table, "energy": self.row_squares}
        if self.settings.average:
            parts |= {"average": self.average} | ({"lag": self.lag} if self.sparse else {})
        return parts | {f"buffer.{name}": array for name, array in self.buffers.items()}

    def state(self) -> Arrays:
        """All that a checkpoint holds besides the schedule. Decay stays pending: applying it would round."""
        return {name: self._on_host(array) for name, array in self._parts().items()}

    @abstractmethod
    def restore(self, read: Callable[[str], np.ndarray]) -> None:
        """Take up a `state`, which another kind of engine may have written."""

    @abstractmethod
    def synchronise(self) -> None:
        """Wait for the device, and make the ranks' states equal. Each has kept a loss of its own."""

    def by_name(self, flat: Any) -> dict[str, Any]:
        """Each dense weight's part of a flat vector, by the weight's name."""
        views, start = {}, 0
        for name, shape in self.dense_shapes.items():
            views[name] = flat[start : (start := start + math.prod(shape))].reshape(shape)
        return views

    def _seed(self) -> int:
        """Decides the dropout of the coming step."""
        return (
            (self.settings.seed * 0x9E3779B1 + self.schedule.steps * self.group.size + self.group.rank)
            * 0x85EBCA6B
            % 2**61
        )

    def _recalled_counts(self) -> np.ndarray | None:
        """Before a warm start's first update, a factor for each table row, and otherwise None.

        A fresh sum of squared gradients would move a value that was seen a million times as far as a new
        one. So each row's sum starts as this factor times the first step's total over all rows.
        """
        if self.schedule.steps or not (self.warm and self.sparse):
            return None
        encoder = self.batches.encoder
        slots = self.batches.step_rows * len(encoder.layout.slot_fields)
        return encoder.row_counts().clip(max=_MOST_RECALLED) / np.float32(max(slots, 1))
