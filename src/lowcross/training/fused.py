"""Trains on a CPU with the kernel in `jit.step`, which needs neither autograd nor PyTorch."""

import math
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np

from lowcross.arrays import Arrays, aligned_zeros
from lowcross.jit import step as kernel
from lowcross.jit.embedding import places_for
from lowcross.jit.tile import SKEW, TILE, takes_bf16
from lowcross.network.operations import Declined
from lowcross.network.program import Program
from lowcross.network.spec import CURVES, POSITION, POSITION_SCALE, TABLE, WHITENING, NetworkSpec
from lowcross.schema.layout import Field, RowLayout
from lowcross.schema.settings import AUTO, BaseSettings
from lowcross.threads import thread_count
from lowcross.training.engine import MOST_STEPS, Engine, Stretch
from lowcross.training.hardware import has_pytorch

# Each worker keeps its own sums of the weights' gradients, so more are left to PyTorch if it is installed.
MOST_WEIGHTS = 1 << 22


def is_fusable(spec: NetworkSpec, settings: BaseSettings[Any]) -> bool:
    """Whether the kernel knows this device, this optimiser, this precision and this network."""
    total, embeddings = spec.count_parameters()
    precise = settings.precision in (AUTO, "fp32") or (settings.precision == "bf16" and takes_bf16())
    if (
        settings.device != "cpu"
        or settings.optimiser != "sparse"
        or not precise
        or (total - embeddings > MOST_WEIGHTS and has_pytorch())
    ):
        return False
    try:
        Program(spec.operations, spec.width, paired=False)
    except Declined:
        return False
    return True


def suits_kernel(settings: BaseSettings[Any]) -> bool:
    """`is_fusable` before the data is read, for a stand-in of the network in which all open sizes are 1."""
    sizes: dict[str, Any] = {"embedding_size": 1, "rank": 1, "tower": (1,), "dropout": 0.0}
    stand_in: Any = replace(settings, **sizes)
    fields = [Field(name, name, "id", slots=1) for pair in settings.attend for name in pair.split("=")]
    return is_fusable(NetworkSpec(stand_in, RowLayout(fields, counter_features=1, table_rows=1)), settings)


def _compiled(spec: NetworkSpec, program: Program, clip: float) -> kernel.CompiledNetwork:
    return kernel.CompiledNetwork(
        program.forward,
        program.backward,
        starts=np.array(spec.layout.slot_starts),
        offsets=np.array(spec.layout.curve_offsets(spec.embedding_size), np.int64),
        transposes=program.transposes,
        dense=spec.layout.dense,
        stride=program.x0.width | SKEW,
        x0=program.x0.start,
        grad_x0=program.grad_x0.start,
        logits=program.output.start,
        bias=program.places["head.bias"].start,
        position=program.places[POSITION].start if spec.positions else -1,
        curve_steps=program.places[CURVES].start,
        curve_scale=float(spec.embeddings.curve_scale),
        position_scale=POSITION_SCALE,
        clip=float(clip),
        paired=program.paired,
    )


