"""`compare`: several models on one split, one encoder and one loop, with paired intervals."""

import shutil
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from lowcross.dataset.prepare import Dataset
from lowcross.dataset.store import Store
from lowcross.errors import InputError, listing, suggestion
from lowcross.experiments import trees
from lowcross.features.outputs import odds
from lowcross.progress import logger
from lowcross.schema.findings import announce
from lowcross.schema.settings import MODELS, Settings
from lowcross.scoring.metrics import Scored
from lowcross.scoring.moments import ranked_lists
from lowcross.training.defaults import regularisations
from lowcross.training.fused import suits_kernel
from lowcross.training.hardware import has_pytorch
from lowcross.training.history import selection_score
from lowcross.training.job import Job
from lowcross.training.loop import check_engine
from lowcross.training.plan import make_plan
from lowcross.training.run import SHARP_RUN, sharpened
from lowcross.training.too_good import check_too_good
from lowcross.training.validation import loss_rows, store_logits

MOST_ROWS = 500_000  # that the models are measured on


class _Run(NamedTuple):
    """One model with one seed. What a kind of model lacks is None."""

    logits: np.ndarray
    seconds: float
    parameters: int | None = None
    embedding_parameters: int | None = None
    seconds_per_epoch: float | None = None
    selection_score: float = 0.0  # on the validation rows


def check_models(names: Sequence[str] | None, settings: Settings) -> list[str]:
    """The models to compare: those named, or all that are installed."""
    for name in names or ():
        if name not in (*MODELS, *trees.LIBRARIES):
            raise InputError(f"--models has no {name!r}. {suggestion(name, [*MODELS, *trees.LIBRARIES])}")
        if name in trees.LIBRARIES and name not in trees.installed():
            raise InputError(f"--models {name} needs that library: pip install {name}")
        if name in MODELS:
            check_engine(replace(settings, model=name))
    if names:
        return list(dict.fromkeys(names))
    networks = [name for name in MODELS if suits_kernel(replace(settings, model=name)) or has_pytorch()]
    if left_out := [name for name in MODELS if name not in networks]:
        logger.warning(f"{listing(left_out)} are left out. To add them, run: pip install 'lowcross[torch]'")
    return [*networks, *trees.installed()]


def compare(job: Job, names: Sequence[str], seeds: int) -> dict[str, Any]:
    """Train each model with each seed, and measure it on the test rows, or without any on validation rows."""
    dataset, given = job.prepare(), job.settings
    announce(dataset.findings)
    store = _measured(dataset)
    chosen = store.spaced(MOST_ROWS)
    lists = ranked_lists(
        *(store.take(name, chosen) if name in store.arrays else None for name in ("groups", "requests"))
    )
    groups = lists.units if lists else None
    focus, blank = dataset.labels.index(given.focus), np.zeros((len(chosen), len(dataset.labels)))
    rows = replace(loss_rows(dataset.labels, store, chosen, blank, given.negative_rate)[focus], groups=groups)
    models: list[dict[str, Any]] = []
    influences, failed = [], []
    for name in names:
        overrides, runs = _runs(job, dataset, name, range(given.seed, given.seed + seeds))
        if not runs:
            failed.append(name)
            continue
        scored = [
            replace(rows, logits=run.logits).unsampled(1.0 if focus else given.negative_rate) for run in runs
        ]
        if (label := dataset.labels[focus]).numeric:
            known = store.take("weights", chosen) * (rows.weights > 0)
            values = np.nan_to_num(store.take("labels", chosen)[:, focus])
            scored = [
                Scored(run.logits, values, known, groups, odds(run.logits) * label.scale + label.low)
                for run in runs
            ]
        summary, influence = _summarise(runs, scored)
        models.append({"name": name, "overrides": dict(overrides)} | summary)
        influences.append(influence)
    if not models:
        raise InputError("no model could be trained. The warnings above say why.")
    order = sorted(
        range(len(models)),
        key=lambda index: (-(models[index]["auc"] or 0), models[index].get("mse", models[index]["logloss"])),
    )
    for index in order:
        for metric, row_influences in influences[index].items():
            difference = models[index][metric] - models[order[0]][metric]
            models[index][f"{metric}_difference"] = difference
            paired = row_influences - influences[order[0]][metric]
            models[index][f"{metric}_difference_interval"] = rows.interval(difference, paired)
    announce(list(check_too_good(dataset, models[order[0]]["auc"])))
    return {
        "failed": failed,
        "models": [models[index] for index in order],
        "measured_on": "test" if store is dataset.test else "valid",
        "label": dataset.labels.columns[focus],
        "rows": len(chosen),
        "seeds": seeds,
        "counters": dataset.encoder.counters is not None,
    }


