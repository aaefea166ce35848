"""Chooses which fields, and which pairs and larger combinations of them, get counters."""

from collections.abc import Collection, Iterator
from itertools import combinations

import numpy as np

from lowcross.features.counters import Counters, empty_counters
from lowcross.features.encoder import Encoder
from lowcross.jit import lookup
from lowcross.schema.settings import AUTO, Auto
from lowcross.threads import parallel_map

MOST_COUNTED = 200  # fields; past that, those with the most values
MOST_PAIRS = 45  # every pair of ten fields
MOST_SCREENED = 60  # fields
LEAST_EVIDENCE = 3.0  # in standard errors
MOST_MEMBERS, MOST_SEEDS = 12, 8  # fields in a combination, and pairs that are grown into one
LEAST_GAIN, LEAST_GROWN_EVIDENCE = 1.2, 10.0  # for a further member: a factor on the evidence, and the result


def choose_counters(
    encoder: Encoder,
    codes: np.ndarray,
    clicks: np.ndarray,
    rows: int,
    wanted: int | Auto,
    unpaired: Collection[str],
) -> Counters | None:
    """Counters of their final width that have counted nothing, chosen on a sample of the training `rows`.

    The `unpaired` columns are counted only alone.
    """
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
    order = np.argsort(sizes, kind="stable")
    screened = order[[single[chosen[place]].column not in unpaired for place in order]][:MOST_SCREENED]
    candidates = pairs[np.isin(pairs, screened).all(axis=1)] if most else pairs[:0]
    columns = codes[:, slots].T.astype(np.int64, order="C")
    errors = Errors(columns, labels)
    evidence = errors.of_pairs(columns, candidates)
    best = np.argsort(-evidence, kind="stable")[:most]
    best = best[evidence[best] > least]
    # A sample misses pairs whose values recur only in the whole log. So where all pairs fit, it drops none.
    takes_all = len(pairs) <= most and len(labels) != rows and not unpaired
    counted = (pairs if takes_all else candidates[np.sort(best)]).tolist()
    for seed in candidates[best[:MOST_SEEDS]] if wanted == AUTO else ():
        counted += [
            members for members in _grown(seed.tolist(), columns, screened, errors) if members not in counted
        ]
    width = max(map(len, counted), default=2)
    padded = np.array([members + [-1] * (width - len(members)) for members in counted], np.int64)
    return empty_counters(slots, sizes, padded.reshape(-1, width), [0.5] * count)


def _joined(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    lookup.join_cells(first, second, cells := np.empty(len(first), np.int64))
    return cells


class Errors:
    """What an additive model gets wrong on the sample."""

    def __init__(self, columns: np.ndarray, labels: np.ndarray) -> None:
        scores, _ = additive_model(columns, labels)
        self.errors, self.variances = labels - scores, scores * (1 - scores)

    def evidence(self, cells: np.ndarray) -> float:
        """A z-score for how far the rows of one cell share their errors."""
        return float(lookup.shared_error(cells, self.errors, self.variances))

    def of_pairs(self, columns: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """For each pair of columns, the evidence of the rows that agree in both."""
        return np.array(
            parallel_map(lambda pair: self.evidence(_joined(columns[pair[0]], columns[pair[1]])), list(pairs))
        )

    def absorb(self, cells: np.ndarray) -> None:
        """Take out what a counter on these cells explains."""
        effects = np.bincount(cells, self.errors) / (np.bincount(cells, self.variances) + 5)
        self.errors = self.errors - self.variances * effects[cells]


def _grown(
    members: list[int], columns: np.ndarray, screened: np.ndarray, errors: Errors
) -> Iterator[list[int]]:
    """Add to a pair the field that raises its evidence most, for as long as that clearly helps.

    Several small fields together often stand for something that has no id, such as a person.
    """
    cells = _joined(*columns[members])
    evidence = max(errors.evidence(cells), LEAST_EVIDENCE)
    while len(members) < MOST_MEMBERS and (
        others := [int(place) for place in screened if place not in members]
    ):
        higher, place = max((errors.evidence(_joined(cells, columns[place])), place) for place in others)
        if higher < LEAST_GAIN * evidence:
            break
        members, cells, evidence = sorted([*members, place]), _joined(cells, columns[place]), higher
        if evidence > LEAST_GROWN_EVIDENCE:
            yield _completed(members, cells, columns, screened)
    errors.absorb(cells)


def first_label(clicks: np.ndarray) -> np.ndarray:
    """The first label of some rows, with its mean in place of a blank. It decides which pairs are of use."""
    known = ~np.isnan(clicks[:, 0])
    return np.where(known, clicks[:, 0], clicks[known, 0].sum() / max(known.sum(), 1))


def additive_model(
    columns: np.ndarray, labels: np.ndarray, rounds: int = 4
) -> tuple[np.ndarray, list[np.ndarray]]:
    """The scores and effects of a ridge logistic regression, fitted by Newton steps on a field at a time."""
    logits = np.full(len(labels), np.log((labels.sum() + 1) / ((1 - labels).sum() + 1)))
    effects = [np.zeros(column.max() + 1) for column in columns]
    for _ in range(rounds):
        for column, effect in zip(columns, effects, strict=True):
            scores = (1 + np.tanh(logits.astype(np.float32) / 2)) / 2  # In float64, this takes most time.
            pull = np.bincount(column, labels - scores) - 5 * effect
            step = (pull / (np.bincount(column, scores * (1 - scores)) + 5)).clip(-1, 1)
            effect += step
            logits += step[column]
    return (1 + np.tanh(logits / 2)) / 2, effects


def _completed(members: list[int], cells: np.ndarray, columns: np.ndarray, screened: np.ndarray) -> list[int]:
    """Add the fields that the members all but settle. They part the few people whom the members mix up."""

    def distinct(cells: np.ndarray) -> int:
        return int(np.count_nonzero(np.bincount(cells)))

    while len(members) < MOST_MEMBERS:
        count, settled = distinct(cells), {}
        for place in (int(place) for place in screened if place not in members):
            unrelated = np.roll(columns[place], len(cells) // 2)
            new, by_chance = (
                distinct(_joined(cells, field)) - count for field in (columns[place], unrelated)
            )
            if 0.005 * count < new < by_chance / 4:
                settled[place] = new
        if not settled:
            break
        place = max(settled, key=settled.__getitem__)
        members, cells = sorted([*members, place]), _joined(cells, columns[place])
    return members
