"""A job from a log to a finished model: prepare the rows, train, measure, check, and perhaps refit."""

import hashlib
import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from lowcross import __version__
from lowcross.data.fit import fit_encoder
from lowcross.data.prepare import Dataset, encode_log, is_encoded, open_dataset
from lowcross.data.split import Log
from lowcross.errors import InputError
from lowcross.findings import announce
from lowcross.model.evaluate import evaluate_store
from lowcross.model.scorer import Scorer
from lowcross.progress import log as logger
from lowcross.settings import DATA_SETTINGS, Settings
from lowcross.training import checkpoint, health, warm
from lowcross.training.leaks import check_leaks
from lowcross.training.loop import Trainer
from lowcross.training.memory import advising
from lowcross.training.plan import make_plan
from lowcross.training.team import Team


class Job:
    """Every process of a team runs the same job. The leader alone ends up with the model.

    Args:
        folder: For encoded rows and checkpoints. Whatever an earlier run left there is used.
        request: From `workspace.request`. Without it there are no checkpoints, and no cache.
        init: The model to go on from.
        cache: A lasting folder for encoded rows.
    """

    def __init__(
        self,
        log: Log,
        folder: Path,
        team: Team | None = None,
        request: dict[str, Any] | None = None,
        init: Scorer | None = None,
        cache: Path | None = None,
    ) -> None:
        self.log, self.folder, self.team, self.progress = log, folder, team or Team(), log.progress
        self.request, self.init, self.cache = request, init, cache
        self.seconds: dict[str, float] = defaultdict(float)
        self.memory: dict[str, int] = {}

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
            key = json.dumps([__version__, stage, self.request | {"settings": settings}])
            place = self.cache / hashlib.sha256(key.encode()).hexdigest()[:16]
        made = self.team.lead(lambda: None if is_encoded(place) else self._encode(place))
        if not is_encoded(place):
            raise InputError(
                f"rank {self.team.rank} cannot see {place}. Put it on a disk that all ranks share."
            )
        return made or open_dataset(place)

    def _encode(self, place: Path) -> Dataset:
        with self._phase("fitting"):
            encoder, rows = (
                warm.grow_encoder(self.init.encoder, self.log) if self.init else fit_encoder(self.log)
            )
            make_plan(self.log.settings, encoder, rows)  # a model that cannot fit is refused before encoding
        with self._phase("encoding"):
            return encode_log(
                self.log, encoder, place, self.init.report["origin"]["marks"] if self.init else []
            )

    def trainer(
        self, dataset: Dataset, settings: Settings, stage: str, epochs: float | None = None
    ) -> Trainer:
        """A trainer in a stage's folder, at its checkpoint if there is one."""
        folder = self.folder / stage
        folder.mkdir(parents=True, exist_ok=True)
        saved = checkpoint.saved_settings(folder)
        if saved:  # a newer lowcross, or another machine, might choose otherwise
            settings = replace(saved, device=settings.device, checkpoint_every=settings.checkpoint_every)
        start = warm.grow_network(self.init, dataset.encoder) if self.init else None
        with advising(self.memory):
            trainer = Trainer(dataset, settings, folder, self.progress, self.team, start, epochs)
        if saved:
            checkpoint.restore(trainer)
            logger.info(f"Resuming after step {trainer.optimiser.steps:,}.")
        return trainer

    def train(self, trainer: Trainer) -> None:
        """Run a trainer to its end."""
        with self._phase("training"):
            if self.request:
                checkpoint.run_with_checkpoints(trainer)
            else:
                for _ in trainer.run():
                    pass
        if trainer.course.diverged and not trainer.course.best and self.team.leader:
            shutil.rmtree(trainer.folder)  # nothing worth resuming

    def run(self) -> Scorer | None:
        """Train and measure. It leaves `dataset`, the chosen `settings` and the `best` validation."""
        dataset = self.dataset = self.prepare()
        settings, plan = make_plan(self.log.settings, dataset.encoder, len(dataset.train), bool(self.init))
        self.memory |= plan["memory"]
        self.progress.planned(plan)
        trainer = self.trainer(dataset, settings, "measured")
        self.train(trainer)
        scorer = self.team.lead(lambda: self.finish(trainer, plan))
        if scorer:
            announce(scorer.report["findings"])
        self.best, self.settings = trainer.course.best, trainer.settings
        return scorer

    def finish(self, trainer: Trainer, plan: dict[str, Any]) -> Scorer:
        """Take the trainer's best network, measure it and check its health."""
        dataset, course, settings = trainer.dataset, trainer.course, trainer.settings
        with self._phase("measuring"):
            findings, steps = list(health.check_steps(trainer)), trainer.optimiser.steps
            scorer = Scorer(settings, dataset.target, dataset.encoder, trainer.final_network(), {})
            valid, test = (
                evaluate_store(scorer, store, self.progress) for store in (dataset.valid, dataset.test)
            )
            assert valid is not None
            findings += health.check_learning(scorer.network, dataset, course, valid, settings.epochs)
            findings += check_leaks(dataset, valid["auc"])
        scorer.report = {name: value for name, value in plan.items() if name != "settings"} | {
            "valid": valid,
            "test": test,
            "findings": findings,
            "rows_per_second": course.rows_per_second,
            "seconds": dict(self.seconds),
            "processes": self.team.size,
            "bytes_sent_a_step": self.team.bytes_sent // steps,
            "best": course.best,
            "history": course.history,
            "refitted": False,
            "origin": {  # for --resume and --init
                "request": self.request,
                "given": json.loads(json.dumps(asdict(self.log.settings))),
                "marks": dataset.marks,
            },
        }
        return scorer

    def refit(self, measured: Scorer | None) -> Scorer | None:
        """Train again on every row, for as many epochs as were best. The metrics stay those measured."""
        assert self.best is not None
        self.log.train_on_everything()
        dataset = self.prepare("refit")
        settings, plan = make_plan(self.settings, dataset.encoder, len(dataset.train))
        trainer = self.trainer(dataset, settings, "refit", self.best["epoch"])
        self.train(trainer)
        if measured is None:
            return None
        measured.report["origin"]["marks"] = dataset.marks
        del plan["settings"]
        report = measured.report | plan | {"refitted": True, "seconds": dict(self.seconds)}
        return Scorer(
            trainer.settings, dataset.target, dataset.encoder, trainer.final_network(self.best), report
        )
