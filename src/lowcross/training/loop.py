"""The training loop: step, validate, keep the best."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from lowcross.data.batches import Batch, Batches
from lowcross.data.prepare import Dataset
from lowcross.errors import InputError
from lowcross.model.architecture import build_network
from lowcross.model.metrics import Scored, fit_calibration
from lowcross.model.scorer import corrected, score_store
from lowcross.nn.network import Network
from lowcross.progress import Progress, log
from lowcross.settings import Settings
from lowcross.training.hardware import DTYPES, synchronise
from lowcross.training.optimiser import Optimiser

DIVERGED_LOSS = 20.0  # a mean log loss that no working model has


class Trainer:
    """Trains one network. The best weights so far wait in `folder`, not in memory."""

    def __init__(self, dataset: Dataset, settings: Settings, folder: Path, progress: Progress) -> None:
        self.dataset, self.settings, self.progress = dataset, settings, progress
        self.device, self.dtype = torch.device(settings.device), DTYPES[settings.precision]
        self.best_path = folder / "best.safetensors"
        step_rows = settings.batch_size * settings.accumulate
        self.batches = Batches(
            dataset.train, dataset.encoder, step_rows, settings.id_dropout, settings.seed, self.device
        )
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(settings.seed)
            self.network = build_network(settings, dataset.encoder.layout).to(self.device)
        self.network.head.bias.data.fill_(math.log(dataset.base_rate / (1 - dataset.base_rate)))
        self.optimiser = Optimiser(self.network, settings, self.batches.steps, self.dtype == torch.float16)
        self.history: list[dict[str, Any]] = []
        self.best: dict[str, Any] | None = None
        self.totals = torch.zeros(2, device=self.device)  # loss and weight since the last validation
        self.seconds, self.rows = 0.0, 0  # in training passes alone
        # After freeing a large block, glibc keeps freed memory for reuse instead of faulting it in anew.
        torch.empty(30 << 20, dtype=torch.uint8)

    def step(self, batch: Batch) -> None:
        """One update, from the weighted mean loss of the batch's rows."""
        settings, weight = self.settings, batch.weights.sum()
        generator = (
            torch.cuda.default_generators[batch.ids.device.index]
            if batch.ids.is_cuda
            else torch.default_generator
        )
        generator.manual_seed((settings.seed * 0x9E3779B1 + self.optimiser.steps + 1) % 2**63)
        factor = self.optimiser.loss_scale / weight.clamp(min=1e-30)
        for start in range(0, len(batch.labels), settings.batch_size):
            part = batch.rows(start, start + settings.batch_size)
            with torch.autocast(self.device.type, self.dtype, enabled=self.dtype != torch.float32):
                logits = self.network(part.ids, part.values)
            loss = weighted_loss(logits, part.labels, part.weights)
            loss.backward(factor)
            self.totals[0] += loss.detach()
        self.totals[1] += weight
        self.optimiser.step(*self.optimiser.take_touched())

    def run(self) -> Iterator[dict[str, Any]]:
        """Train until the epochs or the patience run out, and yield the record of each validation."""
        settings, steps = self.settings, self.batches.steps
        marks = {
            math.ceil(steps * (index + 1) / settings.validations) for index in range(settings.validations)
        }
        with (
            torch.random.fork_rng(devices=[self.device] if self.device.type == "cuda" else []),
            torch.enable_grad(),
        ):
            for epoch in range(settings.epochs):
                self.progress.start(f"Epoch {epoch + 1}", len(self.dataset.train))
                started = time.perf_counter()
                with closing(self.batches.epoch(epoch)) as batches:
                    for done, batch in enumerate(batches, 1):
                        self.step(batch)
                        self.rows += len(batch.labels)
                        self.progress.advance(len(batch.labels))
                        if done in marks:
                            synchronise(self.device)
                            self.seconds += time.perf_counter() - started
                            if not self.validate():
                                return
                            yield self.history[-1]
                            if (
                                self.best
                                and self.history[-1]["epoch"] - self.best["epoch"] >= settings.patience - 1e-9
                            ):
                                return
                            started = time.perf_counter()

    def validate(self) -> bool:
        """Measure the averaged network, and keep it if it is the best so far. False if training diverged."""
        loss, weight = self.totals.tolist()
        self.totals.zero_()
        loss /= weight or 1
        network = self.optimiser.averaged()
        rows = score_store(network, self.dataset.encoder, self.dataset.valid)
        if not (loss < DIVERGED_LOSS and np.isfinite(rows.logits).all()):
            return self._diverged(loss)
        slope, shift = fit_calibration(rows)
        rows = Scored(rows.logits * np.float32(slope) + np.float32(shift), rows.labels, rows.weights)
        rows = corrected(rows, self.settings.negative_rate)
        record = {
            "step": self.optimiser.steps,
            "epoch": self.optimiser.steps / self.batches.steps,
            "train_logloss": loss,
            "auc": rows.auc()[0],
            "logloss": rows.logloss()[0],
            "slope": slope,
            "shift": shift,
            "seconds": self.seconds,
        }
        self.history.append(record)
        if self.best is None or self._merit(record) > self._merit(self.best):
            save_file(
                {
                    name: value.clone() if value.numel() < 1e6 else value
                    for name, value in network.state_dict().items()
                },
                self.best_path,
            )
            self.best = record
        self.progress.validated(record | {"best": record is self.best})
        return True

    def _merit(self, record: dict[str, Any]) -> float:
        use_auc = self.settings.monitor == "auc" and record["auc"] is not None
        return float(record["auc"] if use_auc else -record["logloss"])

    def _diverged(self, loss: float) -> bool:
        message = (
            f"training diverged by step {self.optimiser.steps:,}: the loss was {loss:.3g}."
            f" Try a --learning-rate below {self.settings.learning_rate:g}, --init-scale 0.5 or --norm layer."
        )
        if self.best is None:
            raise InputError(message)
        log.warning(f"{message} The best weights from before that are kept.")
        return False

    def best_network(self) -> Network:
        """The best network seen, calibrated, on the CPU. This ends training."""
        assert self.best is not None
        network = self.optimiser.averaged()
        del self.optimiser, self.network
        network.load_state_dict(load_file(self.best_path), assign=True)
        network.head.weight.data *= self.best["slope"]
        network.head.bias.data.mul_(self.best["slope"]).add_(self.best["shift"])
        return network.cpu()


def weighted_loss(logits: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
    """The sum of the rows' weighted log losses."""
    return torch.nn.functional.binary_cross_entropy_with_logits(logits, labels, weights, reduction="sum")
