"""Shuffles the training rows into batches in the background. The seed and the step decide each batch."""

from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from lowcross.dataset.prepare import Dataset
from lowcross.jit.lookup import hide_ids
from lowcross.schema.settings import ResolvedSettings
from lowcross.threads import prefetched

ALONE_SHARE = 0.2  # of the training rows, from which their request is hidden
WINDOW_BYTES = 64 << 20  # rows are shuffled within this much of the store, drawn from all over it
RUN_BYTES = 64 << 10  # in runs of neighbours, which is what a disk reads well
PREFETCH_BYTES = 4 << 20  # the background thread prepares this much at a time


class Minibatch(NamedTuple):
    """Rows as the network and the loss take them, in arrays or in tensors."""

    ids: Any
    values: Any
    labels: Any  # (rows, labels), from 0 to 1
    label_weights: Any  # (rows, labels): each one's weight in the loss
    weights: Any  # of the rows
    positions: Any

    def rows(self, start: int, stop: int | None) -> "Minibatch":
        """A view of some of the rows."""
        return Minibatch(*(array[start:stop] for array in self))


class Batches:
    """The steps of training. Each row is in one step of each epoch, and goes to one of the `ranks`."""

    def __init__(self, dataset: Dataset, settings: ResolvedSettings, rank: int = 0, ranks: int = 1) -> None:
        store, encoder = dataset.train, dataset.encoder
        self.store, self.encoder, self.rank, self.ranks = store, encoder, rank, ranks
        self.labels, self.negative_rate = dataset.labels, settings.negative_rate
        self.balance = np.array(dataset.balance, np.float32)
        self.seed = settings.seed
        self.step_rows = min(settings.batch_size * settings.accumulate, len(store))
        self.share_rows = max(len(range(rank, self.step_rows, ranks)), 1)  # this rank's rows in a step
        self.steps = -(-len(store) // self.step_rows)
        self.block_steps = max(PREFETCH_BYTES // (store.row_bytes * self.step_rows), 1)
        hiding = settings.id_dropout
        self.hide_chances = hiding / (hiding + encoder.row_counts()) if hiding else None
        self.new_shares = np.array([item.new_share for item in encoder.layout.slot_fields], np.float32)

    def epoch(self, epoch: int, first_step: int = 0) -> Generator[tuple[Minibatch, int], None, None]:
        """This rank's share of one epoch from `first_step` on, as blocks with their number of steps."""
        first_block = first_step // self.block_steps
        orders = islice(enumerate(self._order(epoch)), first_block, None)
        with closing(prefetched(self._load(rows, epoch, index) for index, rows in orders)) as blocks:
            for index, block in enumerate(blocks, first_block):
                first = index * self.block_steps
                done = max(first_step - first, 0)
                yield (
                    block.rows(done * self.share_rows, None),
                    min(self.block_steps, self.steps - first) - done,
                )

    def _order(self, epoch: int) -> Iterator[np.ndarray]:
        """The row numbers of each block of steps that the background thread prepares."""
        random = np.random.default_rng([self.seed, epoch])
        run, size = max(RUN_BYTES // self.store.row_bytes, 1), self.block_steps * self.step_rows
        starts = random.permutation(np.arange(0, len(self.store), run))
        waiting = np.empty(0, np.int64)
        for window in np.array_split(starts, -(-len(self.store) * self.store.row_bytes // WINDOW_BYTES)):
            rows = (window[:, None] + np.arange(run)).ravel()
            waiting = np.concatenate([waiting, random.permutation(rows[rows < len(self.store)])])
            while len(waiting) >= size:
                yield waiting[:size]
                waiting = waiting[size:]
            self.store.release()
        if len(waiting):
            yield waiting

    def _load(self, rows: np.ndarray, epoch: int, block: int) -> Minibatch:
        alone = np.random.default_rng([self.seed, epoch, block + 1, 0, 1]).random(len(rows)) < ALONE_SHARE
        if self.ranks > 1:
            ours = np.arange(len(rows)) % self.step_rows % self.ranks == self.rank
            rows, alone = rows[ours], alone[ours]
        codes, values, labels, weights = (
            self.store[name].take(rows, axis=0) for name in ("codes", "values", "labels", "weights")
        )
        positions = (
            self.store["positions"].take(rows) if self.labels.positions else np.zeros(len(rows), np.int32)
        )
        if self.encoder.comparison:  # So the network also learns to score a row that comes alone.
            values[alone, self.encoder.layout.comparison_columns] = 0
        ids, (shares, masses) = self.encoder.ids(codes), self.labels.targets(labels, self.negative_rate)
        if self.hide_chances is not None:
            seed = np.random.default_rng([self.seed, epoch, block + 1, self.rank]).integers(2**62)
            hide_ids(ids, self.hide_chances, self.new_shares, self.encoder.unknown_rows, seed)
        return Minibatch(ids, values, shares, masses * weights[:, None] * self.balance, weights, positions)
