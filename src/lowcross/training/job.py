"""The steps that `train`, `compare` and `tune` are made of: read, prepare, probe and train."""

import hashlib
import json
import shutil
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from lowcross import __version__
from lowcross.cpus import local_ranks
from lowcross.dataset.click_log import ClickLog, read_log
from lowcross.dataset.fit import fit_pipeline
from lowcross.dataset.grow import grow_pipeline, grow_weights
from lowcross.dataset.log_files import LogFiles
from lowcross.dataset.positives import read_positives
from lowcross.dataset.prepare import Dataset, Earlier, encode_log, is_encoded, open_dataset
from lowcross.dataset.shares import parse_share
from lowcross.errors import InputError
from lowcross.features.label import Labels
from lowcross.live.memory import LiveMemory
from lowcross.model.provenance import Invocation
from lowcross.model.trained import TrainedModel
from lowcross.progress import Progress, logger
from lowcross.schema.settings import DATA_SETTINGS, RESUMABLE_SETTINGS, ResolvedSettings, Settings
from lowcross.scoring.baseline import baseline_scores
from lowcross.tables.chunk import Chunk
from lowcross.threads import limited, thread_count
from lowcross.training import checkpoint
from lowcross.training.defaults import regularisations
from lowcross.training.group import ProcessGroup
from lowcross.training.history import selection_score
from lowcross.training.loop import Trainer
from lowcross.training.memory import advising
from lowcross.training.plan import make_plan
from lowcross.training.precompile import Compiler
from lowcross.training.thinning import sampled_like

MEASURED, REFIT = "measured", "refit"  # the folders of the run that validates, and of the run on all rows
_SHARES = "shares"  # that of the files which the ranks have parsed


