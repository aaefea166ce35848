"""A whole low-rank cross stack without norms, a block of rows at a time. Twin: `nn.cross.CrossLayer`.

Wide things are cut into panels of BLOCK columns and padded with zeros, so each product is of small squares.
Layer l's output is x0 * gates[l + 1], where gates[0] = 1 and gates[l + 1] = gates[l] + h·up + bias.
Here h is the layer's projection, x·down.
The shapes, with L layers, P panels, rank R and B = BLOCK:

    tall (2, L, P, B, R)    flat (2, L, P, R, B)    biases (L, P, B)    projections (blocks, L, B, R)

`tall` holds each down and then each up transposed, and `flat` is `tall` with every panel transposed.
`scratch` holds a few (P, B, B) arrays for each worker, and `buffers` the space in which `product` rounds.
"""

from numba import prange
from numpy import ndarray, uint64

from lowcross.jit.compiler import BLOCK, Threaded, serial
from lowcross.jit.intrinsics import load, store
from lowcross.jit.product import add_transposed_product, product


@serial
def _cut(rows: ndarray, panels: ndarray) -> None:
    """Copy up to BLOCK rows into panels, which are float32 even if the rows are bfloat16."""
    for i in range(BLOCK):
        for p in range(len(panels)):
            filled = min(BLOCK, rows.shape[1] - p * BLOCK) if i < len(rows) else 0
            for j in range(uint64(filled)):
                panels[p, i, j] = load(rows[i, uint64(p * BLOCK) + j])
            for j in range(uint64(filled), uint64(BLOCK)):
                panels[p, i, j] = 0


@serial
def _join(panels: ndarray, rows: ndarray) -> None:
    """The reverse of `_cut`."""
    for i in range(len(rows)):
        for p in range(len(panels)):
            for j in range(uint64(min(BLOCK, rows.shape[1] - p * BLOCK))):
                rows[i, uint64(p * BLOCK) + j] = store(rows, panels[p, i, j])


@serial
def _fill(array: ndarray, value: float) -> None:
    array.reshape(-1).fill(value)


@serial
def _multiply(left: ndarray, right: ndarray, out: ndarray) -> None:
    for i in range(BLOCK):
        for j in range(BLOCK):
            out[i, j] = left[i, j] * right[i, j]


@serial
def _next_gate(
    before: ndarray, projection: ndarray, up: ndarray, bias: ndarray, gate: ndarray, buffer: ndarray
) -> None:
    for i in range(BLOCK):
        for j in range(BLOCK):
            gate[i, j] = before[i, j] + bias[j]
    product(projection, up, gate, True, buffer)


@serial
def _add_gated(x0: ndarray, term: ndarray, bias: ndarray, x: ndarray) -> None:
    for i in range(BLOCK):
        for j in range(BLOCK):
            x[i, j] += x0[i, j] * (term[i, j] + bias[j])


@serial
def _forward_block(
    downs: ndarray, ups: ndarray, biases: ndarray, projections: ndarray, panels: ndarray, buffer: ndarray
) -> None:
    x0, x, term = panels[0], panels[1], panels[2, 0]
    for p in range(len(x0)):
        product(x0[p], downs[0, p], projections[0], p > 0, buffer)
    for layer in range(len(downs)):
        for p in range(len(x0)):
            product(projections[layer], ups[layer, p], term, False, buffer)
            _add_gated(x0[p], term, biases[layer, p], x[p])
            if layer + 1 < len(downs):
                product(x[p], downs[layer + 1, p], projections[layer + 1], p > 0, buffer)


@Threaded
def forward(
    x0: ndarray,
    tall: ndarray,
    flat: ndarray,
    biases: ndarray,
    projections: ndarray,
    out: ndarray,
    scratch: ndarray,
    buffers: ndarray,
) -> None:
    """Fill `projections` and `out`. Each worker needs three arrays of scratch."""
    for worker in prange(len(scratch)):
        panels = scratch[worker]
        for block in range(
            len(projections) * worker // len(scratch), len(projections) * (worker + 1) // len(scratch)
        ):
            _cut(x0[block * BLOCK : (block + 1) * BLOCK], panels[0])
            _cut(x0[block * BLOCK : (block + 1) * BLOCK], panels[1])
            _forward_block(tall[0], flat[1], biases, projections[block], panels, buffers[worker])
            _join(panels[1], out[block * BLOCK : (block + 1) * BLOCK])


