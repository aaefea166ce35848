"""Works out the scalars of each step: the rates, the decay and the moving average."""

import math
from typing import Any, NamedTuple

from lowcross.schema.settings import ResolvedSettings
from lowcross.schema.updates import AdamStep, RowStep

BETA1, BETA2, EPSILON = 0.9, 0.999, 1e-8
_SETTLED_ROWS = 1 << 16  # at a time, so that no copy of the whole table is made


class Update(NamedTuple):
    """The scalars of one step."""

    table_scale: float  # the factor on the stored table when the step reads it
    adam: AdamStep
    rows: RowStep


class Schedule:
    """Dense weights follow Adam. The table follows row-wise Adagrad, with a slowly fading memory.

    The table's decay and averaging concern every row at every step, and yet touch none. The true table is
    `scale * table`, so decay is a change of `scale`. Its moving average is `fade * (lag + gain * table)`:
    a step changes the two scalars, and corrects `lag` in the rows that moved.
    """

    def __init__(self, settings: ResolvedSettings, epoch_steps: int) -> None:
        self.settings, self.epoch_steps = settings, epoch_steps
        self.restore(0, 1.0, 1.0, 0.0)

    def scalars(self) -> dict[str, float]:
        """The arguments of `restore`."""
        return {"steps": self.steps, "scale": self.scale, "fade": self.fade, "gain": self.gain}

    def restore(self, steps: int, scale: float, fade: float, gain: float) -> None:
        """Take up saved scalars."""
        self.steps, self.scale, self.fade, self.gain = steps, scale, fade, gain

    def advance(self) -> Update:
        """Go on to the next step."""
        settings, sparse, table_scale = self.settings, self.settings.optimiser == "sparse", self.scale
        self.steps += 1
        warmth = min(self.steps / settings.warmup, 1.0) if settings.warmup else 1.0
        # Early on, the average forgets quickly: the initial weights are nothing to remember.
        horizon = max(settings.average * self.epoch_steps, 2)
        blend = max(1 / horizon, 4 / (self.steps + 4)) if settings.average else 0.0
        rate, root = settings.learning_rate * warmth, math.sqrt(1 - BETA2**self.steps)
        l2, shrink = (
            (0.0, math.exp(-rate * settings.weight_decay)) if sparse else (settings.weight_decay, 1.0)
        )
        adam = AdamStep(
            rate * root / (1 - BETA1**self.steps), BETA1, BETA2, EPSILON * root, l2, shrink, blend
        )
        if sparse:
            self.scale *= math.exp(-settings.embedding_decay / self.epoch_steps)
        rows = RowStep(settings.embedding_rate * warmth / self.scale, BETA2, EPSILON, self.gain)
        if sparse:
            self.fade *= 1 - blend
            self.gain += blend * self.scale / self.fade
        return Update(table_scale, adam, rows)

    @property
    def must_settle(self) -> bool:
        """Whether float32 would start to lose digits under these scalars."""
        return self.scale < 1e-3 or self.fade < 1e-20

    def settle(self, table: Any, lag: Any) -> None:
        """Apply the scalars to arrays or tensors, so that `table` is the true table and `lag` its average."""
        for start in range(0, len(table), _SETTLED_ROWS):
            rows, averages = table[start : start + _SETTLED_ROWS], lag[start : start + _SETTLED_ROWS]
            if self.settings.average:
                averages *= self.fade
                averages += self.fade * self.gain * rows
            rows *= self.scale
        self.restore(self.steps, 1.0, 1.0, 0.0)
