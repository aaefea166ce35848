"""Fills the counters, and gives each training row the counts that it is allowed to see.

A training row must never see its own label, so rows are dealt into periods. Without a time column these
are random folds, and a row sees every other fold. With one, a row sees only earlier periods.
Rows that are scored see the counts of all training rows.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.store import Store
from lowcross.features.counters import OWNER_BITS, Counters
from lowcross.jit.lookup import add_counts

FOLDS = 20
MOST_KEYS = 4_000_000  # of all combinations; past it, the largest keep only their most frequent


def keys_at_most(counters: Counters, rows: int) -> int:
    """How many values of combinations will have been counted after this many more rows, at the most."""
    possible = np.append(counters.sizes, 1.0)[counters.combinations].prod(axis=1)
    return min(int(np.minimum(possible, rows).sum()), MOST_KEYS)


def count_clicks(start: Counters, store: Store, columns: slice, log: ClickLog) -> Counters:
    """Add the training rows to the counts, and write into each row's `columns` what it is allowed to see."""
    progress, by_time = log.progress, bool(log.settings.time)
    progress.start("Counting clicks", 2 * len(store))
    keys, singles = _frequent_keys(start, store), 1 + start.sizes.sum()
    counts = np.zeros((singles + len(keys), start.counts.shape[1]))
    counts[:singles] = start.counts[:singles]
    counts[singles:] = start.counts[start.key_entries(keys)]
    counters = replace(start, keys=keys, counts=counts)
    periods = np.unique(np.concatenate([np.unique(store["periods"][block]) for block in store.blocks()]))

    def add(rows: np.ndarray | slice, sign: int) -> None:
        shares, masses = log.labels.targets(store["labels"][rows], log.settings.negative_rate)
        masses = sign * masses.astype(np.float64) * store["weights"][rows, None]
        amounts = np.stack([masses * shares, masses * (1 - shares)], axis=2).reshape(len(masses), -1)
        if log.labels.positions:  # A non-click says less where few people look.
            amounts[:, 1] *= np.exp(log.labels.positions.terms)[store["positions"][rows]]
        add_counts(counts, counters.entries(store["codes"][rows]), amounts)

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


def _frequent_keys(start: Counters, store: Store) -> np.ndarray:
    weights = start.counts[1 + start.sizes.sum() :, :2].sum(axis=1)
    earlier = (start.keys >> OWNER_BITS == index for index in range(len(start.combinations)))
    kept = [(start.keys[ours], weights[ours]) for ours in earlier]
    for block in store.blocks() if kept else ():
        for index, own in enumerate(start.combination_keys(start.single_entries(store["codes"][block])).T):
            new, counts = np.unique(own[own >= 0], return_counts=True)
            keys, places = np.unique(np.concatenate([kept[index][0], new]), return_inverse=True)
            kept[index] = keys, np.bincount(places, np.concatenate([kept[index][1], counts]))
        most = _fair_share([len(keys) for keys, _ in kept], MOST_KEYS)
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
