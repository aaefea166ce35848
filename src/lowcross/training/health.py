"""Health checks on a finished run. Each finding gives its evidence and what to try."""

import math
from collections.abc import Iterator
from typing import Any

from lowcross.data.prepare import Dataset
from lowcross.findings import Finding
from lowcross.model.metrics import entropy
from lowcross.model.scorer import score_store
from lowcross.nn.network import Network
from lowcross.training.loop import Course, Trainer

LEAST_WAIT = 3.0  # seconds; a shorter wait for the loader is not worth a warning
_SAMPLE_ROWS = 20_000


def _finding(check: str, evidence: str, advice: str) -> Finding:
    return Finding(check=check, evidence=evidence, advice=advice)


def check_steps(trainer: Trainer) -> Iterator[Finding]:
    """What the steps themselves show. Needs the optimiser, so it comes before `final_network`."""
    settings, course, optimiser = trainer.settings, trainer.course, trainer.optimiser
    gentler = f"Try --learning-rate {settings.learning_rate / 4:.2g}, --init-scale 0.5"
    skipped = int(optimiser.skipped)
    expected = 10 + optimiser.steps / 100 if settings.precision == "fp16" else 0  # the loss scale's search
    if course.diverged or skipped > expected:
        evidence = (
            f"{skipped:,} of {optimiser.steps:,} steps had a NaN or infinite gradient and were skipped."
        )
        if course.diverged:
            evidence = (
                f"the loss blew up by step {optimiser.steps:,}; the best weights before that were kept."
            )
        yield _finding("non-finite", evidence, f"{gentler} or --norm layer.")
    elif swing := _swing(trainer):
        yield _finding("swings", swing, f"{gentler} or a higher --weight-decay.")
    sizes = optimiser.gradient_sizes()
    for stack, suffixes, advice in (
        ("cross stack", (".down", ".up"), "Try --norm layer, or fewer --cross-layers."),
        ("tower", (".weight",), "Try --tower-norm, or a --tower of fewer, wider layers."),
    ):
        layers = [size for name, size in sizes.items() if name.endswith(suffixes) and _in_stack(name)]
        if layers and layers[0] < 1e-4 * sizes["head.weight"] and not course.diverged:
            share = layers[0] / sizes["head.weight"]
            evidence = f"the {stack}'s first layer gets {share:.0e} of the head's gradient."
            yield _finding("no-gradient", evidence, advice)
    if course.waited > max(0.3 * course.seconds, LEAST_WAIT):
        yield _finding(
            "slow-loader",
            f"training waited for rows {course.waited / course.seconds:.0%} of the time.",
            "Put --out, or --cache, on a fast local disk, and leave a core free for loading.",
        )


def _in_stack(name: str) -> bool:
    return ".layers." in name and "_norm." not in name


def _swing(trainer: Trainer) -> str | None:
    dataset, losses = trainer.dataset, [record["train_logloss"] for record in trainer.course.history]
    rarer = min(dataset.base_rate, 1 - dataset.base_rate) * len(dataset.train) / trainer.settings.validations
    margin, base = 1.1 + 5 / math.sqrt(rarer), entropy(dataset.base_rate)
    if losses and min(losses) > margin * base:
        return (
            f"the training loss never fell below {min(losses):.3f}, where a constant score gives {base:.3f}."
        )
    for index in range(1, len(losses)):
        if losses[index] > margin * min(losses[:index]) + 0.01:
            return f"the training loss swung from {min(losses[:index]):.3f} up to {losses[index]:.3f}."
    return None


def check_learning(
    network: Network, dataset: Dataset, course: Course, valid: dict[str, Any], epochs: int
) -> Iterator[Finding]:
    """Whether the model learned too little, too slowly, or the training rows by heart."""
    if valid["auc"] is None:
        evidence = "the validation rows hold one class only, so they cannot tell a good model from a bad one."
        yield _finding("one-class", evidence, "Give more rows to validation, with --split or --valid.")
        return
    assert course.best is not None
    history, best = course.history, course.best
    if valid["normalised_entropy"] > 0.995 and valid["auc_interval"][0] < 0.55:
        typical = float(network.embeddings.table.norm()) / math.sqrt(network.embeddings.table.numel())
        yield _finding(
            "base-rate",
            f"the validation log loss, {valid['logloss']:.4f}, is no better than a constant score's,"
            f" {valid['base_logloss']:.4f}, and a typical embedding weight is {typical:.2g}.",
            "Check the columns' roles with `lowcross plan` and that labels belong to their rows; then try"
            " --input-norm, --embedding-decay 0 or another --learning-rate.",
        )
    elif best == history[-1] and len(history) > 1 and not course.diverged:
        before = history[min(len(history) * 3 // 4, len(history) - 1) - 1]
        learned = valid["base_logloss"] - valid["logloss"]
        if before["logloss"] - best["logloss"] > min(0.01 * before["logloss"], 0.1 * learned):
            yield _finding(
                "slow",
                f"the validation log loss was still falling, from {before['logloss']:.4f} to"
                f" {best['logloss']:.4f}, when the epochs ran out.",
                f"Try --epochs {2 * epochs}, or a higher --learning-rate with --warmup"
                f" {min(best['step'] // 5, 500)}.",
            )
    fitted = score_store(network, dataset.encoder, dataset.train, _SAMPLE_ROWS).auc()[0] or 0.5
    remedy = "Try a higher --dropout, --id-dropout or --embedding-decay, or fewer --cross-layers"
    last = history[-1]
    if fitted > valid["auc_interval"][1] + 0.1:
        evidence = f"AUC is {fitted:.3f} on training rows and only {valid['auc']:.3f} on validation rows."
        yield _finding("overfitting", evidence, f"{remedy}; and check that the two kinds of rows are alike.")
    elif last["auc"] < valid["auc_interval"][0] - 0.02 and last["train_logloss"] < best["train_logloss"]:
        evidence = (
            f"after epoch {best['epoch']:g} the training loss kept falling, while validation AUC fell from"
            f" {best['auc']:.3f} to {last['auc']:.3f}. The best weights were kept."
        )
        yield _finding("overfitting", evidence, f"{remedy}.")