def _measured(dataset: Dataset) -> Store:
    return dataset.test if len(dataset.test) else dataset.valid


def _runs(job: Job, dataset: Dataset, name: str, seeds: range) -> tuple[dict[str, Any], list[_Run]]:
    """The overrides that the first seed's validation prefers, and the runs with them that did not fail."""
    tries = regularisations(replace(job.settings, model=name), dataset.encoder) if name in MODELS else [{}]
    runs = []
    for seed in seeds:
        done = []
        for overrides in tries:
            try:
                with job.progress.within(f"{name}, seed {seed}"):
                    done.append((_run(job, dataset, name, seed, overrides), overrides))
            except InputError as error:
                logger.warning(f"a run of {name} with seed {seed} is left out: {error.message}")
            finally:
                for folder in ("run", SHARP_RUN):
                    shutil.rmtree(job.folder / folder, ignore_errors=True)
        if done:
            best, preferred = max(done, key=lambda pair: pair[0].selection_score)
            tries = [preferred]
            runs.append(best)
    return tries[0], runs


def _run(job: Job, dataset: Dataset, name: str, seed: int, overrides: dict[str, Any]) -> _Run:
    store, focus = _measured(dataset), dataset.labels.index(job.settings.focus)
    if name not in MODELS:
        job.progress.start("Growing trees")
        return _Run(
            *trees.run(name, dataset, store, store.spaced(MOST_ROWS), seed, focus, job.settings.negative_rate)
        )
    given = replace(job.settings, model=name, seed=seed, **overrides)
    settings, _ = make_plan(given, dataset.encoder, dataset.labels, len(dataset.train))
    started = time.perf_counter()
    trainer = job.trainer(dataset, settings, "run")
    job.train(trainer)
    trainer = sharpened(job, trainer, given)
    scorer, seconds = trainer.finish(), time.perf_counter() - started
    logits = store_logits(scorer, store, store.spaced(MOST_ROWS))[:, focus]
    total, embeddings = scorer.spec.count_parameters()
    epoch_seconds = len(dataset.train) / (trainer.history.rows_per_second or 1)
    assert trainer.history.best is not None
    return _Run(
        logits,
        seconds,
        total - embeddings,
        embeddings,
        epoch_seconds,
        selection_score(trainer.history.best, settings),
    )


def _summarise(runs: list[_Run], scored: list[Scored]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Means over the seeds, and each row's influence on them."""
    summary: dict[str, Any] = {
        "parameters": runs[0].parameters,
        "embedding_parameters": runs[0].embedding_parameters,
    }
    for name in ("seconds", "seconds_per_epoch"):
        times = [getattr(run, name) for run in runs]
        summary[name] = None if None in times else float(np.median(times))
    influences = {}
    summary |= {"auc": None, "logloss": None}
    for metric in ("auc", "logloss") if scored[0].expected is None else ("mse",):
        values, row_influences = zip(*(getattr(rows, metric)() for rows in scored), strict=True)
        summary[metric] = summary[f"{metric}_spread"] = None
        if None not in values:
            summary[metric], summary[f"{metric}_spread"] = float(np.mean(values)), float(np.ptp(values))
            influences[metric] = np.mean(row_influences, axis=0)
    return summary, influences
