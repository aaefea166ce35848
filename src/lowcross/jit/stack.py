"""Carries a lean cross stack's tensors to and from `jit.tile`, which does the arithmetic.

The stack's columns are cut into strips, and a strip's rows into tiles, so that all the work of a tile stays
in one core's cache. A link tells the kernel of one contiguous tensor: it is a row of the numbers below.
"""

from numba import prange
from numpy import float32, ndarray, uint16

from lowcross.jit.compiler import Threaded, inner
from lowcross.jit.intrinsics import add_scaled, load, matrix, matrix_at, prefetch, store
from lowcross.jit.product import LANES
from lowcross.jit.tile import SKEW, SQUARE, TILE, fill_panels, run

# PLACE is among a worker's tiles or weights, where the tensor has SPAN columns or, for a weight, SPAN rows.
KIND, ADDRESS, ROWS, COLUMNS, BYTES, CUT, PLACE, SPAN = range(8)
# The kinds. Workers that share the rows of a SUM or a GRADIENT each add to a copy of their own.
READ, WRITE, SUM, WEIGHT, GRADIENT = range(5)
NOT_CUT = -1  # CUT is otherwise the axis that runs along the stack's width.
# A strip's rows lie a page or more apart, where the processor does not fetch ahead by itself.
_AHEAD, _LINE = 4, 16  # rows, and the numbers in a cache line


@inner
def _strip(link: ndarray, first_column: int, columns: int, copy: int) -> tuple[int, int, int]:
    """The address, rows and columns of a tensor's part in one strip."""
    address = link[ADDRESS] + copy * link[ROWS] * link[COLUMNS] * link[BYTES]
    if link[CUT] == 0:
        return (
            address + first_column * link[COLUMNS] * link[BYTES],
            min(columns, link[ROWS] - first_column),
            link[COLUMNS],
        )
    if link[CUT] == 1:
        return address + first_column * link[BYTES], link[ROWS], min(columns, link[COLUMNS] - first_column)
    return address, link[ROWS], link[COLUMNS]


@inner
def _move_weight(kind: int, tensor: ndarray, columns: int, flat: ndarray, start: int, span: int) -> None:
    """Put a weight into panels, or add its gradient's panels to a tensor and clear them."""
    for first in range(0, columns, LANES):
        panel, count = matrix(flat, start + first * span, span, LANES), min(LANES, columns - first)
        for i in range(len(tensor)):
            if kind == GRADIENT:
                add_scaled(tensor, i, first, 1, panel, i, 0, count)
            for j in range(count):
                panel[i, j] = 0
            if kind == WEIGHT:
                add_scaled(panel, i, 0, 1, tensor, i, first, count)


@inner
def _move_rows(kind: int, rows: ndarray, columns: int, tile: ndarray) -> None:
    """Fill a tile with some rows, which may be bfloat16, and pad it with zeros. Or move it to those rows."""
    for i in range(TILE):
        filled = columns if i < len(rows) else 0
        if kind == READ:
            for j in range(0, filled, _LINE):
                prefetch(matrix(rows, (i + _AHEAD) * rows.shape[1], 1, columns)[0], j)
            for j in range(filled):
                tile[i, j] = load(rows[i, j])
            padding = matrix(tile, i * tile.shape[1] + filled, 1, tile.shape[1] - filled)
            for j in range(padding.shape[1]):
                padding[0, j] = 0
        elif kind == WRITE:
            for j in range(filled):
                rows[i, j] = store(rows, tile[i, j])
        else:
            for j in range(filled):
                rows[i, j] = store(rows, load(rows[i, j]) + tile[i, j])


@Threaded
def sweep(
    program: ndarray,
    links: ndarray,
    transposes: ndarray,
    paired: bool,
    rows: int,
    strip_columns: int,
    strips: int,
    column_parts: int,
    tiles: ndarray,
    weights: ndarray,
    panels: ndarray,
    sums: ndarray,
) -> None:
    """Run a program on every tile of every strip. The last four arrays have a row for each worker.

    The workers share the strips in `column_parts`, and those of one part share the rows.
    """
    row_parts, count = len(tiles) // column_parts, -(-rows // TILE)
    for worker in prange(len(tiles)):
        row_part, column_part = divmod(int(worker), column_parts)
        first_tile, last_tile = count * row_part // row_parts, count * (row_part + 1) // row_parts
        for strip in range(strips * column_part // column_parts, strips * (column_part + 1) // column_parts):
            first_column = strip * strip_columns
            for link in links:
                if link[KIND] == WEIGHT:
                    address, height, width = _strip(link, first_column, strip_columns, 0)
                    tensor = matrix_at(address, float32, height, link[COLUMNS])
                    _move_weight(WEIGHT, tensor, width, weights[worker], link[PLACE], link[SPAN])
                    padded = -(-(strip_columns if link[CUT] == 1 else width) // LANES) * LANES
                    last = min((link[PLACE] + link[SPAN] * padded) // SQUARE, len(transposes))
                    for square in range(link[PLACE] // SQUARE, last):
                        fill_panels(
                            weights[worker], panels[worker], transposes, paired, square, tiles[worker]
                        )
            for index in range(first_tile, last_tile):
                for leaving in range(2):
                    if leaving:
                        run(program, tiles[worker], weights[worker], panels[worker], sums[worker], 0, 0)
                    for link in links:
                        if link[KIND] <= SUM and (link[KIND] != READ) == leaving:
                            copy = column_part if link[KIND] == SUM else 0
                            address, _, width = _strip(link, first_column, strip_columns, copy)
                            address += index * TILE * link[COLUMNS] * link[BYTES]
                            shape = min(TILE, rows - index * TILE), link[COLUMNS]
                            tile = matrix(tiles[worker], link[PLACE], TILE, link[SPAN] | SKEW)
                            if link[BYTES] == 2:
                                _move_rows(link[KIND], matrix_at(address, uint16, *shape), width, tile)
                            else:
                                _move_rows(link[KIND], matrix_at(address, float32, *shape), width, tile)
            for link in links:
                if link[KIND] == GRADIENT:
                    address, height, width = _strip(link, first_column, strip_columns, row_part)
                    tensor = matrix_at(address, float32, height, link[COLUMNS])
                    _move_weight(GRADIENT, tensor, width, sums[worker], link[PLACE], link[SPAN])
