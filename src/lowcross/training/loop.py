"""The training loop: step, validate, keep the best."""

import math
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from copy import copy
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file

from lowcross.arrays import Arrays, reuse_freed_memory, save_arrays
from lowcross.dataset.prepare import Dataset
from lowcross.errors import InputError, needs_extra
from lowcross.features.position import REFERENCE
from lowcross.model.scorer import Scorer
from lowcross.network.spec import POSITION, POSITION_SCALE, NetworkSpec
from lowcross.progress import Progress
from lowcross.schema.presets import PRESETS
from lowcross.schema.settings import BaseSettings, ResolvedSettings, Settings, flag
from lowcross.training.batches import Batches, Minibatch
from lowcross.training.engine import Engine
from lowcross.training.fused import FusedEngine, is_fusable, suits_kernel
from lowcross.training.group import ProcessGroup
from lowcross.training.hardware import has_pytorch, scoring_backend
from lowcross.training.history import History, Record, selection_score
from lowcross.training.initial import initial_weights
from lowcross.training.validation import alone_shifts, judge, loss_rows, store_logits

DIVERGED_LOSS = 20.0  # a mean log loss that no working model has
MOST_VALIDATION_ROWS = 1_000_000  # that choose the best weights; the final metrics use all


def engine_for(spec: NetworkSpec, settings: ResolvedSettings) -> Callable[..., Engine]:
    """The fastest kind of engine that can train this network."""
    if is_fusable(spec, settings):
        return FusedEngine
    check_engine(settings)
    from lowcross.training import autograd, cuda  # They load PyTorch.

    return autograd.AutogradEngine if settings.device == "cpu" else cuda.CudaEngine


def check_engine(settings: BaseSettings[Any]) -> None:
    """Refuse settings that train in PyTorch if that is not installed, and name those that are the cause."""
    if suits_kernel(settings) or has_pytorch():
        return
    default = Settings(label=settings.label, device="cpu")
    causes = dict.fromkeys(
        f"--preset {settings.preset}"
        if PRESETS[settings.preset].get(name) == value
        else flag(name) + (f" {value}" if isinstance(value, str) else "")
        for name, value in vars(settings).items()
        if not suits_kernel(replace(default, **{name: value}))
    )
    with needs_extra("torch", f"training with {' and '.join(causes) or 'these settings'}"):
        import_module("torch")


