"""A job from a log to a finished model: prepare the rows, train, measure, check, and perhaps refit."""

import hashlib
import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lowcross import __version__
from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.fit import fit_encoder
from lowcross.dataset.grow import grow_encoder, grow_weights
from lowcross.dataset.prepare import Dataset, Earlier, encode_log, is_encoded, open_dataset
from lowcross.errors import InputError
from lowcross.features.label import Labels
from lowcross.features.position import REFERENCE
from lowcross.model.provenance import Provenance, Request, identity
from lowcross.model.scorer import Scorer
from lowcross.progress import logger
from lowcross.schema.findings import announce
from lowcross.schema.settings import DATA_SETTINGS, RESUMABLE_SETTINGS, ResolvedSettings, Settings
from lowcross.scoring.measurement import baseline_scores
from lowcross.training import checkpoint, health
from lowcross.training.defaults import regularisations
from lowcross.training.group import ProcessGroup
from lowcross.training.history import Record, selection_score
from lowcross.training.loop import Trainer
from lowcross.training.memory import advising
from lowcross.training.plan import make_plan
from lowcross.training.too_good import check_too_good
from lowcross.training.validation import evaluate_store


class Run(NamedTuple):
    """The outcome of training with validation."""

    dataset: Dataset
    settings: ResolvedSettings
    best: Record | None
    scorer: Scorer | None  # Only the leader has the model.


