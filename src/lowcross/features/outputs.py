"""Turns the network's logits into a model's named outputs, for NumPy and for ONNX alike."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lowcross.features.label import Labels
from lowcross.schema.settings import BaseSettings

PROBABILITY, SCORE = "probability", "score"
LARGEST_LOGIT = 15.0  # of a numeric label, which keeps its value finite

Tensor = Any  # a NumPy array or a value in an ONNX graph


def sigmoid(logits: np.ndarray) -> np.ndarray:
    """Probabilities, in float64."""
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))


def odds(logits: np.ndarray) -> np.ndarray:
    """The odds, in float64."""
    return np.asarray(np.exp(np.minimum(logits, LARGEST_LOGIT), dtype=np.float64))


def blend_weights(labels: Labels, blend: Sequence[str]) -> dict[int, float]:
    """The weight of each label that --blend names, by its place."""
    return {labels.index(item.split("=")[0], "--blend"): float(item.split("=")[1]) for item in blend}


def expectations(
    labels: Labels, logits: Sequence[Tensor], sigmoid: Callable = sigmoid, odds: Callable = odds
) -> list[Tensor]:
    """Each label's probability or expected value over all rows, from its logit where its condition holds."""
    conditional = [
        odds(z) * label.scale + label.low if label.numeric else sigmoid(z)
        for label, z in zip(labels.items, logits, strict=True)
    ]
    expected = []
    for index, conditions in enumerate(labels.conditions):
        first, *later = [conditional[place] for place in (*reversed(conditions), index)]
        for factor in later:  # In this order, rounding cannot lift a label above its condition.
            first = first * factor
        expected.append(first)
    return expected


def named_outputs(
    labels: Labels, expected: Sequence[Tensor], settings: BaseSettings[Any]
) -> dict[str, Tensor]:
    """The outputs, in order. The first is the one that `Model.predict` gives."""
    if settings.positives:  # Nobody knows what was shown, so nobody knows a probability.
        return {SCORE: expected[0]}
    pairs = list(zip(labels.items, expected, strict=True))
    outputs = dict([(PROBABILITY, value) for label, value in pairs if not label.numeric][:1])
    if not labels.plain:
        outputs |= {
            f"{'value' if label.numeric else PROBABILITY}_{label.column}": value for label, value in pairs
        }
    if terms := [expected[index] * weight for index, weight in blend_weights(labels, settings.blend).items()]:
        outputs[SCORE] = sum(terms[1:], terms[0])
    return outputs


def overall_logits(labels: Labels, logits: np.ndarray, index: int) -> np.ndarray:
    """One label's log-odds over all rows. For a number it is the logarithm of the mean, up to a constant."""
    if not (conditions := labels.conditions[index]):
        return logits[:, index]
    log_chance = -np.logaddexp(0, -logits[:, conditions].astype(np.float64)).sum(axis=1)
    if labels[index].numeric:
        return np.asarray(log_chance + logits[:, index])
    log_chance = np.minimum(log_chance - np.logaddexp(0, -logits[:, index]), -1e-15)
    return np.asarray(log_chance - np.log(-np.expm1(log_chance)))
