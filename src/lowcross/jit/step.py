"""Whole training steps in one kernel, from the look-up to the update. Its twin is `training.autograd`.

Every worker thread runs the same loop, and they meet three times a step. First each carries its tiles of rows
through the loss and back. Then each adds up its own part of the gradients, and then it updates that part.
"""

from typing import Annotated, Any, NamedTuple

import numba
import numpy as np
from numpy import float32, ndarray

from lowcross.jit.compiler import in_place, inner
from lowcross.jit.dense import adam
from lowcross.jit.embedding import add_curves, curves_backward, gather, sum_by_id, update_rows
from lowcross.jit.intrinsics import add_scaled, matrix, wait_for_all
from lowcross.jit.tile import SQUARE, TILE, fill_panels, run

PANELS, GRADIENTS, UPDATE = 1, 2, 4  # the parts of a step that a call can ask for
_gather, _add_curves, _adam, _update_rows = gather.serial, add_curves.serial, adam.serial, update_rows.serial

Vector = Annotated[ndarray, numba.float32[::1]]
Matrix = Annotated[ndarray, numba.float32[:, ::1]]
Curves = Annotated[ndarray, numba.float32[:, :, :, ::1]]
Doubles = Annotated[ndarray, numba.float64[::1]]
Integers = Annotated[ndarray, numba.int64[::1]]
IntegerMatrix = Annotated[ndarray, numba.int64[:, ::1]]
Ids = Annotated[ndarray, numba.int32[:, ::1]]


class CompiledNetwork(NamedTuple):
    """A network for `jit.tile`. An integer is a place in a worker's tiles or among the weights."""

    forward: IntegerMatrix
    backward: IntegerMatrix
    starts: Integers  # each field's first slot
    offsets: Integers  # each curve's first column in x0
    transposes: Integers  # for each square of the matrices, the place of its transpose among the squares
    dense: int  # how many values enter x0 as they are
    stride: int  # of x0's tile
    x0: int
    grad_x0: int
    logits: int  # (TILE, labels)
    bias: int
    position: int  # or -1
    curve_steps: int
    curve_scale: float
    position_scale: float
    clip: float
    paired: bool  # whether products are in bfloat16


class OptimiserState(NamedTuple):
    """What the optimiser keeps from step to step."""

    weights: Vector
    mean: Vector
    square: Vector
    average: Vector
    table: Matrix
    lag: Matrix
    row_squares: Vector
    skipped: Vector


class Scratch(NamedTuple):
    """Working memory. The arrays from `tiles` on have a row for each worker."""

    panels: Vector
    grads: Vector
    grad_embeddings: Matrix  # (rows of a step, x0's embedded columns)
    arrivals: Integers
    owners: Integers  # for each field, the worker that updates its rows of the table
    tiles: Matrix
    sums: Matrix
    knots: Curves
    grad_knots: Curves
    places: Ids
    rows: Ids  # of the table, which the step has touched
    row_grads: Annotated[ndarray, numba.float32[:, :, ::1]]
    row_counts: Integers
    squared_norms: Doubles
    losses: Annotated[ndarray, numba.float64[:, ::1]]


class Steps(NamedTuple):
    """The rows of some steps, and each step's scalars."""

    ids: Ids
    values: Matrix
    labels: Matrix
    label_weights: Matrix
    positions: Annotated[ndarray, numba.int32[::1]]
    bounds: Integers  # where each step's rows begin, and where the last one's end
    seeds: Integers
    factors: Doubles  # on the loss
    table_scales: Doubles
    adam: Matrix
    row_steps: Matrix


@inner
def _clear(x: ndarray, first_row: int) -> None:
    """Fill a tile with zeros, from one row on."""
    for i in range(first_row, len(x)):
        for j in range(x.shape[1]):
            x[i, j] = 0


@inner
def _trace_curves(steps: ndarray, scale: float, knots: ndarray, grad_knots: ndarray) -> None:
    """Add up each curve's steps into its knots, and clear their gradients."""
    for curve in range(len(knots)):
        for knot in range(knots.shape[1]):
            for j in range(knots.shape[2]):
                before = knots[curve, knot - 1, j] if knot else float32(0)
                knots[curve, knot, j] = before + float32(scale) * steps[curve * knots.shape[1] + knot, j]
                grad_knots[curve, knot, j] = 0


@inner
def _trace_curves_backward(grad_knots: ndarray, scale: float, grad_steps: ndarray) -> None:
    count, size = grad_knots.shape[1:]
    for curve in range(len(grad_knots)):
        for knot in range(count - 1, -1, -1):
            add_scaled(grad_steps, curve * count + knot, 0, scale, grad_knots[curve], knot, 0, size)
            if knot:
                add_scaled(grad_knots[curve], knot - 1, 0, 1, grad_knots[curve], knot, 0, size)


@inner
def _loss(
    network: CompiledNetwork,
    steps: Steps,
    first: int,
    count: int,
    factor: float,
    logits: ndarray,
    weights: ndarray,
    sums: ndarray,
) -> float:
    """The weighted log loss of `count` rows. Its gradient, times the factor, replaces the logits."""
    labels, total = steps.labels.shape[1], 0.0
    for i in range(TILE):
        for j in range(labels):
            grad = float32(0)
            if i < count:
                logit = logits[i, j] + weights[network.bias + j]
                place = network.position + steps.positions[first + i] * labels + j
                if network.position >= 0:
                    logit += float32(network.position_scale) * weights[place]
                label, weight = steps.labels[first + i, j], steps.label_weights[first + i, j]
                small = np.exp(-abs(logit))
                total += weight * (np.log1p(small) + logit * (float32(logit > 0) - label))
                grad = float32(factor * weight * ((1 if logit > 0 else small) / (1 + small) - label))
                sums[network.bias + j] += grad
                if network.position >= 0:
                    sums[place] += float32(network.position_scale) * grad
            logits[i, j] = grad
    return total


