"""The training loop: step, validate, keep the best."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file

from lowcross.data.batches import Batch, Batches
from lowcross.data.prepare import Dataset
from lowcross.errors import InputError
from lowcross.files import flush
from lowcross.model.architecture import build_network
from lowcross.model.folder import save_weights
from lowcross.model.metrics import Scored, fit_calibration
from lowcross.model.scorer import corrected, score_store
from lowcross.nn.network import Network
from lowcross.progress import Progress
from lowcross.settings import Settings
from lowcross.training.hardware import DTYPES, synchronise
from lowcross.training.optimiser import Optimiser
from lowcross.training.team import Team

DIVERGED_LOSS = 20.0  # a mean log loss that no working model has
_WHITENING_ROWS = 20_000
MOST_VALIDATION_ROWS = 1_000_000  # that choose the best weights; the final metrics use all


@dataclass
class Course:
    """How training has gone so far."""

    history: list[dict[str, Any]] = field(default_factory=list)  # a record of each validation
    best: dict[str, Any] | None = None
    diverged: bool = False
    rows: int = 0  # that were timed: a process's first step, which loads or compiles kernels, is not
    seconds: float = 0.0  # in training passes alone
    waited: float = 0.0  # of those, for the loader

    @property
    def rows_per_second(self) -> float:
        return self.rows / (self.seconds or 1)


class Trainer:
    """Trains one network. The best weights so far wait in `folder`, not in memory.

    Args:
        start: A network to go on from, in place of a fresh one.
        epochs: Train exactly this long and never validate, as `--refit` does.
    """

    def __init__(
        self,
        dataset: Dataset,
        settings: Settings,
        folder: Path,
        progress: Progress,
        team: Team | None = None,
        start: Network | None = None,
        epochs: float | None = None,
    ) -> None:
        self.dataset, self.settings, self.folder, self.progress = dataset, settings, folder, progress
        self.team, self.course = team or Team(), Course()
        self.device, self.dtype = torch.device(settings.device), DTYPES[settings.precision]
        self.batches = Batches(dataset.train, dataset.encoder, settings, self.team.rank, self.team.size)
        steps, count = self.batches.steps, 0 if epochs else settings.validations
        self.last_step = math.ceil((epochs or settings.epochs) * steps)
        self.marks = {math.ceil(steps * (index + 1) / count) for index in range(count)}
        self.network = (start or self._fresh_network()).to(self.device).train()
        self.optimiser = Optimiser(self.network, settings, steps, self.dtype == torch.float16)
        self.totals = torch.zeros(2, device=self.device)  # loss and weight since the last validation
        self._timing = self.last_step == 1
        # After freeing a large block, glibc keeps freed memory for reuse instead of faulting it in anew.
        torch.empty(30 << 20, dtype=torch.uint8)

    def _fresh_network(self) -> Network:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(self.settings.seed)
            network = build_network(self.settings, self.dataset.encoder.layout)
        network.head.bias.data.fill_(math.log(self.dataset.base_rate / (1 - self.dataset.base_rate)))
        if self.settings.whiten:
            sample = self.dataset.train.take("values", self.dataset.train.spaced(_WHITENING_ROWS))
            network.embeddings.fit_whitening(torch.from_numpy(sample), self.settings.whiten)
        return network

    def step(self, batch: Batch) -> None:
        """One update, from the weighted mean loss of all ranks' rows."""
        team, optimiser, where = self.team, self.optimiser, batch.ids.device
        generator = (
            torch.cuda.default_generators[where.index] if batch.ids.is_cuda else torch.default_generator
        )
        generator.manual_seed(
            (self.settings.seed * 0x9E3779B1 + optimiser.steps * team.size + team.rank) % 2**63
        )
        weight = team.sum(batch.weights.sum())
        factor = optimiser.loss_scale / weight.clamp(min=1e-30)
        size = -(-self.settings.batch_size // team.size)
        for start in range(0, len(batch.labels), size):
            part = batch.rows(start, start + size)
            with torch.autocast(where.type, self.dtype, enabled=self.dtype != torch.float32):
                logits = self.network(part.ids, part.values)
            loss = torch.nn.functional.binary_cross_entropy_with_logits(
                logits, part.labels, part.weights, reduction="sum"
            )
            loss.backward(factor)
            self.totals[0] += loss.detach().nan_to_num(0, 0)  # such a step is skipped, and counted
        self.totals[1] += weight / team.size
        optimiser.step(*team.join_gradients(optimiser.grads, *optimiser.take_touched()))

    def finished(self) -> bool:
        """Whether the epochs or the patience have run out, or training has diverged."""
        history, best = self.course.history, self.course.best
        stale = best is not None and history[-1]["epoch"] - best["epoch"] >= self.settings.patience - 1e-9
        return stale or self.course.diverged or self.optimiser.steps >= self.last_step

    def run(self) -> Iterator[None]:
        """Train until `finished`. Yields between steps, where the caller may save or stop."""
        devices = [self.device] if self.device.type == "cuda" else []
        with torch.random.fork_rng(devices=devices), torch.enable_grad():
            while not self.finished():
                yield from self._epoch(*divmod(self.optimiser.steps, self.batches.steps))

    def _epoch(self, epoch: int, first_step: int) -> Iterator[None]:
        course, total, size = self.course, len(self.dataset.train), self.batches.step_rows
        self.progress.start(f"Epoch {epoch + 1}", total - first_step * size)
        with closing(self.batches.epoch(epoch, first_step)) as batches:
            asked = time.perf_counter()
            for step, batch in enumerate(batches, first_step):
                waited = time.perf_counter() - asked
                self.step(batch)
                if due := step + 1 in self.marks:
                    synchronise(self.device)
                rows = min(size, total - step * size)
                if self._timing:
                    course.rows, course.waited = course.rows + rows, course.waited + waited
                    course.seconds += time.perf_counter() - asked
                self._timing = True
                self.progress.advance(rows)
                if due:
                    self.validate()
                yield
                if self.finished():
                    return
                asked = time.perf_counter()

    def agree(self) -> None:
        """Make the ranks' states equal: each has kept BatchNorm statistics and a loss of its own."""
        if self.team.size > 1:
            for tensor in (self.totals, *self.network.buffers()):
                if tensor.is_floating_point():
                    self.team.sum(tensor).div_(self.team.size)

    def validate(self) -> None:
        """Measure the averaged network, and keep it if it is the best so far."""
        self.agree()
        loss, weight = self.totals.tolist()
        self.totals.zero_()
        network, team, course = self.optimiser.averaged(), self.team, self.course
        share = (team.rank, team.size)
        rows = score_store(network, self.dataset.encoder, self.dataset.valid, MOST_VALIDATION_ROWS, share)
        team.sum(torch.from_numpy(rows.logits))
        if not (loss <= DIVERGED_LOSS * weight and np.abs(rows.logits).max() < 1e20):
            course.diverged = True
            return
        slope, shift = fit_calibration(rows)
        rows = Scored(rows.logits * np.float32(slope) + np.float32(shift), rows.labels, rows.weights)
        rows = corrected(rows, self.settings.negative_rate)
        record = {
            "step": self.optimiser.steps,
            "epoch": self.optimiser.steps / self.batches.steps,
            "train_logloss": loss / (weight or 1),
            "auc": rows.auc()[0],
            "logloss": rows.logloss()[0],
            "slope": slope,
            "shift": shift,
            "seconds": course.seconds,
        }
        course.history.append(record)
        if course.best is None or merit(record, self.settings) > merit(course.best, self.settings):
            course.best = record
            team.lead(lambda: save_weights(network, self.best_path))
        self.progress.validated(record | {"best": record is course.best})

    @property
    def best_path(self) -> Path:
        """Named after its step, so that an earlier checkpoint still finds the weights that were best then."""
        return self.folder / f"best-{self.course.best and self.course.best['step']}.safetensors"

    def secure_best(self) -> None:
        """Make sure that the best weights are on the disk."""
        if self.course.best:
            flush(self.best_path)

    def final_network(self, calibration: dict[str, Any] | None = None) -> Network:
        """The best network seen, or without validation the last, calibrated and on the CPU. Ends training."""
        network, best = self.optimiser.averaged(), self.course.best
        del self.optimiser, self.network
        if best:
            network.load_state_dict(load_file(self.best_path))
        calibration = best or calibration
        if calibration is None or not all(p.sum().isfinite() for p in network.parameters()):
            raise InputError(
                "training diverged: the loss became huge or NaN, and no model was saved. Try a"
                f" --learning-rate below {self.settings.learning_rate:g}, --init-scale 0.5 or --norm layer."
            )
        network.calibrate(calibration["slope"], calibration["shift"])
        return network.cpu()


def merit(metrics: dict[str, Any], settings: Settings) -> float:
    """The number by which models are chosen: the higher, the better."""
    use_auc = settings.monitor == "auc" and metrics["auc"] is not None
    return float(metrics["auc"] if use_auc else -metrics["logloss"])
