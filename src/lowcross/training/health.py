"""Health checks on a finished run. Each finding gives its evidence and what to try."""

import math
from collections.abc import Iterator
from typing import Any

from lowcross.dataset.prepare import Dataset
from lowcross.model.scorer import Scorer
from lowcross.network.spec import CrossSpec, TowerSpec
from lowcross.schema.findings import Finding, finding
from lowcross.scoring.metrics import entropy
from lowcross.training.history import History
from lowcross.training.loop import Trainer
from lowcross.training.validation import loss_rows, store_logits

LEAST_WAIT = 3.0  # seconds; a shorter wait for the loader is not worth a warning
_SAMPLE_ROWS = 20_000
_STACKS = {
    CrossSpec: ("cross stack", "Try --norm layer, or fewer --cross-layers."),
    TowerSpec: ("tower", "Try --tower-norm, or a --tower of fewer, wider layers."),
}


def check_steps(trainer: Trainer) -> Iterator[Finding]:
    """What the steps themselves show. Needs the engine, so it comes before `Trainer.finish`."""
    settings, history, engine = trainer.settings, trainer.history, trainer.engine
    state = engine.state()
    gentler = f"Try --learning-rate {settings.learning_rate / 4:.2g}, --init-scale 0.5"
    skipped = int(state["skipped"])
    expected = 10 + trainer.steps / 100 if settings.precision == "fp16" else 0  # the loss scale's search
    if history.diverged or skipped > expected:
        evidence = f"{skipped:,} of {trainer.steps:,} steps had a NaN or infinite gradient and were skipped."
        if history.diverged:
            evidence = f"the loss blew up by step {trainer.steps:,}; the best weights before that were kept."
        yield finding("non-finite", evidence, f"{gentler} or --norm layer.")
    elif swing := _swing(trainer):
        yield finding("swings", swing, f"{gentler} or a higher --weight-decay.")
    squares = engine.by_name(state["square"])  # of each dense weight's recent gradients
    head = math.sqrt(squares["head.weight"].mean())
    for prefix, block, _ in engine.spec.operations:
        if type(block) in _STACKS and not history.diverged:
            first = math.sqrt(squares[next(iter(block.shapes(prefix)))].mean())
            if first < 1e-4 * head:
                (stack, advice), share = _STACKS[type(block)], first / head
                evidence = f"the {stack}'s first layer gets {share:.0e} of the head's gradient."
                yield finding("no-gradient", evidence, advice)
    if history.waited > max(0.3 * history.seconds, LEAST_WAIT):
        yield finding(
            "slow-loader",
            f"training waited for rows {history.waited / history.seconds:.0%} of the time.",
            "Put --out, or --cache, on a fast local disk, and leave a core free for loading.",
        )


def _swing(trainer: Trainer) -> str | None:
    dataset = trainer.dataset
    losses = [record["train_logloss"] for record in trainer.history.records if record["step"]]
    rate = dataset.base_rates[0]
    rarer = min(rate, 1 - rate) * len(dataset.train) / trainer.settings.validations
    margin, base = 1.1 + 5 / math.sqrt(rarer), entropy(rate)
    if losses and dataset.labels.plain and min(losses) > margin * base:
        return (
            f"the training loss never fell below {min(losses):.3f}, where a constant score gives {base:.3f}."
        )
    for index in range(1, len(losses)):
        if losses[index] > margin * min(losses[:index]) + 0.01:
            return f"the training loss swung from {min(losses[:index]):.3f} up to {losses[index]:.3f}."
    return None


def check_learning(
    scorer: Scorer, dataset: Dataset, history: History, valid: dict[str, Any], previous: dict[str, Any] | None
) -> Iterator[Finding]:
    """Whether the model learned too little, too slowly, or the training rows by heart.

    `previous` holds the metrics of the --init model on all the new rows.
    """
    # These checks need the history of plain clicks.
    if "mse" in valid or scorer.labels[0].given or scorer.labels.index(scorer.settings.focus):
        return
    valid = valid.get("with_position", valid)
    if valid["auc"] is None:
        evidence = "the validation rows hold one class only, so they cannot tell a good model from a bad one."
        yield finding("one-class", evidence, "Give more rows to validation, with --split or --valid.")
        return
    assert history.best is not None
    records, best = history.records, history.best
    if valid["normalised_entropy"] > 0.995 and _ranks_by_chance(valid, previous):
        yield finding(
            "base-rate",
            f"on {valid['rows']:,} validation rows the log loss, {valid['logloss']:.4f}, is no better than a"
            f" constant score's, {valid['base_logloss']:.4f}.",
            "Check that the labels belong to their rows and that `lowcross plan` keeps the columns that"
            " matter. If so, it takes more rows, or more columns, as from --join.",
        )
    elif best == records[-1] and records[0]["step"] and len(records) > 1 and not history.diverged:
        before = records[min(len(records) * 3 // 4, len(records) - 1) - 1]
        learned = valid["base_logloss"] - valid["logloss"]
        if before["logloss"] - best["logloss"] > min(0.01 * before["logloss"], 0.1 * learned):
            yield finding(
                "slow",
                f"the validation log loss was still falling, from {before['logloss']:.4f} to"
                f" {best['logloss']:.4f}, when the epochs ran out.",
                f"Try --epochs {2 * scorer.settings.epochs}.",
            )
    if gap := _overfitting(scorer, dataset, history, valid):
        yield finding("overfitting", gap, "Try a higher --id-dropout or --embedding-decay.")


def _overfitting(scorer: Scorer, dataset: Dataset, history: History, valid: dict[str, Any]) -> str | None:
    best, last, (low, high) = history.best, history.records[-1], valid["auc_interval"]
    assert best is not None
    if best["step"] and last["auc"] < low - 0.02 and last["train_logloss"] < best["train_logloss"]:
        return (
            f"after epoch {round(best['epoch'], 2):g} the training loss kept falling, while validation AUC"
            f" fell from {best['auc']:.3f} to {last['auc']:.3f}. The best weights were kept."
        )
    if scorer.settings.time:  # Later rows have new users and items, so a lower AUC on them is no fault.
        return None
    rows = dataset.train.spaced(_SAMPLE_ROWS)
    logits = store_logits(scorer, dataset.train, rows)
    fitted = loss_rows(scorer.labels, dataset.train, rows, logits, 1.0)[0].auc()[0] or 0.5
    if fitted > high + 0.1:
        return f"AUC is {fitted:.3f} on training rows and only {valid['auc']:.3f} on validation rows."
    return None


def _ranks_by_chance(valid: dict[str, Any], previous: dict[str, Any] | None) -> bool:
    """A new model must show that it ranks. One that goes on from another is doubted only on clear evidence.

    A day's few validation rows seldom show either.
    """
    if previous is None:
        return bool(valid["auc_interval"][0] < 0.5 or valid["auc_interval"][1] < 0.55)
    intervals = (metrics.get("auc_interval") for metrics in (valid, previous.get("with_position", previous)))
    return any(bounds and bounds[1] < 0.55 for bounds in intervals)
