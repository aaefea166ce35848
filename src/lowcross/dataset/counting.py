"""Fills the counters, and gives each training row the counts that it is allowed to see.

A training row must never see the labels of its own request, so this is out-of-fold target encoding. Without
a clock the folds are random, and a row sees every other fold. With one they are periods of time, and a row
sees only the earlier ones. Rows that are scored see the counts of all training rows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np

from lowcross.arrays import Arrays, unique
from lowcross.dataset.click_log import ClickLog
from lowcross.dataset.store import Store, StoreWriter
from lowcross.features.counters import OWNER_BITS, Counters
from lowcross.features.encoder import Encoder
from lowcross.features.index import KeyCounts
from lowcross.jit.lookup import add_counts
from lowcross.threads import parallel_map, prefetched, streamed

MOST_KEYS = 4_000_000  # of all combinations; past it, the largest keep only their most frequent
_PIECE_BYTES = 8 << 20
# So many pieces of a period stay in memory. Any others are read again each time that they are needed.
_KEPT_PIECES = 8


class _Piece(NamedTuple):
    """Some training rows, their entries among the counts, and what they add to those."""

    arrays: Arrays
    entries: np.ndarray
    amounts: np.ndarray


def keys_at_most(counters: Counters, rows: int) -> int:
    """How many values of combinations will have been counted after this many more rows, at the most."""
    possible = np.append(counters.sizes, 1.0)[counters.combinations].prod(axis=1)
    return min(int(np.minimum(possible, rows).sum()), MOST_KEYS)


def count_clicks(encoder: Encoder, store: Store, out: StoreWriter, log: ClickLog) -> Counters:
    """Count the training rows, and copy them to `out` by period, with the counts that each may see."""
    progress, by_time, start = log.progress, bool(log.clock), encoder.counters
    assert start
    progress.start("Counting clicks", len(store))
    keys, singles = _frequent_keys(start, store), 1 + start.sizes.sum()
    counts = np.zeros((singles + len(keys), start.counts.shape[1]))
    counts[:singles] = start.counts[:singles]
    counts[singles:] = start.counts[start.key_entries(keys)]
    counters, size = replace(start, keys=keys, counts=counts), _piece_rows(encoder)

    def looked_up(rows: np.ndarray) -> _Piece:
        arrays = store.take_all(rows)
        return _Piece(arrays, counters.entries(arrays["codes"]), _amounts(arrays, log))

    def described(piece: _Piece) -> Arrays:
        values = _widened(piece.arrays["values"], encoder)
        counters.describe(piece.entries, encoder.layout.counter_columns.start, values)
        return piece.arrays | {"values": values}

    def add(pieces: Iterable[_Piece], sign: int) -> None:
        for piece in pieces:
            add_counts(counts, piece.entries, sign * piece.amounts)

    def periods() -> Iterator[tuple[list[_Piece], list[np.ndarray]]]:
        for period in unique(np.concatenate([unique(store["periods"][block]) for block in store.blocks()])):
            rows = list(_rows_of(store, period, size))
            yield list(map(looked_up, rows[:_KEPT_PIECES])), rows[_KEPT_PIECES:]

    def counted() -> Iterator[Arrays]:
        add(() if by_time else streamed(looked_up, store.pieces(size)), 1)
        for kept, rest in prefetched(periods()):
            add(() if by_time else chain(kept, streamed(looked_up, rest)), -1)
            yield from map(described, chain(kept, streamed(looked_up, rest)))
            add(chain(kept, streamed(looked_up, rest)), 1)

    for arrays in prefetched(counted(), ahead=_KEPT_PIECES // 2):
        out.append(**arrays)
        progress.advance(len(arrays["codes"]))
    counters.counts = counts.clip(min=0, out=counts).astype(np.float32)
    return counters


def seem_counted(counters: Counters, store: Store) -> bool:
    """Whether the counters hold these very rows, as far as they can tell without a record of their rows.

    A value that they have met once, in a click, is then met here in that click again.
    """
    clicks = rows = 0
    for block in store.blocks():
        counts = counters.counts[counters.entries(store["codes"][block])]
        met = ((counts[:, :, 0] == 1) & (counts[:, :, 1] == 0)).any(axis=1)
        clicks, rows = clicks + (store["labels"][block][met, 0] > 0).sum(), rows + met.sum()
    return bool(rows >= 10 and clicks > 0.8 * rows)


def copy_with_counters(encoder: Encoder, store: Store, out: StoreWriter) -> None:
    """Copy held-out rows to `out`, with the counts of all training rows."""

    def completed(rows: np.ndarray) -> Arrays:
        arrays = store.take_all(rows)
        encoder.look_up_counters(arrays["codes"], values := _widened(arrays["values"], encoder))
        return arrays | {"values": values}

    for arrays in streamed(completed, store.pieces(_piece_rows(encoder))):
        out.append(**arrays)


def _widened(values: np.ndarray, encoder: Encoder) -> np.ndarray:
    """Values that were encoded without counters, with room for those."""
    layout = encoder.layout
    wide = np.empty((len(values), layout.value_count), np.float32)
    first = layout.counter_columns.start
    wide[:, :first], wide[:, layout.curve_columns] = np.hsplit(values, [first])
    return wide


def _piece_rows(encoder: Encoder) -> int:
    """How many encoded rows a thread takes at a time."""
    return max(_PIECE_BYTES // encoder.layout.row_bytes, 1)


def _amounts(arrays: Arrays, log: ClickLog) -> np.ndarray:
    """What each row adds to its counts: for each label, its clicks and its non-clicks."""
    shares, masses = log.labels.targets(arrays["labels"], log.settings.negative_rate)
    masses = masses.astype(np.float64) * arrays["weights"][:, None]
    amounts = np.stack([masses * shares, masses * (1 - shares)], axis=2).reshape(len(masses), -1)
    if log.labels.positions:  # A non-click says less where few people look.
        amounts[:, 1] *= np.exp(log.labels.positions.terms)[arrays["positions"]]
    return amounts


def _rows_of(store: Store, period: int, size: int) -> Iterator[np.ndarray]:
    """The numbers of a period's rows, so many at a time."""
    rows = np.concatenate(
        [np.flatnonzero(store["periods"][block] == period) + block.start for block in store.blocks()]
    )
    return (rows[start : start + size] for start in range(0, len(rows), size))


