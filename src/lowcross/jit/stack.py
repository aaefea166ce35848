"""Carries the rows of a lean cross stack to and from `jit.tile`, which does the arithmetic."""

from numba import prange
from numpy import float32, ndarray

from lowcross.jit.compiler import Threaded, in_place, inner
from lowcross.jit.intrinsics import load, matrix, store
from lowcross.jit.product import LANES
from lowcross.jit.tile import SKEW, TILE, fill_panels, run


@in_place
def fill_all_panels(
    weights: ndarray, panels: ndarray, transposes: ndarray, paired: bool, spare: ndarray
) -> None:
    """Copy every matrix, and its transpose, to where products read them."""
    for square in range(len(transposes)):
        fill_panels(weights, panels, transposes, paired, square, spare)


@inner
def _stride(rows: ndarray) -> int:
    return -(-rows.shape[1] // LANES) * LANES | SKEW


@inner
def _read(rows: ndarray, first: int, tiles: ndarray, place: int) -> None:
    """Fill a tile with the rows from `first` on, which may be bfloat16, and pad it with zeros."""
    tile = matrix(tiles, place, TILE, _stride(rows))
    for i in range(TILE):
        filled = rows.shape[1] if first + i < len(rows) else 0
        for j in range(filled):
            tile[i, j] = load(rows[first + i, j])
        for j in range(filled, tile.shape[1]):
            tile[i, j] = float32(0)


@inner
def _write(rows: ndarray, first: int, tiles: ndarray, place: int) -> None:
    """The reverse of `_read`."""
    tile = matrix(tiles, place, TILE, _stride(rows))
    for i in range(min(TILE, len(rows) - first)):
        for j in range(rows.shape[1]):
            rows[first + i, j] = store(rows, tile[i, j])


@Threaded
def sweep(
    program: ndarray,
    places: ndarray,
    x0: ndarray,
    grad: ndarray,
    out: ndarray,
    projections: ndarray,
    weights: ndarray,
    panels: ndarray,
    tiles: ndarray,
    sums: ndarray,
) -> None:
    """Run a program over all rows. `tiles` and `sums` have a row for each worker.

    `places` holds the tiles of x0, `grad`, `out` and each layer's projection. The forward pass has no rows
    of `grad`, and writes the projections. The backward pass reads them, and its `out` is x0's gradient.
    """
    workers, count = len(tiles), -(-len(x0) // TILE)
    for worker in prange(workers):
        memory = tiles[worker]
        for index in range(count * worker // workers, count * (worker + 1) // workers):
            first = index * TILE
            _read(x0, first, memory, places[0])
            if len(grad):
                _read(grad, first, memory, places[1])
                for layer in range(len(projections)):
                    _read(projections[layer], first, memory, places[3 + layer])
            run(program, memory, weights, panels, sums[worker], 0, 0)
            _write(out, first, memory, places[2])
            if not len(grad):
                for layer in range(len(projections)):
                    _write(projections[layer], first, memory, places[3 + layer])
