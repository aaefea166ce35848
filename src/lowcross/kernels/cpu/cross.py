"""A whole low-rank cross stack without norms, a block of rows at a time. Twin: `nn.cross.CrossLayer`.

Wide things are cut into panels of BLOCK columns and padded with zeros, so each product is of small squares.
Layer l's output is x0 * gates[l + 1], where gates[0] = 1 and gates[l + 1] = gates[l] + code·up + bias.
The shapes, with L layers, P panels, rank R and B = BLOCK:

    downs (L, P, B, R)    ups (L, P, R, B)    biases (L, P, B)    codes (blocks, L, B, R)

`scratch` holds a few (P, B, B) arrays for each worker, and workers take the blocks in turn.
"""

from numba import prange
from numpy import ndarray, uint64

from lowcross.kernels.cpu.jit import BLOCK, serial, threaded
from lowcross.kernels.cpu.product import product


@serial
def _cut(rows: ndarray, panels: ndarray) -> None:
    """Copy up to BLOCK rows into panels."""
    for i in range(BLOCK):
        for p in range(len(panels)):
            filled = min(BLOCK, rows.shape[1] - p * BLOCK) if i < len(rows) else 0
            for j in range(uint64(filled)):
                panels[p, i, j] = rows[i, uint64(p * BLOCK) + j]
            for j in range(uint64(filled), uint64(BLOCK)):
                panels[p, i, j] = 0


@serial
def _join(panels: ndarray, rows: ndarray) -> None:
    """The reverse of `_cut`."""
    for i in range(len(rows)):
        for p in range(len(panels)):
            for j in range(uint64(min(BLOCK, rows.shape[1] - p * BLOCK))):
                rows[i, uint64(p * BLOCK) + j] = panels[p, i, j]


@serial
def _multiply(left: ndarray, right: ndarray, out: ndarray) -> None:
    for i in range(len(out)):
        for j in range(out.shape[1]):
            out[i, j] = left[i, j] * right[i, j]


@serial
def _next_gate(before: ndarray, code: ndarray, up: ndarray, bias: ndarray, gate: ndarray) -> None:
    for i in range(len(gate)):
        for j in range(len(bias)):
            gate[i, j] = before[i, j] + bias[j]
    product(code, up, gate, True)


@serial
def _forward_block(
    downs: ndarray, ups: ndarray, biases: ndarray, codes: ndarray, x0: ndarray, x: ndarray, term: ndarray
) -> None:
    for p in range(len(x0)):
        product(x0[p], downs[0, p], codes[0], p > 0)
    for layer in range(len(downs)):
        for p in range(len(x0)):
            product(codes[layer], ups[layer, p], term, False)
            for i in range(len(term)):
                for j in range(term.shape[1]):
                    before = x[p, i, j] if layer else x0[p, i, j]
                    x[p, i, j] = x0[p, i, j] * (term[i, j] + biases[layer, p, j]) + before
            if layer + 1 < len(downs):
                product(x[p], downs[layer + 1, p], codes[layer + 1], p > 0)


@threaded
def forward(
    x0: ndarray, downs: ndarray, ups: ndarray, biases: ndarray, codes: ndarray, out: ndarray, scratch: ndarray
) -> None:
    """Fill `codes` and `out`. Each worker needs three arrays of scratch."""
    for worker in prange(len(scratch)):
        own = scratch[worker]
        for block in range(len(codes) * worker // len(scratch), len(codes) * (worker + 1) // len(scratch)):
            _cut(x0[block * BLOCK : (block + 1) * BLOCK], own[0])
            _forward_block(downs, ups, biases, codes[block], own[0], own[1], own[2, 0])
            _join(own[1], out[block * BLOCK : (block + 1) * BLOCK])


@serial
def _backward_block(weights: tuple, codes: ndarray, sums: tuple, own: ndarray, grad_code: ndarray) -> None:
    """`own` holds x0 and the output's gradient, and gets x0's gradient next to them."""
    (ups, biases, downs_t, ups_t), (grad_downs, grad_ups, grad_biases) = weights, sums
    x0, grad, grad_x0, tile, gates = own[0], own[1], own[2], own[3, 0], own[4:]
    for p in range(len(x0)):
        for layer in range(len(ups)):
            _next_gate(gates[layer, p], codes[layer], ups[layer, p], biases[layer, p], gates[layer + 1, p])
        _multiply(grad[p], gates[len(ups), p], grad_x0[p])
    for layer in range(len(ups) - 1, -1, -1):
        for p in range(len(x0)):  # through the term, to the code
            _multiply(grad[p], x0[p], tile)
            for i in range(len(tile)):
                for j in range(tile.shape[1]):
                    grad_biases[layer, p, j] += tile[i, j]
            product(codes[layer].T, tile, grad_ups[layer, p], True)
            product(tile, ups_t[layer, p], grad_code, p > 0)
        for p in range(len(x0)):  # through the code, to the layer's input
            _multiply(x0[p], gates[layer, p], tile)
            product(tile.T, grad_code, grad_downs[layer, p], True)
            product(grad_code, downs_t[layer, p], tile, False)
            for i in range(len(tile)):
                for j in range(tile.shape[1]):
                    grad[p, i, j] += tile[i, j]
                for j in range(tile.shape[1]):
                    grad_x0[p, i, j] += tile[i, j] * gates[layer, p, i, j]


@threaded
def backward(
    x0: ndarray,
    grad: ndarray,
    codes: ndarray,
    ups: ndarray,
    biases: ndarray,
    downs_t: ndarray,
    ups_t: ndarray,
    grad_x0: ndarray,
    grad_downs: ndarray,
    grad_ups: ndarray,
    grad_biases: ndarray,
    grad_codes: ndarray,
    scratch: ndarray,
) -> None:
    """Fill `grad_x0`, and add to each worker's own copy of the weights' gradients.

    `downs_t` and `ups_t` have each panel transposed. Scratch is L + 5 arrays, and the fifth holds ones.
    """
    for worker in prange(len(scratch)):
        own, sums = scratch[worker], (grad_downs[worker], grad_ups[worker], grad_biases[worker])
        for block in range(len(codes) * worker // len(scratch), len(codes) * (worker + 1) // len(scratch)):
            _cut(x0[block * BLOCK : (block + 1) * BLOCK], own[0])
            _cut(grad[block * BLOCK : (block + 1) * BLOCK], own[1])
            _backward_block((ups, biases, downs_t, ups_t), codes[block], sums, own, grad_codes[worker])
            _join(own[2], grad_x0[block * BLOCK : (block + 1) * BLOCK])