def _frequent_keys(start: Counters, store: Store) -> np.ndarray:
    weights = np.ceil(start.counts[1 + start.sizes.sum() :, :2].sum(axis=1)).clip(min=1)
    earlier = (start.keys >> OWNER_BITS == index for index in range(len(start.combinations)))
    tallies = [KeyCounts(start.keys[ours], weights[ours]) for ours in earlier]

    def keep_most_frequent() -> None:
        most = _fair_share(list(map(len, tallies)), MOST_KEYS)
        for index, (keys, totals) in enumerate(map(KeyCounts.items, tallies)):
            if len(keys) > most:
                best = np.argpartition(-totals, most)[:most]
                tallies[index] = KeyCounts(keys[best], totals[best])

    if not tallies:
        return start.keys
    for keys in prefetched(start.combination_keys(store["codes"][block]) for block in store.blocks()):
        pairs = zip(tallies, keys, strict=True)
        parallel_map(lambda pair: pair[0].add(pair[1][pair[1] >= 0]), list(pairs))
        if sum(map(len, tallies)) > 1.25 * MOST_KEYS:
            keep_most_frequent()
    keep_most_frequent()
    return np.concatenate([tally.items()[0] for tally in tallies])


def _fair_share(sizes: list[int], budget: int) -> int:
    """The highest cap under which the sizes add up to at most the budget."""
    for index, size in enumerate(sorted(sizes)):
        if size > (share := budget // (len(sizes) - index)):
            return share
        budget -= size
    return max(sizes)