class Job:
    """Every process of a group runs the same job. The leader alone ends up with the model.

    Args:
        folder: For encoded rows and checkpoints. Whatever an earlier run left there is used.
        request: From `workspace.request`. Without it there is no cache.
        init: The model to go on from.
        cache: A lasting folder for encoded rows.
        resumable: Whether to keep checkpoints.
    """

    def __init__(
        self,
        log: ClickLog,
        folder: Path,
        group: ProcessGroup | None = None,
        request: Request | None = None,
        init: Scorer | None = None,
        cache: Path | None = None,
        resumable: bool = False,
    ) -> None:
        self.log, self.folder, self.group, self.progress = log, folder, group or ProcessGroup(), log.progress
        self.request, self.init, self.cache, self.resumable = request, init, cache, resumable
        self.seconds: dict[str, float] = defaultdict(float)
        self.memory: dict[str, int] = {}
        self._datasets: list[Dataset] = []

    def close(self) -> None:
        """Let go of the encoded rows, so that their folder can be deleted."""
        for dataset in self._datasets:
            dataset.close()

    @contextmanager
    def _phase(self, name: str) -> Iterator[None]:
        started = time.perf_counter()
        with advising(self.memory):
            yield
        self.seconds[name] += time.perf_counter() - started

    def prepare(self, stage: str = "measured") -> Dataset:
        """The encoded rows: the leader writes them unless they are there, and every rank opens them."""
        place = self.folder / stage / "rows"
        if self.cache and self.request:
            settings = {name: self.request["settings"][name] for name in DATA_SETTINGS}
            key = json.dumps([__version__, stage, {**self.request} | {"settings": settings}])
            place = self.cache / hashlib.sha256(key.encode()).hexdigest()[:16]
        made = self.group.lead(lambda: None if is_encoded(place) else self._encode(place, stage))
        if not is_encoded(place):
            raise InputError(
                f"rank {self.group.rank} cannot see {place}. Put it on a disk that all ranks share."
            )
        self._datasets.append(made or open_dataset(place))
        return self._datasets[-1]

    def _encode(self, place: Path, stage: str) -> Dataset:
        log = self.log.for_refit() if stage == "refit" else self.log
        with log.spooling(self.folder):
            return self._fit_and_encode(log, place)

    def _fit_and_encode(self, log: ClickLog, place: Path) -> Dataset:
        with self._phase("fitting"):
            init = self.init
            encoder, rows = (
                grow_encoder(init.encoder, init.labels, log, init.live) if init else fit_encoder(log)
            )
            make_plan(log.settings, encoder, log.labels, rows)  # This refuses a model that cannot fit.
        with self._phase("encoding"):
            score = partial(baseline_scores, init) if init and self._earlier_rows(log.labels) else None
            return encode_log(
                log, encoder, place, Earlier(init.seen, init.provenance.fingerprints, score) if init else None
            )

    def _earlier_rows(self, labels: Labels) -> int:
        """From how many rows the --init model has learned these same labels."""
        if not self.init or not self.init.labels.same_outcomes(labels):
            return 0
        return int(self.init.provenance.rows or self.init.report["training_rows"])

    def _provenance(self, dataset: Dataset) -> Provenance:
        rows, init = len(dataset.train) + self._earlier_rows(dataset.labels), self.init
        origin = Provenance(self.request, self.log.settings.as_json(), rows=rows, joins=self.log.join_paths)
        if init is None:
            return origin
        inherited = {
            "fingerprints": init.provenance.fingerprints,
            "joins": origin.joins or init.provenance.joins,
        }
        return replace(origin, parent=identity(init.report["history"]), **inherited)  # type: ignore[arg-type]

    def trainer(
        self, dataset: Dataset, settings: ResolvedSettings, stage: str, epochs: float | None = None
    ) -> Trainer:
        """A trainer in a stage's folder, at its checkpoint if there is one."""
        folder = self.folder / stage
        folder.mkdir(parents=True, exist_ok=True)
        saved = checkpoint.saved_settings(folder)
        if saved:  # a newer lowcross, or another machine, might choose otherwise
            settings = replace(saved, **{name: getattr(settings, name) for name in RESUMABLE_SETTINGS})
        start = grow_weights(self.init.weights, self.init.encoder, dataset.encoder) if self.init else None
        with advising(self.memory):
            trainer = Trainer(
                dataset,
                settings,
                folder,
                self.progress,
                self.group,
                start,
                epochs,
                bool(self._earlier_rows(dataset.labels)),
            )
        if saved:
            checkpoint.restore(trainer)
            logger.info(f"Resuming after step {trainer.steps:,}.")
        return trainer

    def train(self, trainer: Trainer) -> None:
        """Run a trainer to its end."""
        with self._phase("training"):
            if self.resumable:
                checkpoint.run_with_checkpoints(trainer)
            else:
                for _ in trainer.run():
                    pass
        if trainer.history.diverged and not trainer.history.best and self.group.leader:
            shutil.rmtree(trainer.folder)  # nothing worth resuming

    def probe(self, dataset: Dataset, settings: ResolvedSettings) -> dict[str, Any]:
        """For a new model without counters, the embeddings' regularisation that does best in a short run."""
        tries = regularisations(self.log.settings, dataset.encoder)
        if dataset.encoder.counters or self.init or len(tries) == 1:
            return {}
        # Loose embeddings look good until rows begin to repeat, so a probe must go on for a few epochs.
        epochs, scores = max(settings.epochs // 6, 3), []
        if len(tries) * epochs > settings.epochs:  # The probes would take longer than the run.
            return {}
        for number, changes in enumerate(tries, 1):
            with self._phase("training"), self.progress.within(f"probe {number} of {len(tries)}"):
                trainer = self.trainer(dataset, replace(settings, epochs=epochs, **changes), "probe")  # type: ignore[arg-type]
                for _ in trainer.run():
                    pass
            best = trainer.history.best
            scores.append(selection_score(best, settings) if best else -np.inf)
        self.group.lead(lambda: shutil.rmtree(self.folder / "probe"))
        return tries[int(np.argmax(scores))]

    def run(self) -> Run:
        """Prepare the rows, train, and measure the best model."""
        dataset = self.prepare()
        settings, plan = make_plan(
            self.log.settings,
            dataset.encoder,
            dataset.labels,
            len(dataset.train),
            self._earlier_rows(dataset.labels),
        )
        self.memory |= plan["memory"]
        self.progress.planned(plan)
        self.group.lead(lambda: announce(dataset.findings))
        if not checkpoint.saved_settings(self.folder / "measured"):
            settings = replace(settings, **self.probe(dataset, settings))
        trainer = self.trainer(dataset, settings, "measured")
        self.train(trainer)
        scorer = self.group.lead(lambda: self.finish(trainer, plan))
        if scorer:
            announce(scorer.report["findings"][len(dataset.findings) :])
        return Run(dataset, trainer.settings, trainer.history.best, scorer)

    def finish(self, trainer: Trainer, plan: dict[str, Any]) -> Scorer:
        """Take the trainer's best network, measure it and check its health."""
        dataset, history = trainer.dataset, trainer.history
        with self._phase("measuring"):
            findings = [*dataset.findings, *health.check_steps(trainer)]
            scorer = trainer.finish()
            valid, test = (
                evaluate_store(scorer, store, self.progress) for store in (dataset.valid, dataset.test)
            )
            if valid is None:
                raise InputError(
                    f"no validation row has a {dataset.labels.columns[0]!r}. Check --split and --valid."
                )
            findings += health.check_learning(scorer, dataset, history, valid)
            findings += check_too_good(dataset, valid["auc"])
        scorer.report = {name: value for name, value in plan.items() if name != "settings"} | {
            "valid": valid,
            "test": test,
            "findings": findings,
            "rows_per_second": history.rows_per_second,
            "seconds": dict(self.seconds),
            "processes": self.group.size,
            "bytes_sent_a_step": self.group.bytes_sent // max(self.group.exchanges, 1),
            "best": history.best,
            "history": history.records,
            "refitted": False,
            "data": self.log.description(),
            "split": {
                "time": self.log.settings.time,
                "request": self.log.request,
                "unused_time": self.log.clock,
            },
        }
        scorer.report |= {"labels": (test or valid)["labels"]} if "labels" in valid else {}
        scorer.report |= _position_curve(scorer)
        scorer.tables = self.log.tables
        scorer.provenance = self._provenance(dataset)
        return scorer

    def refit(self, run: Run) -> Scorer | None:
        """Train again on every row, for as many epochs as were best. The metrics stay those measured."""
        assert run.best is not None
        dataset = self.prepare("refit")
        new_shares = {item.name: item.new_share for item in run.dataset.encoder.fields}
        for item in dataset.encoder.fields:  # No rows are left to measure these on.
            item.new_share = new_shares.get(item.name, 0.0)
        settings, plan = make_plan(
            Settings(**asdict(run.settings)), dataset.encoder, dataset.labels, len(dataset.train)
        )
        trainer = self.trainer(dataset, settings, "refit", run.best["epoch"])
        self.train(trainer)
        if run.scorer is None:
            return None
        del plan["settings"]
        report = run.scorer.report | plan | {"refitted": True, "seconds": dict(self.seconds)}
        provenance = self._provenance(dataset)
        scorer = trainer.finish(run.best)
        scorer.seen.chance = run.dataset.seen.chance  # No rows are left to measure it on.
        return replace(
            scorer, report=report | _position_curve(scorer), provenance=provenance, tables=self.log.tables
        )


def _position_curve(scorer: Scorer) -> dict[str, Any]:
    """For the report: each position's factor on the first label's odds. Scores are for the first position."""
    if not (positions := scorer.labels.positions):
        return {}
    factors = np.exp(scorer.position_terms(np.arange(REFERENCE, len(positions)))[:, 0]).tolist()
    curve = [{"position": value, "odds": odds} for value, odds in zip(positions.values, factors, strict=True)]
    return {"position": {"column": positions.column, "reference": positions.values[0], "curve": curve}}