@inner
def _copy_columns(x: ndarray, first_column: int, out: ndarray) -> None:
    columns = matrix(x, first_column, len(x), x.shape[1])
    for i in range(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = columns[i, j]


@inner
def _collect(sums: ndarray, start: int, grads: ndarray) -> None:
    """Move all workers' sums, from `start` on, into `grads`."""
    for worker in range(len(sums)):
        part = matrix(sums, worker * sums.shape[1] + start, 1, len(grads))
        for j in range(len(grads)):
            grads[j] = part[0, j] + (grads[j] if worker else float32(0))
            part[0, j] = 0


@inner
def _squared_norm(x: ndarray) -> float32:
    total = float32(0)
    for j in range(x.shape[1]):
        total += x[0, j] * x[0, j]
    return total


@in_place
def train(
    worker: int, parts: int, network: CompiledNetwork, state: OptimiserState, scratch: Scratch, steps: Steps
) -> None:
    """One worker's share of some steps. Call all workers at once, with `scratch.arrivals` at zero."""
    workers, size, expected = len(scratch.tiles), state.table.shape[1], 0
    weights, tiles, sums = state.weights, scratch.tiles[worker], scratch.sums[worker]
    knots, grad_knots = scratch.knots[worker], scratch.grad_knots[worker]
    points = knots.size // size
    rows, row_grads = scratch.rows[worker], scratch.row_grads[worker]
    x0 = matrix(tiles, network.x0, TILE, network.stride)
    grad_x0 = matrix(tiles, network.grad_x0, TILE, network.stride)
    logits = matrix(tiles, network.logits, TILE, steps.labels.shape[1])
    squares = len(weights) // SQUARE
    share = slice(squares * worker // workers * SQUARE, squares * (worker + 1) // workers * SQUARE)
    for step in range(len(steps.seeds)):
        start, stop = steps.bounds[step], steps.bounds[step + 1]
        if parts & GRADIENTS:
            _trace_curves(
                matrix(weights, network.curve_steps, points, size), network.curve_scale, knots, grad_knots
            )
            count, loss = -((start - stop) // TILE), 0.0
            for index in range(count * worker // workers, count * (worker + 1) // workers):
                first = start + index * TILE
                end = min(first + TILE, stop)
                ids, values = steps.ids[first:end], steps.values[first:end]
                _gather(state.table, steps.table_scales[step], ids, network.starts, values, network.dense, x0)
                _add_curves(knots, values, network.offsets, x0)
                _clear(x0, end - first)
                _clear(logits, 0)
                seed, row = steps.seeds[step], first - start
                for backward in range(2):  # As a loop, `run` is compiled in only once.
                    if backward:
                        loss += _loss(
                            network, steps, first, end - first, steps.factors[step], logits, weights, sums
                        )
                    program = network.backward if backward else network.forward
                    run(program, tiles, weights, scratch.panels, sums, seed, row)
                curves_backward(grad_x0, values, network.offsets, grad_knots)
                _copy_columns(grad_x0, network.dense, scratch.grad_embeddings[first - start : end - start])
            _trace_curves_backward(
                grad_knots, network.curve_scale, matrix(sums, network.curve_steps, points, size)
            )
            scratch.losses[worker, step] = loss
            wait_for_all(scratch.arrivals, expected := expected + workers)

            _collect(scratch.sums, share.start, scratch.grads[share])
            count = scratch.row_counts[worker] = sum_by_id(
                scratch.grad_embeddings,
                steps.ids[start:stop],
                network.starts,
                scratch.owners,
                worker,
                scratch.places[worker],
                rows,
                row_grads,
            )
            dense_grads = matrix(scratch.grads, share.start, 1, share.stop - share.start)
            scratch.squared_norms[worker] = _squared_norm(dense_grads) + _squared_norm(
                matrix(row_grads, 0, 1, count * size)
            )
            wait_for_all(scratch.arrivals, expected := expected + workers)

        if parts & UPDATE:
            norm = 0.0
            for other in range(workers):
                norm += scratch.squared_norms[other]
            norm = np.sqrt(norm)
            if norm < np.inf:
                scale = float32(network.clip / norm if 0 < network.clip < norm else 1)
                _adam(
                    weights[share],
                    state.mean[share],
                    state.square[share],
                    state.average[share],
                    scratch.grads[share],
                    scale,
                    steps.adam[step],
                )
                touched = rows[: scratch.row_counts[worker]]
                _update_rows(
                    state.table,
                    state.lag,
                    state.row_squares,
                    touched,
                    row_grads,
                    scale,
                    steps.row_steps[step],
                )
            elif worker == 0:
                state.skipped[0] += 1
        if parts & PANELS:
            for square in range(share.start // SQUARE, min(share.stop // SQUARE, len(network.transposes))):
                fill_panels(weights, scratch.panels, network.transposes, network.paired, square, tiles)
            wait_for_all(scratch.arrivals, expected := expected + workers)


def signature() -> tuple[Any, ...]:
    """The types of `train`'s arguments, with which it can be compiled before there is any data."""

    def numba_type(hint: Any) -> Any:
        if hasattr(hint, "_fields"):
            return numba.types.NamedTuple([numba_type(item) for item in hint.__annotations__.values()], hint)
        return hint.__metadata__[0] if hasattr(hint, "__metadata__") else numba.typeof(hint())

    return tuple(map(numba_type, (int, int, CompiledNetwork, OptimiserState, Scratch, Steps)))