def _owners(layout: RowLayout, workers: int) -> np.ndarray:
    """A worker for each field, so that all have about as many slots. Fields of one vocabulary share one."""
    vocabularies = np.array([item.vocabulary or 0 for item in layout.embedded], np.int64)
    slots = np.bincount(vocabularies, np.diff(layout.slot_starts)).astype(np.int64)
    return ((slots.cumsum() - slots) * workers // max(slots.sum(), 1))[vocabularies]


def worker_count(step_rows: int) -> int:
    """How many threads share a step."""
    return min(thread_count(), -(-step_rows // TILE))


class FusedEngine(Engine):
    """Keeps the dense weights in the order in which the kernel reads them."""

    _takes_several = True

    def __init__(self, weights: Arrays, *arguments: Any) -> None:
        super().__init__(*arguments)
        spec, settings, table = self.spec, self.settings, weights[TABLE]
        program = Program(spec.operations, spec.width, settings.precision == "bf16")
        self._network = _compiled(spec, program, settings.clip)
        places = np.arange(program.size, dtype=np.int32)
        self._places = np.concatenate([program.read(places, name).ravel() for name in self.dense_shapes])
        self.weights, self.mean, self.square, self.average = flat = [
            aligned_zeros((program.size,)) for _ in range(4)
        ]
        self.weights[self._places] = np.concatenate([weights[name].ravel() for name in self.dense_shapes])
        self.average[:] = self.weights
        self.table, self.lag = table, aligned_zeros((len(table), table.shape[1] * (settings.average > 0)))
        self.lag[:] = table[:, : self.lag.shape[1]]
        self.row_squares, self.totals = np.zeros(len(table), np.float32), np.zeros(2, np.float32)
        self.skipped, self.loss_scale = np.zeros((), np.float32), np.ones((), np.float32)
        self.buffers = {WHITENING: weights[WHITENING]} if WHITENING in weights else {}
        self._state = kernel.OptimiserState._make(
            [*flat, table, self.lag, self.row_squares, self.skipped.reshape(1)]
        )
        self._scratch = self._make_scratch(program)
        self._stale_panels = True

    def _make_scratch(self, program: Program) -> kernel.Scratch:
        spec, rows = self.spec, self.batches.share_rows
        workers, ids = worker_count(rows), self.batches.step_rows * len(spec.layout.slot_fields)
        most_rows = min(ids, spec.layout.table_rows)
        return kernel.Scratch(
            panels=aligned_zeros((2 * program.matrix_size,)),
            grads=aligned_zeros((program.size,)),
            grad_embeddings=aligned_zeros((rows, spec.width - spec.layout.dense)),
            arrivals=np.zeros(1, np.int64),
            owners=_owners(spec.layout, workers),
            tiles=aligned_zeros((workers, program.tile_size)),
            sums=aligned_zeros((workers, program.size)),
            knots=aligned_zeros((workers, *self.dense_shapes[CURVES])),
            grad_knots=aligned_zeros((workers, *self.dense_shapes[CURVES])),
            places=np.empty((workers, places_for(most_rows)), np.int32),
            rows=np.empty((workers, most_rows), np.int32),
            row_grads=aligned_zeros((workers, most_rows, spec.embedding_size)),
            row_counts=np.zeros(workers, np.int64),
            squared_norms=np.zeros(workers),
            losses=np.zeros((workers, MOST_STEPS)),
        )

    def _take_steps(self, stretch: Stretch) -> None:
        batch, bounds, seeds, updates, recalled = stretch
        if (whitening := self.buffers.get(WHITENING)) is not None:
            numbers, rest = np.hsplit(batch.values, [len(whitening)])
            batch = batch._replace(values=np.hstack([np.einsum("ij,jk->ik", numbers, whitening), rest]))
        weights = self.group.sum(np.array([batch.weights[a:b].sum() for a, b in pairwise(bounds)]))
        table_scales, adam, row_steps = zip(*updates, strict=True)
        steps = kernel.Steps(
            batch.ids,
            batch.values,
            batch.labels,
            batch.label_weights,
            batch.positions,
            np.array(bounds),
            np.array(seeds),
            factors=1 / weights.astype(np.float64).clip(min=1e-30),
            table_scales=np.array(table_scales),
            adam=np.array(adam, np.float32),
            row_steps=np.array(row_steps, np.float32),
        )
        if self._stale_panels:
            self._run(kernel.PANELS, steps)
            self._stale_panels = False
        if self.group.size == 1 and recalled is None:
            self._run(kernel.GRADIENTS | kernel.UPDATE | kernel.PANELS, steps)
        else:
            self._run(kernel.GRADIENTS, steps)
            self._join_gradients(recalled)
            self._run(kernel.UPDATE | kernel.PANELS, steps)
        for loss, weight in zip(self._scratch.losses.sum(axis=0).tolist(), weights.tolist(), strict=False):
            # A step with a loss that is not finite was skipped, and counted.
            self.totals += np.array(
                [loss if math.isfinite(loss) else 0, weight / self.group.size], np.float32
            )

    def _join_gradients(self, recalled: np.ndarray | None) -> None:
        """Add the other ranks' gradients to this one's, and hand all table rows to the first worker."""
        scratch = self._scratch
        ours = (
            np.concatenate([part[:count] for part, count in zip(array, scratch.row_counts, strict=True)])
            for array in (scratch.rows, scratch.row_grads)
        )
        rows, grads = map(np.asarray, self.group.join_gradients(scratch.grads, *ours))
        rows, grads = rows[rows >= 0], grads[rows >= 0]
        scratch.row_counts[:], scratch.squared_norms[:] = 0, 0
        scratch.row_counts[0] = len(rows)
        scratch.rows[0, : len(rows)], scratch.row_grads[0, : len(rows)] = rows, grads
        squares = np.einsum("ij,ij->", grads, grads)
        scratch.squared_norms[0] = squares + np.einsum("i,i->", scratch.grads, scratch.grads)
        if recalled is not None and np.isfinite(squares):
            self.row_squares[:] += recalled * (squares / self.spec.embedding_size)

    def _run(self, parts: int, steps: kernel.Steps) -> None:
        arguments = (parts, self._network, self._state, self._scratch, steps)
        arrivals = self._scratch.arrivals
        arrivals[0], workers = 0, len(self._scratch.tiles)

        def release(future: Future | None = None) -> None:
            """When one worker fails, the others must not wait for it."""
            if future is None or future.exception():
                arrivals[0] = 2**62

        with ThreadPoolExecutor(workers, "lowcross-worker") as pool:
            try:
                others = [pool.submit(kernel.train, worker, *arguments) for worker in range(1, workers)]
                for other in others:
                    other.add_done_callback(release)
                kernel.train(0, *arguments)
            except BaseException:
                release()
                raise
        for other in others:
            other.result()

    def synchronise(self) -> None:
        self.group.sum(self.totals)[:] /= self.group.size

    def _order(self, array: np.ndarray) -> Any:
        """The index that puts a part of the state in a checkpoint's order."""
        dense = any(array is flat for flat in (self.weights, self.mean, self.square, self.average))
        return self._places if dense else ...

    def _on_host(self, array: np.ndarray) -> np.ndarray:
        return array[self._order(array)]

    def restore(self, read: Callable[[str], np.ndarray]) -> None:
        for name, array in self._parts().items():
            array[self._order(array)] = read(name)
        self._stale_panels = True
