"""Counters: how often each value, and each value of some pairs of fields, was and was not clicked.

A training row must never see its own label. Rows are dealt into periods: without a time column these
are random folds, and a row sees every other fold; with one, a row sees only earlier periods.
Rows that are scored see the counts of all training rows.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from lowcross.data.index import KeyIndex
from lowcross.data.store import Store
from lowcross.progress import Progress

FOLDS = 20
FEATURES = 3  # for each counter: the smoothed log-odds, and the log counts of clicks and of non-clicks
SMOOTHING = 2.0  # rows at the base rate that every count starts with
MAX_PAIR_VALUES = 4_000_000  # over all pairs; past it, the largest keep only their most frequent


@dataclass
class Counters:
    """The counts are one table. Entry 0 stands for anything unseen, and stays at zero."""

    slots: np.ndarray  # the slots that have counters
    sizes: np.ndarray  # the size of each one's vocabulary
    pairs: np.ndarray  # (pairs, 2), as places in `slots`
    pair_keys: np.ndarray  # the pairs of values that are counted, each as first entry * 2^32 + second entry
    counts: np.ndarray  # (entries, 2): the weights of clicks and of non-clicks
    base_rate: float

    def __post_init__(self) -> None:
        self._starts = (np.cumsum(self.sizes) - self.sizes).astype(np.int32)
        self._index = KeyIndex(self.pair_keys, 1 + self.sizes.sum() + np.arange(len(self.pair_keys)))
        self.width = FEATURES * (len(self.slots) + len(self.pairs))
        self._described: np.ndarray | None = None

    def single_entries(self, codes: np.ndarray) -> np.ndarray:
        """Each row's entry for each counted slot."""
        chosen = codes[:, self.slots]
        return np.asarray((chosen + self._starts) * (chosen > 0))

    def pair_entries(self, keys: np.ndarray) -> np.ndarray:
        """The entries of pairs of values."""
        return self._index.find(keys)

    def entries(self, codes: np.ndarray) -> np.ndarray:
        """Each row's entry for every counter: single slots, then pairs."""
        singles = self.single_entries(codes)
        return np.hstack([singles, self.pair_entries(_pair_keys(singles, self.pairs))])

    def describe(self, counts: np.ndarray) -> np.ndarray:
        """(..., 2) counts as (..., FEATURES) inputs of about unit size."""
        clicks, others = counts[..., 0].astype(np.float32), counts[..., 1].astype(np.float32)
        # The rarer class sets how many rows a count needs before it says much.
        prior = np.float32(max(SMOOTHING, 1 / min(self.base_rate, 1 - self.base_rate)))
        odds = np.log1p(clicks / (prior * self.base_rate)) - np.log1p(others / (prior * (1 - self.base_rate)))
        # The second term sets "never" well apart from "once", which a logarithm alone does not.
        sizes = (np.log1p(count) / 8 - np.float32(0.7) / (1 + count) for count in (clicks, others))
        return np.stack([odds, *sizes], axis=-1)

    def features(self, codes: np.ndarray) -> np.ndarray:
        """The inputs of rows that were not counted, (rows, width)."""
        if self._described is None:
            self._described = self.describe(self.counts)
        return self._described.take(self.entries(codes), axis=0).reshape(len(codes), self.width)


def _pair_keys(singles: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    return np.asarray(singles[:, pairs[:, 0]].astype(np.int64) << 32 | singles[:, pairs[:, 1]])


def empty_counters(slots: np.ndarray, sizes: np.ndarray, pairs: np.ndarray, base_rate: float) -> Counters:
    """Counters of the right width that have counted nothing."""
    return Counters(slots, sizes, pairs, np.empty(0, np.int64), np.zeros((1 + sizes.sum(), 2)), base_rate)


def pair_values_at_most(counters: Counters, rows: int) -> int:
    """How many values of pairs will have been counted after this many more rows, at the most."""
    possible = counters.sizes[counters.pairs].prod(axis=1)
    return min(int(np.minimum(possible, rows).sum()), MAX_PAIR_VALUES)


def count_clicks(
    start: Counters, store: Store, columns: slice, by_time: bool, progress: Progress
) -> Counters:
    """Add the training rows to the counts, and write into each row's `columns` what it is allowed to see."""
    progress.start("Counting clicks", 2 * len(store))
    keys, singles = _frequent_pair_keys(start, store), 1 + start.sizes.sum()
    counts = np.zeros((singles + len(keys), 2))
    counts[:singles] = start.counts[:singles]
    counts[singles:] = start.counts[start.pair_entries(keys)]
    counters = replace(start, pair_keys=keys, counts=counts)
    periods = np.unique(np.concatenate([np.unique(store["periods"][block]) for block in store.blocks()]))

    def add(rows: np.ndarray | slice, sign: int) -> None:
        cells = 2 * counters.entries(store["codes"][rows]) + (store["labels"][rows, None] == 0)
        weights = np.repeat(sign * store["weights"][rows].astype(np.float64), cells.shape[1])
        np.add.at(counts.reshape(-1), cells.ravel(), weights)
        counts[0] = 0

    if not by_time:
        for block in store.blocks():
            add(block, 1)
    for period in periods:
        if not by_time:
            for rows in _rows_of(store, period):
                add(rows, -1)
        for rows in _rows_of(store, period):
            seen = counts.take(counters.entries(store["codes"][rows]), axis=0).clip(min=0)
            store["values"][rows, columns] = counters.describe(seen).reshape(len(rows), -1)
            progress.advance(len(rows))
        for rows in _rows_of(store, period):
            add(rows, 1)
            progress.advance(len(rows))
    counters.counts = counts.clip(min=0).astype(np.float32)
    return counters


def _rows_of(store: Store, period: int) -> Iterator[np.ndarray]:
    for block in store.blocks():
        if len(rows := np.flatnonzero(store["periods"][block] == period)):
            yield rows + block.start


def _frequent_pair_keys(start: Counters, store: Store) -> np.ndarray:
    weights = start.counts[1 + start.sizes.sum() :].sum(axis=1)
    owners = np.searchsorted(np.cumsum(start.sizes), [start.pair_keys >> 32, start.pair_keys & 0xFFFFFFFF])
    earlier = ((owners == pair[:, None]).all(axis=0) for pair in start.pairs)
    kept = [(start.pair_keys[ours], weights[ours]) for ours in earlier]
    for block in store.blocks() if len(start.pairs) else ():
        singles = start.single_entries(store["codes"][block])
        for index, pair in enumerate(start.pairs):
            known = singles[(singles[:, pair] > 0).all(axis=1)]
            new, counts = np.unique(_pair_keys(known, pair[None]), return_counts=True)
            keys, places = np.unique(np.concatenate([kept[index][0], new]), return_inverse=True)
            kept[index] = keys, np.bincount(places, np.concatenate([kept[index][1], counts]))
        most = _fair_share([len(keys) for keys, _ in kept], MAX_PAIR_VALUES)
        for index, (keys, totals) in enumerate(kept):
            if len(keys) > most:
                best = np.sort(np.argsort(-totals, kind="stable")[:most])
                kept[index] = keys[best], totals[best]
    return np.concatenate([np.empty(0, np.int64), *(keys for keys, _ in kept)])


def _fair_share(sizes: list[int], budget: int) -> int:
    """The highest cap under which the sizes add up to at most the budget."""
    for index, size in enumerate(sorted(sizes)):
        if size > (share := budget // (len(sizes) - index)):
            return share
        budget -= size
    return max(sizes)