@dataclass
class Job:
    """Every process of a group has the same job. Each parses some files, and the leader prepares them."""

    files: LogFiles
    folder: Path  # for encoded rows and checkpoints. Whatever an earlier run left there is used.
    progress: Progress
    group: ProcessGroup = field(default_factory=ProcessGroup)
    invocation: Invocation | None = None  # Without it, there is no cache.
    init: TrainedModel | None = None  # the model of a warm start
    init_live: LiveMemory | None = None
    cache: Path | None = None  # a lasting folder for encoded rows
    resumable: bool = False  # whether to keep checkpoints
    compiler: Compiler = field(default_factory=Compiler)

    def __post_init__(self) -> None:
        self.seconds: dict[str, float] = defaultdict(float)  # of each phase
        self.memory: dict[str, int] = {}  # as planned, for the advice if it runs out
        self._datasets: list[Dataset] = []
        self._parsed: LogFiles | None = None  # once the ranks have parsed their shares

    def close(self) -> None:
        """Let go of the encoded rows, so that their folder can be deleted."""
        for dataset in self._datasets:
            dataset.close()

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time a block, and give advice if it runs out of memory."""
        started = time.perf_counter()
        with advising(self.memory):
            yield
        self.seconds[name] += time.perf_counter() - started

    @cached_property
    def log(self) -> ClickLog:
        """The labelled rows, which are read when they are first needed."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with self.phase("reading"):
            if self.files.settings.positives:
                earlier = self.init.pipeline.retrieval if self.init else None
                return read_positives(self.files, self.progress, self.folder, earlier, self.init_live)
            files, init = self._parsed or self.files, self.init
            files = sampled_like(init, files, self.folder) if init else files
            log = read_log(files, self.progress, self.folder, init.labels if init else None, self._request)
            shutil.rmtree(self.folder / _SHARES, ignore_errors=True)
            return log

    @property
    def _request(self) -> tuple[str, ...]:
        """The columns within which the --init model compares rows."""
        return self.init.pipeline.request if self.init and self.init.pipeline.encoder.comparison else ()

    def _parse_shares(self) -> None:
        files, group, folder = self.files, self.group, self.folder / _SHARES
        file_count = sum(len(source.parts) for source in files.sources.values())
        # Positives, and a log that may have to be thinned, are read in other ways.
        is_plain = not files.settings.positives and not (self.init and self.init.settings.negative_rate < 1)
        if min(group.size, file_count) > 1 and is_plain and not self._parsed:
            with self.phase("reading"):
                group.lead(lambda: shutil.rmtree(folder, ignore_errors=True))
                folder.mkdir(parents=True, exist_ok=True)
                self._parsed = group.each(
                    lambda: parse_share(files, self._request, folder, group.rank, group.size)
                )

    @property
    def settings(self) -> Settings:
        """The settings as given. The leader's also name the column of times that was found."""
        return self.log.settings if self.group.leader else self.files.settings

    def earlier_rows(self, labels: Labels) -> int:
        """From how many rows the --init model has learned these same labels."""
        return self.init.provenance.rows if self.init and self.init.labels.same_outcomes(labels) else 0

    def prepare(self, stage: str = MEASURED) -> Dataset:
        """The encoded rows: the leader writes them unless they are there, and every rank opens them."""
        place = self.folder / stage / "rows"
        if self.cache and self.invocation:
            settings = {name: self.invocation["settings"][name] for name in DATA_SETTINGS}
            key = json.dumps([__version__, stage, {**self.invocation} | {"settings": settings}])
            place = self.cache / hashlib.sha256(key.encode()).hexdigest()[:16]

        def encode() -> Dataset | None:
            # The other ranks of this host only wait, so the leader takes their threads.
            with limited(thread_count() * local_ranks()) if self.group.size > 1 else nullcontext():
                return self._encoded(replace(self.log, everything_trains=stage == REFIT), place)

        self._parse_shares()
        dataset = self.group.lead(encode)
        if not is_encoded(place):
            raise InputError(
                f"rank {self.group.rank} cannot see {place}. Put it on a disk that all ranks share."
            )
        self._datasets.append(dataset or open_dataset(place))
        return self._datasets[-1]

    def _encoded(self, log: ClickLog, place: Path) -> Dataset | None:
        if is_encoded(place):
            return None
        init = self.init
        with self.phase("fitting"):
            fitted = (
                grow_pipeline(log, init.pipeline, init.labels, self.init_live) if init else fit_pipeline(log)
            )
            # This refuses a model that cannot fit in memory, before the rows are encoded.
            make_plan(log.settings, fitted.pipeline.encoder, fitted.labels, log.training_rows)

        def earlier_scores(chunk: Chunk, comparisons: np.ndarray) -> np.ndarray:
            assert init
            return baseline_scores(init.scorer, chunk, init.scorer.score(chunk, comparisons))

        with self.phase("encoding"):
            scores = earlier_scores if self.earlier_rows(fitted.labels) else None
            dataset = encode_log(log, fitted, place, Earlier(init.seen, scores) if init else None)
        if dataset.live and not self.cache:  # A cache outlives the run, so it shares no file with the model.
            dataset.live.note_saved(place)
        return dataset

    def trainer(
        self, dataset: Dataset, settings: ResolvedSettings, stage: str, epochs: float | None = None
    ) -> Trainer:
        """A trainer in a stage's folder, at its checkpoint if there is one."""
        folder, init = self.folder / stage, self.init
        folder.mkdir(parents=True, exist_ok=True)
        saved = checkpoint.saved_settings(folder)
        if saved:  # A newer lowcross, or another machine, might choose otherwise.
            settings = replace(saved, **{name: getattr(settings, name) for name in RESUMABLE_SETTINGS})
        start = grow_weights(init.scorer.weights, init.pipeline.encoder, dataset.encoder) if init else None
        self.compiler.wait()
        with advising(self.memory):
            warm = bool(self.earlier_rows(dataset.labels))
            trainer = Trainer(dataset, settings, folder, self.progress, self.group, start, epochs, warm)
        if saved:
            checkpoint.restore(trainer)
            logger.info(f"Resuming after step {trainer.steps:,}.")
        return trainer

    def train(self, trainer: Trainer) -> None:
        """Run a trainer to its end."""
        with self.phase("training"):
            if self.resumable:
                checkpoint.run_with_checkpoints(trainer)
            else:
                for _ in trainer.run():
                    pass
        if trainer.history.diverged and not trainer.history.best and self.group.leader:
            shutil.rmtree(trainer.folder)  # nothing worth resuming

    def probe(self, dataset: Dataset, settings: ResolvedSettings) -> dict[str, Any]:
        """For a new model without counters, the embeddings' regularisation that does best in a short run."""
        tries = regularisations(self.settings, dataset.encoder)
        if dataset.encoder.counters or self.init or len(tries) == 1:
            return {}
        # Loose embeddings look good until rows begin to repeat, so a probe must go on for a few epochs.
        epochs, scores = max(settings.epochs // 6, 3), []
        if len(tries) * epochs > settings.epochs:  # The probes would take longer than the run.
            return {}
        for number, changes in enumerate(tries, 1):
            with self.phase("training"), self.progress.within(f"probe {number} of {len(tries)}"):
                trainer = self.trainer(dataset, replace(settings, epochs=epochs, **changes), "probe")  # type: ignore[arg-type]
                for _ in trainer.run():
                    pass
            best = trainer.history.best
            scores.append(selection_score(best, settings) if best else -np.inf)
        self.group.lead(lambda: shutil.rmtree(self.folder / "probe"))
        return tries[int(np.argmax(scores))]
