"""`tune`: a search with Optuna that starts from the default, and chooses by validation rows alone."""

import math
import shutil
import time
from collections.abc import Callable, Collection
from dataclasses import asdict, replace
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from lowcross.errors import InputError
from lowcross.live.memory import LiveMemory
from lowcross.model.trained import TrainedModel
from lowcross.network.spec import CROSS_MODELS
from lowcross.progress import logger
from lowcross.schema.settings import ResolvedSettings, Settings
from lowcross.training.defaults import SHARP, worth_sharpening
from lowcross.training.history import selection_score
from lowcross.training.job import Job
from lowcross.training.loop import Trainer
from lowcross.training.plan import make_plan
from lowcross.training.run import finished_model, measure

# Its number, state and settings, and if it validated: auc, logloss, merit (the selection score) and curve.
Trial = dict[str, Any]


def _space(default: ResolvedSettings, fixed: Collection[str]) -> dict[str, Any]:
    """What is searched. Each range holds the default, and a setting that the user gave stays as it is."""
    space: dict[str, Any] = {
        "embedding_size": CategoricalDistribution(sorted({4, 8, 16, 32, default.embedding_size})),
        "learning_rate": FloatDistribution(default.learning_rate / 5, default.learning_rate * 5, log=True),
        "dropout": FloatDistribution(0, max(0.5, default.dropout)),
        "id_dropout": FloatDistribution(0, max(100, default.id_dropout)),
        "weight_decay": FloatDistribution(default.weight_decay / 10, default.weight_decay * 30 + 1e-9),
    }
    if default.optimiser == "sparse":
        space["embedding_decay"] = FloatDistribution(0, max(8, default.embedding_decay))
    if default.model in CROSS_MODELS:
        space["cross_layers"] = IntDistribution(1, max(4, default.cross_layers))
    if default.model == "lowrank":
        space["rank"] = CategoricalDistribution(list(dict.fromkeys([default.rank, 8, 16, 32, 64])))
    return {name: distribution for name, distribution in space.items() if name not in fixed}


def _study(space: dict[str, Any], default: ResolvedSettings, trials: list[Trial]) -> optuna.Study:
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(
        direction="maximize",
        sampler=optuna.samplers.TPESampler(n_startup_trials=6, seed=(default.seed + len(trials)) % 2**32),
        pruner=optuna.pruners.MedianPruner(n_startup_trials=3, n_warmup_steps=2 * default.validations),
    )
    for trial in trials:
        if "merit" in trial:
            study.add_trial(
                optuna.trial.create_trial(
                    state=TrialState.PRUNED if trial["state"] == "pruned" else TrialState.COMPLETE,
                    value=trial["merit"],
                    params={name: trial["settings"][name] for name in space},
                    distributions=space,
                    intermediate_values=dict(enumerate(trial["curve"], 1)),
                )
            )
    if not trials:
        study.enqueue_trial({name: getattr(default, name) for name in space})
    return study


def tune(
    job: Job,
    fixed: Collection[str],
    deadline: float,
    trials: list[Trial],
    record: Callable[[TrainedModel | None, LiveMemory | None], None],
) -> None:
    """Add to `trials` until the monotonic clock reaches `deadline`.

    After each trial `record` is called, with the model if it is the best so far.
    """
    dataset, given = job.prepare(), job.settings
    default, plan = make_plan(given, dataset.encoder, dataset.labels, len(dataset.train))
    job.progress.planned(asdict(plan))
    probed = job.probe(dataset, default)
    while not trials or time.monotonic() < deadline:
        sharp = SHARP if _is_sharp(given, len(dataset.train), trials) else {}
        start = replace(default, **probed | sharp)
        alike = [trial for trial in trials if (trial["settings"].keys() >= SHARP.keys()) == bool(sharp)]
        space = _space(start, fixed)
        asked = _study(space, start, alike).ask(space)
        chosen = probed | sharp | asked.params
        trial: Trial = {"number": len(trials), "settings": sharp | asked.params}
        best = max((earlier["merit"] for earlier in trials if "merit" in earlier), default=-math.inf)
        try:
            settings, plan = make_plan(
                replace(given, **chosen), dataset.encoder, dataset.labels, len(dataset.train)
            )
            trainer = job.trainer(dataset, settings, "trial")
            with job.progress.within(f"trial {len(trials)}"):
                trial |= _run(trainer, asked, deadline)
            better = trial.get("merit", best) > best or not trials
            model = finished_model(job, dataset, measure(job, trainer, plan), chosen) if better else None
        except InputError as error:  # the trial diverged, or does not fit in --memory
            if not trials:
                raise
            trial, model = trial | {"state": "failed", "error": error.message}, None
        shutil.rmtree(job.folder / "trial", ignore_errors=True)
        trials.append(trial)
        outcome = f", validation log loss {trial['logloss']:.4f}" if "logloss" in trial else ""
        logger.info(f"Trial {trial['number']}: {trial['state']}{outcome}{', the best so far' * bool(model)}")
        record(model, dataset.live)


def _is_sharp(given: Settings, rows: int, trials: list[Trial]) -> bool:
    """Whether the next trial starts from `SHARP`. As in `train`, the second may try it."""
    if len(trials) < 2:
        return bool(trials) and worth_sharpening(given, rows, trials[0].get("auc"))
    first, second = (trial.get("merit", -math.inf) for trial in trials[:2])
    return bool(trials[1]["settings"].keys() >= SHARP.keys() and second > first)


def _run(trainer: Trainer, asked: optuna.Trial, deadline: float) -> Trial:
    history, state = trainer.history, "complete"
    curve: list[float] = []
    for _ in trainer.run():
        late = time.monotonic() > deadline
        if late and not history.records:
            trainer.validate()
        if len(history.records) > len(curve):
            curve.append(selection_score(history.records[-1], trainer.settings))
            asked.report(curve[-1], len(curve))
            state = "pruned" if asked.should_prune() else state
        if late or state == "pruned":
            state = "out of time" if late else state
            break
    if history.best is None:
        return {"state": "failed"}
    return {
        "state": state,
        "auc": history.best["auc"],
        "logloss": history.best["logloss"],
        "merit": max(curve),
        "curve": curve,
    }