@serial
def _through_term(
    grad: ndarray, x0: ndarray, projection: ndarray, sums: tuple, grad_term: ndarray, buffer: ndarray
) -> None:
    """One panel: find the gradient of a layer's term, and add to those of its up and bias."""
    grad_up_t, grad_bias = sums
    for i in range(BLOCK):
        for j in range(BLOCK):
            grad_term[i, j] = grad[i, j] * x0[i, j]
            grad_bias[j] += grad_term[i, j]
    add_transposed_product(grad_term, projection, grad_up_t, buffer)


@serial
def _through_input(grad_input: ndarray, gate: ndarray, grad: ndarray, grad_x0: ndarray) -> None:
    """One panel: a layer's input, x0 * gate, passes its gradient to x0 and to the layers below."""
    for i in range(BLOCK):
        for j in range(BLOCK):
            grad[i, j] += grad_input[i, j]
            grad_x0[i, j] += grad_input[i, j] * gate[i, j]


@serial
def _backward_block(
    weights: tuple,
    projections: ndarray,
    sums: tuple,
    panels: ndarray,
    grad_projections: ndarray,
    buffer: ndarray,
) -> None:
    """`panels` holds x0 and the output's gradient, and gets x0's gradient next to them.

    A sweep over the panels ends one layer and begins the one below, while a panel is in the nearest cache.
    """
    (ups, biases, downs_t, ups_t), (grad_downs, grad_ups_t, grad_biases) = weights, sums
    x0, grad, grad_x0, tile, gates = panels[0], panels[1], panels[2], panels[3, 0], panels[4:]
    for layer in range(len(ups), -1, -1):
        for p in range(len(x0)):
            if layer == len(ups):  # the output, for which the gates are replayed
                for k in range(len(ups)):
                    _next_gate(gates[k, p], projections[k], ups[k, p], biases[k, p], gates[k + 1, p], buffer)
                _multiply(grad[p], gates[layer, p], grad_x0[p])
            else:
                _multiply(x0[p], gates[layer, p], tile)
                add_transposed_product(tile, grad_projections[layer], grad_downs[layer, p], buffer)
                product(grad_projections[layer], downs_t[layer, p], tile, False, buffer)
                _through_input(tile, gates[layer, p], grad[p], grad_x0[p])
            if layer:
                k = layer - 1
                _through_term(
                    grad[p], x0[p], projections[k], (grad_ups_t[k, p], grad_biases[k, p]), tile, buffer
                )
                product(tile, ups_t[k, p], grad_projections[k], p > 0, buffer)


@Threaded
def backward(
    x0: ndarray,
    grad: ndarray,
    projections: ndarray,
    tall: ndarray,
    flat: ndarray,
    biases: ndarray,
    grad_x0: ndarray,
    grad_tall: ndarray,
    grad_biases: ndarray,
    grad_projections: ndarray,
    scratch: ndarray,
    buffers: ndarray,
) -> None:
    """Fill `grad_x0`, and each worker's own sums of the weights' gradients. Scratch is L + 5 arrays."""
    for worker in prange(len(scratch)):
        panels, sums = scratch[worker], (grad_tall[worker, 0], grad_tall[worker, 1], grad_biases[worker])
        _fill(grad_tall[worker], 0)
        _fill(grad_biases[worker], 0)
        _fill(panels[4], 1)  # the first gate
        for block in range(
            len(projections) * worker // len(scratch), len(projections) * (worker + 1) // len(scratch)
        ):
            _cut(x0[block * BLOCK : (block + 1) * BLOCK], panels[0])
            _cut(grad[block * BLOCK : (block + 1) * BLOCK], panels[1])
            weights = (flat[1], biases, flat[0], tall[1])
            _backward_block(
                weights, projections[block], sums, panels, grad_projections[worker], buffers[worker]
            )
            _join(panels[2], grad_x0[block * BLOCK : (block + 1) * BLOCK])
