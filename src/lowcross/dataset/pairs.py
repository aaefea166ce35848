"""Chooses which fields, and which pairs of them, get counters."""

from itertools import combinations

import numpy as np

from lowcross.features.counters import Counters, empty_counters
from lowcross.features.encoder import Encoder
from lowcross.schema.settings import AUTO, Auto

MOST_COUNTED = 200  # fields; past that, those with the most values
MOST_PAIRS = 45  # every pair of ten fields
MOST_SCREENED = 60  # fields
LEAST_EVIDENCE = 3.0  # in standard errors
_CELLS = 65521  # a prime; a pair's values are hashed into this many cells for the screen


def choose_counters(
    encoder: Encoder, codes: np.ndarray, clicks: np.ndarray, rows: int, wanted: int | Auto
) -> Counters | None:
    """Counters of their final width that have counted nothing, chosen on a sample of the training `rows`."""
    count, labels = clicks.shape[1], first_label(clicks)
    single = [item for item in encoder.fields if item.slots and not encoder.features[item.column].POOLED]
    if not single:
        return None
    slots = np.array([encoder.layout.slots(item)[0] for item in single], np.int64)
    sizes = np.array([len(encoder.vocabulary(item).values) for item in single], np.int64)
    chosen = np.sort(np.argsort(-sizes, kind="stable")[:MOST_COUNTED])
    slots, sizes = slots[chosen], sizes[chosen]
    least, most = (LEAST_EVIDENCE, MOST_PAIRS) if wanted == AUTO else (-np.inf, wanted)
    pairs = np.array(list(combinations(range(len(slots)), 2)), np.int64).reshape(-1, 2)
    # A sample misses pairs whose values recur only in the whole log. So where all pairs fit, it drops none.
    if len(pairs) > most or len(labels) == rows:
        screened = np.argsort(sizes, kind="stable")[:MOST_SCREENED]
        pairs = pairs[np.isin(pairs, screened).all(axis=1)] if most else pairs[:0]
        evidence = pair_evidence(codes[:, slots].T.astype(np.int64, order="C"), labels, pairs)
        best = np.argsort(-evidence, kind="stable")[:most]
        pairs = pairs[np.sort(best[evidence[best] > least])]
    return empty_counters(slots, sizes, pairs, [0.5] * count)


def first_label(clicks: np.ndarray) -> np.ndarray:
    """The first label of some rows, with its mean in place of a blank. It decides which pairs are of use."""
    known = ~np.isnan(clicks[:, 0])
    return np.where(known, clicks[:, 0], clicks[known, 0].sum() / max(known.sum(), 1))


def pair_evidence(columns: np.ndarray, labels: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """For each pair, a z-score: how far rows that agree in both fields share an additive model's errors."""
    scores, _ = additive_model(columns, labels)
    errors, variances = labels - scores, scores * (1 - scores)
    evidence = np.zeros(len(pairs))
    for index, (first, second) in enumerate(pairs):
        cells = (columns[first] * 40503 + columns[second]) % _CELLS
        error, variance, own_error, own_variance = (
            np.bincount(cells, terms) for terms in (errors, variances, errors**2, variances**2)
        )
        weight = 1 / (variance + 5)  # large cells count about equally, and tiny ones little
        spread = 2 * weight**2 @ (variance**2 - own_variance)
        evidence[index] = weight @ (error**2 - own_error) / np.sqrt(np.maximum(spread, 1e-9))
    return evidence


def additive_model(
    columns: np.ndarray, labels: np.ndarray, rounds: int = 4
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The scores and effects of a ridge logistic regression, fitted by Newton steps on a field at a time."""
    logits = np.full(len(labels), np.log((labels.sum() + 1) / ((1 - labels).sum() + 1)))
    effects = [np.zeros(column.max() + 1) for column in columns]
    for _ in range(rounds):
        for column, effect in zip(columns, effects, strict=True):
            scores = (1 + np.tanh(logits / 2)) / 2
            pull = np.bincount(column, labels - scores) - 5 * effect
            step = (pull / (np.bincount(column, scores * (1 - scores)) + 5)).clip(-1, 1)
            effect += step
            logits += step[column]
    return (1 + np.tanh(logits / 2)) / 2, effects
