"""Shuffled training batches, prepared in the background. Seed, epoch and position decide every batch."""

from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import islice
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lowcross.data.encoder import Encoder
from lowcross.data.store import Store
from lowcross.settings import Settings

WINDOW_BYTES = 64 << 20  # rows are shuffled within this much of the store, drawn from all over it
RUN_BYTES = 64 << 10  # in runs of neighbours, which is what a disk reads well
PARCEL_BYTES = 4 << 20  # the background thread prepares this much at a time

Item = TypeVar("Item")


class Batch(NamedTuple):
    """Rows as the network and the loss take them."""

    ids: Tensor
    values: Tensor
    labels: Tensor
    weights: Tensor

    def rows(self, start: int, stop: int) -> "Batch":
        """A view of some of the rows."""
        return Batch(*(tensor[start:stop] for tensor in self))


def in_background(items: Iterator[Item]) -> Generator[Item, None, None]:
    """The same items, each made on another thread while the one before it is in use."""
    with ThreadPoolExecutor(1, "lowcross-loader") as pool:
        item = next(items, None)
        while item is not None:
            coming = pool.submit(next, items, None)
            yield item
            item = coming.result()


class Batches:
    """The steps of training. Each row is in one step of each epoch, and goes to one of the `ranks`."""

    def __init__(
        self, store: Store, encoder: Encoder, settings: Settings, rank: int = 0, ranks: int = 1
    ) -> None:
        self.store, self.encoder, self.rank, self.ranks = store, encoder, rank, ranks
        self.seed, self.device = settings.seed, torch.device(settings.device)
        self.step_rows = min(settings.batch_size * settings.accumulate, len(store))
        self.steps = -(-len(store) // self.step_rows)
        self.parcel_steps = max(PARCEL_BYTES // (store.row_bytes * self.step_rows), 1)
        hiding = settings.id_dropout
        self.hide_chances = hiding / (hiding + encoder.row_counts()) if hiding else None

    def epoch(self, epoch: int, first_step: int = 0) -> Generator[Batch, None, None]:
        """This rank's share of one epoch's steps, from `first_step` on. A share can be empty."""
        first_parcel = first_step // self.parcel_steps
        size = len(range(self.rank, self.step_rows, self.ranks))
        orders = islice(enumerate(self._order(epoch)), first_parcel, None)
        with closing(in_background(self._load(rows, epoch, index) for index, rows in orders)) as parcels:
            for index, loaded in enumerate(parcels, first_parcel):
                parcel = Batch(*(tensor.to(self.device, non_blocking=True) for tensor in loaded))
                first = index * self.parcel_steps
                for step in range(max(first_step - first, 0), min(self.parcel_steps, self.steps - first)):
                    yield parcel.rows(step * size, (step + 1) * size)

    def _order(self, epoch: int) -> Iterator[np.ndarray]:
        """The row numbers of each parcel."""
        random = np.random.default_rng([self.seed, epoch])
        run, size = max(RUN_BYTES // self.store.row_bytes, 1), self.parcel_steps * self.step_rows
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

    def _load(self, rows: np.ndarray, epoch: int, parcel: int) -> Batch:
        from lowcross.kernels.cpu.lookup import hide_ids

        if self.ranks > 1:
            rows = rows[np.arange(len(rows)) % self.step_rows % self.ranks == self.rank]
        codes, *rest = (
            self.store[name].take(rows, axis=0) for name in ("codes", "values", "labels", "weights")
        )
        ids = self.encoder.ids(codes)
        if self.hide_chances is not None:
            seed = np.random.default_rng([self.seed, epoch, parcel + 1, self.rank]).integers(2**62)
            hide_ids(ids, self.hide_chances, self.encoder.unknown_rows, seed)
        tensors = map(torch.from_numpy, (ids, *rest))
        return Batch(*(tensor.pin_memory() if self.device.type == "cuda" else tensor for tensor in tensors))