class Trainer:
    """Trains one network. The best weights so far wait in `folder`, not in memory.

    Args:
        start: Weights to go on from, in place of fresh ones.
        epochs: Train exactly this long and never validate, as `--refit` does.
        warm: Whether `start` has learned these labels already, and so is itself a candidate for the best.
    """

    def __init__(
        self,
        dataset: Dataset,
        settings: ResolvedSettings,
        folder: Path,
        progress: Progress,
        group: ProcessGroup | None = None,
        start: Arrays | None = None,
        epochs: float | None = None,
        warm: bool = False,
    ) -> None:
        self.dataset, self.settings, self.folder, self.progress = dataset, settings, folder, progress
        self.group, self.history = group or ProcessGroup(), History()
        self.batches = Batches(dataset, settings, self.group.rank, self.group.size)
        steps, count = self.batches.steps, settings.validations if epochs is None else 0
        self.last_step = math.ceil((settings.epochs if epochs is None else epochs) * steps)
        self.validation_steps = {math.ceil(steps * (index + 1) / count) for index in range(count)}
        self.warm = warm
        self.checkpointed_best: Path | None = None  # the best weights that the last checkpoint refers to
        spec = dataset.labels.network(settings, dataset.encoder.layout)
        weights = start or initial_weights(spec, settings, dataset)
        self.engine = engine_for(spec, settings)(weights, spec, settings, self.batches, self.group, warm)
        self._timing = self.last_step == 1
        reuse_freed_memory()

    @property
    def steps(self) -> int:
        """How many steps have been taken."""
        return self.engine.schedule.steps

    def step(self, batch: Minibatch) -> None:
        """Take the steps whose rows these are."""
        self.engine.train(batch)

    def finished(self) -> bool:
        """Whether the epochs or the patience have run out, or training has diverged."""
        records, best = self.history.records, self.history.best
        stale = best is not None and records[-1]["epoch"] - best["epoch"] >= self.settings.patience - 1e-9
        return stale or self.history.diverged or self.steps >= self.last_step

    def run(self) -> Iterator[None]:
        """Train until `finished`. Yields between steps, where the caller may save or stop."""
        if self.warm and self.validation_steps and not self.steps and not self.history.records:
            self.validate()  # The earlier weights are the first candidate.
        while not self.finished():
            yield from self._epoch(*divmod(self.steps, self.batches.steps))

    def _epoch(self, epoch: int, step: int) -> Iterator[None]:
        history, total, size = self.history, len(self.dataset.train), self.batches.step_rows
        self.progress.start(f"Epoch {epoch + 1}", total - step * size)
        with closing(self._stretches(epoch, step)) as stretches:
            asked = time.perf_counter()
            for batch, count in stretches:
                waited = time.perf_counter() - asked
                self.step(batch)
                rows, step = min(count * size, total - step * size), step + count
                if due := step in self.validation_steps:
                    self.engine.synchronise()
                if self._timing:
                    history.rows, history.waited = history.rows + rows, history.waited + waited
                    history.seconds += time.perf_counter() - asked
                self._timing = True
                self.progress.advance(rows)
                if due:
                    self.validate()
                yield
                if self.finished():
                    return
                asked = time.perf_counter()

    def _stretches(self, epoch: int, step: int) -> Generator[tuple[Minibatch, int], None, None]:
        """The rows of as many steps as the engine can take before the loop is needed, and that number."""
        stops = {*self.validation_steps, self.last_step - epoch * self.batches.steps}
        size = self.batches.share_rows
        with closing(self.batches.epoch(epoch, step)) as blocks:
            for block, left in blocks:
                while left:
                    count = min(left, self.engine.most_steps, *(stop - step for stop in stops if stop > step))
                    yield block.rows(0, count * size), count
                    block, left, step = block.rows(count * size, None), left - count, step + count

    def validate(self) -> None:
        """Measure the averaged network, and keep it if it is the best so far."""
        self.engine.synchronise()
        loss, weight = self.engine.take_totals()
        weights, group, history = self.engine.averaged(), self.group, self.history
        labels, valid = self.dataset.labels, self.dataset.valid
        rows = valid.spaced(MOST_VALIDATION_ROWS)
        logits = store_logits(self._scorer(weights), valid, rows, group.rank, group.size)
        group.sum(logits)
        if not (loss <= DIVERGED_LOSS * len(labels) * weight and np.abs(logits).max() < 1e20):
            history.diverged = True
            return
        by_label = loss_rows(labels, valid, rows, logits, self.settings.negative_rate)
        record = {
            "step": self.steps,
            "epoch": self.steps / self.batches.steps,
            "train_logloss": loss / (weight or 1) if self.steps else None,
            **judge(labels, by_label, self.dataset.balance, self.settings, self.warm),
            "seconds": history.seconds,
        }
        history.records.append(record)
        if history.best is None or selection_score(record, self.settings) > selection_score(
            history.best, self.settings
        ):
            beaten, history.best = self.best_path, record
            group.lead(lambda: save_arrays(weights, self.best_path))
            if group.leader and beaten not in (self.best_path, self.checkpointed_best):
                beaten.unlink(missing_ok=True)
        self.progress.validated(record | {"best": record is history.best})

    @property
    def best_path(self) -> Path:
        """Named after its step, so that an earlier checkpoint still finds the weights that were best then."""
        return self.folder / f"best-{self.history.best and self.history.best['step']}.safetensors"

    def _scorer(self, weights: Arrays) -> Scorer:
        dataset, backend = self.dataset, scoring_backend(self.settings.device)
        return Scorer(self.settings, dataset.labels, dataset.encoder, weights, backend)

    def finish(self, calibration: Record | None = None) -> Scorer:
        """End training with the best model seen or, without validation, the last with this calibration."""
        best = self.history.best
        weights = {} if best else self.engine.averaged()
        del self.engine  # first, so that the table is not in memory once more
        weights = weights or load_file(self.best_path)
        calibration = best or calibration
        if calibration is None or not all(np.isfinite(array).all() for array in weights.values()):
            raise InputError(
                "training diverged: the loss became huge or NaN, and no model was saved. Try a"
                f" --learning-rate below {self.settings.learning_rate:g}, --init-scale 0.5 or --norm layer."
            )
        each = calibration.get("labels", {"": calibration}).values()
        slopes, shifts = np.array([(label["slope"], label["shift"]) for label in each], np.float32).T
        weights["head.weight"] *= slopes[:, None]
        for name in weights.keys() & {"head.bias", "pairwise", POSITION}:
            weights[name] = weights[name] * slopes
        weights["head.bias"] += shifts
        if POSITION in weights:  # Scores are for the reference position, whose term becomes zero.
            weights["head.bias"] += np.float32(POSITION_SCALE) * weights[POSITION][REFERENCE]
            weights[POSITION] = weights[POSITION] - weights[POSITION][REFERENCE]
        scorer, valid = self._scorer(weights), self.dataset.valid
        if not (comparison := scorer.encoder.comparison):
            return scorer
        if best:
            best["alone_shifts"] = alone_shifts(scorer, valid, valid.spaced(MOST_VALIDATION_ROWS))
        encoder = copy(scorer.encoder)
        encoder.comparison = replace(
            comparison, alone_shifts=calibration.get("alone_shifts", comparison.alone_shifts)
        )
        return replace(scorer, encoder=encoder)
