"""The training loop: step, validate, keep the best."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.numpy import load_file
from torch import Tensor

from lowcross.arrays import Arrays, reuse_freed_memory, save_arrays
from lowcross.dataset.prepare import Dataset
from lowcross.errors import InputError
from lowcross.features.position import REFERENCE
from lowcross.kernels import backend_for, compiled_kernels_allowed
from lowcross.kernels.randomness import InitialisingWith, dropping_with
from lowcross.nn.network import Network
from lowcross.progress import Progress
from lowcross.schema.network import POSITION, POSITION_SCALE, NetworkSpec
from lowcross.schema.settings import ResolvedSettings
from lowcross.scoring.scorer import Scorer
from lowcross.training.batches import Batch, Batches
from lowcross.training.distributed import ProcessGroup
from lowcross.training.fused_step import FusedStep, is_fusable
from lowcross.training.hardware import DTYPES, scoring_backend, synchronise
from lowcross.training.history import History, Record, selection_score
from lowcross.training.optimiser import Optimiser
from lowcross.training.validation import judge, loss_rows, store_logits

DIVERGED_LOSS = 20.0  # a mean log loss that no working model has
_WHITENING_ROWS = 20_000
MOST_VALIDATION_ROWS = 1_000_000  # that choose the best weights; the final metrics use all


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
        self.device, self.dtype = torch.device(settings.device), DTYPES[settings.precision]
        self.batches = Batches(dataset, settings, self.group.rank, self.group.size)
        steps, count = self.batches.steps, settings.validations if epochs is None else 0
        self.last_step = math.ceil((settings.epochs if epochs is None else epochs) * steps)
        self.validation_steps = {math.ceil(steps * (index + 1) / count) for index in range(count)}
        self.warm = warm
        spec = dataset.labels.network(settings, dataset.encoder.layout)
        self.network = self._initial_network(spec, start).to(self.device).train()
        self.optimiser = Optimiser(self.network, settings, steps, self.dtype == torch.float16)
        self._fused = (
            FusedStep(self.network, self.optimiser, settings) if is_fusable(spec, settings) else None
        )
        self.totals = torch.zeros(2, device=self.device)  # loss and weight since the last validation
        self._timing, self._generator = self.last_step == 1, torch.Generator(self.device)
        reuse_freed_memory()

    def _initial_network(self, spec: NetworkSpec, start: Arrays | None) -> Network:
        settings = self.settings
        # Where no weight stands between the embeddings and the logit, they must start small.
        deviation = (
            min(settings.embedding_init, 0.01) if "linear" in spec.branches else settings.embedding_init
        )
        with InitialisingWith(settings.seed):
            network = Network(spec, deviation)
        if start:
            network.load_state_dict({name: torch.from_numpy(array) for name, array in start.items()})
            return network
        if settings.model == "lr":  # Each embedding is a coefficient, so the head starts by adding them up.
            network.head.weight.data[:, spec.layout.dense :] = 1
        network.head.bias.data.copy_(torch.tensor(self.dataset.base_rates, dtype=torch.float64).logit())
        if network.position is not None and (positions := self.dataset.labels.positions):
            network.position.data[:, 0] = torch.tensor(positions.terms) / POSITION_SCALE
        if self.settings.whiten:
            sample = self.dataset.train.take("values", self.dataset.train.spaced(_WHITENING_ROWS))
            network.embeddings.fit_whitening(torch.from_numpy(sample), self.settings.whiten)
        return network

    def step(self, batch: Batch) -> None:
        """One update, from the weighted mean loss of all ranks' rows."""
        group, optimiser, where = self.group, self.optimiser, batch.ids.device
        self._generator.manual_seed(
            (self.settings.seed * 0x9E3779B1 + optimiser.steps * group.size + group.rank) % 2**63
        )
        weight = group.sum(batch.weights.sum())
        factor = optimiser.loss_scale / weight.clamp(min=1e-30)
        size, embeddings = -(-self.settings.batch_size // group.size), self.network.embeddings
        fused = self._fused if compiled_kernels_allowed() else None
        touched = []  # the table rows of each batch, with their gradients
        for start in range(0, len(batch.labels), size):
            part = batch.rows(start, start + size)
            x0 = embeddings(
                part.ids, part.values, torch.float32 if fused else self.dtype, optimiser.table_scale
            )
            loss, grad = (fused or self._with_autograd)(x0, part, factor, self._generator)
            touched.append(embeddings.backward(part.ids, part.values, grad, optimiser.table_scale))
            self.totals[0] += loss.nan_to_num(0, 0)  # Such a step is skipped, and counted.
        self.totals[1] += weight / group.size
        if touched:
            rows, grads = touched[0] if len(touched) == 1 else map(torch.cat, zip(*touched, strict=True))
            rows, grads = backend_for(grads).merge_repeats(rows, grads)
        else:  # This rank's share of the step was empty.
            rows, grads = batch.ids.new_empty(0), batch.values.new_empty(0, embeddings.size)
        rows, grads = group.join_gradients(optimiser.grads, rows, grads)
        if self.warm and optimiser.table and not optimiser.steps:
            slots = self.batches.step_rows * len(self.dataset.encoder.layout.slot_fields)
            counts = torch.from_numpy(self.dataset.encoder.row_counts()).to(where)
            optimiser.table.recall(
                counts, (grads / optimiser.loss_scale).square().mean(dim=1).sum() / max(slots, 1)
            )
        optimiser.step(rows, grads)

    def _with_autograd(
        self, x0: Tensor, batch: Batch, factor: Tensor, generator: torch.Generator
    ) -> tuple[Tensor, Any]:
        """The twin of `FusedStep`, for any network and device."""
        with (
            torch.autocast(x0.device.type, self.dtype, enabled=self.dtype != torch.float32),
            dropping_with(generator),
        ):
            logits = self.network(x0.requires_grad_(), batch.positions)
        loss = torch.nn.functional.binary_cross_entropy_with_logits(
            logits, batch.labels, batch.label_weights, reduction="sum"
        )
        loss.backward(factor)
        return loss.detach(), x0.grad

    def finished(self) -> bool:
        """Whether the epochs or the patience have run out, or training has diverged."""
        records, best = self.history.records, self.history.best
        stale = best is not None and records[-1]["epoch"] - best["epoch"] >= self.settings.patience - 1e-9
        return stale or self.history.diverged or self.optimiser.steps >= self.last_step

    def run(self) -> Iterator[None]:
        """Train until `finished`. Yields between steps, where the caller may save or stop."""
        with torch.enable_grad():
            if self.warm and self.validation_steps and not self.optimiser.steps and not self.history.records:
                self.validate()  # The earlier weights are the first candidate.
            while not self.finished():
                yield from self._epoch(*divmod(self.optimiser.steps, self.batches.steps))

    def _epoch(self, epoch: int, first_step: int) -> Iterator[None]:
        history, total, size = self.history, len(self.dataset.train), self.batches.step_rows
        self.progress.start(f"Epoch {epoch + 1}", total - first_step * size)
        with closing(self.batches.epoch(epoch, first_step)) as batches:
            asked = time.perf_counter()
            for step, batch in enumerate(batches, first_step):
                waited = time.perf_counter() - asked
                self.step(batch)
                if due := step + 1 in self.validation_steps:
                    synchronise(self.device)
                rows = min(size, total - step * size)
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

    def synchronise_ranks(self) -> None:
        """Make the ranks' states equal: each has kept BatchNorm statistics and a loss of its own."""
        if self.group.size > 1:
            for tensor in (self.totals, *self.network.buffers()):
                if tensor.is_floating_point():
                    self.group.sum(tensor).div_(self.group.size)

    def validate(self) -> None:
        """Measure the averaged network, and keep it if it is the best so far."""
        self.synchronise_ranks()
        loss, weight = self.totals.tolist()
        self.totals.zero_()
        weights, group, history = self.optimiser.averaged(), self.group, self.history
        labels, valid = self.dataset.labels, self.dataset.valid
        rows = valid.spaced(MOST_VALIDATION_ROWS)
        logits = store_logits(self._scorer(weights), valid, rows, group.rank, group.size)
        group.sum(torch.from_numpy(logits))
        if not (loss <= DIVERGED_LOSS * len(labels) * weight and np.abs(logits).max() < 1e20):
            history.diverged = True
            return
        by_label = loss_rows(labels, valid, rows, logits, self.settings.negative_rate)
        record = {
            "step": self.optimiser.steps,
            "epoch": self.optimiser.steps / self.batches.steps,
            "train_logloss": loss / (weight or 1) if self.optimiser.steps else None,
            **judge(labels, by_label, self.dataset.balance, self.settings, self.warm),
            "seconds": history.seconds,
        }
        history.records.append(record)
        if history.best is None or selection_score(record, self.settings) > selection_score(
            history.best, self.settings
        ):
            history.best = record
            group.lead(lambda: save_arrays(weights, self.best_path))
        self.progress.validated(record | {"best": record is history.best})

    @property
    def best_path(self) -> Path:
        """Named after its step, so that an earlier checkpoint still finds the weights that were best then."""
        return self.folder / f"best-{self.history.best and self.history.best['step']}.safetensors"

    def _scorer(self, weights: Arrays) -> Scorer:
        backend = scoring_backend(self.settings.device)
        dataset = self.dataset
        return Scorer(
            self.settings,
            dataset.labels,
            dataset.encoder,
            weights,
            backend=backend,
            live=dataset.live,
            seen=dataset.seen,
        )

    def finish(self, calibration: Record | None = None) -> Scorer:
        """End training with the best model seen or, without validation, the last with this calibration."""
        best = self.history.best
        weights = load_file(self.best_path) if best else self.optimiser.averaged()
        del self.optimiser, self.network, self._fused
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
        return self._scorer(weights)
