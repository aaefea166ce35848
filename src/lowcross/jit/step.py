"""The dense part of a training step in one kernel. Its twin is `nn.network.Network` under autograd.

Each worker carries a tile of rows from x0 through the loss and back, while the tile is in its cache.
The network is a low-rank cross stack beside a tower, and either may be missing.
`cross` holds each cross layer's down, up and LayerNorm, `tower` the tower's layers, and `heads` the head's
part for each branch, all as in `jit.layers`. A LayerNorm has one input, and no outputs if it is absent.
"""

from typing import Any

import numpy as np
from numba import prange
from numpy import float32, ndarray, uint32, uint64

from lowcross.jit.compiler import Threaded, serial
from lowcross.jit.dense import noise
from lowcross.jit.layers import (
    BIAS,
    INPUTS,
    OUTPUTS,
    SUMS,
    WEIGHT,
    add_gradients,
    apply,
    collect,
    matrix,
    pack,
    padded,
)

TILE = 64  # rows
NORM_EPSILON = 1e-5
# A worker's tiles. After these come those of each cross layer, and then each tower layer's output.
X0, GRAD_X0, GRAD, SPARE, GRAD_PROJECTION, LOGITS, SHARED_TILES = range(7)
PROJECTION, TERM, NORMALISED, OUTPUT, CROSS_TILES = range(5)


@serial
def _tile(tiles: ndarray, index: int, width: int) -> ndarray:
    return matrix(tiles[index], TILE, padded(width))


@serial
def _cross_input(tiles: ndarray, layer: int, width: int) -> ndarray:
    return _tile(tiles, SHARED_TILES + CROSS_TILES * (layer - 1) + OUTPUT if layer else X0, width)


@serial
def _normalise(norm: ndarray, weights: ndarray, x: ndarray, normalised: ndarray, scales: ndarray) -> None:
    """LayerNorm in place. It keeps what the backward pass needs."""
    width, gain, bias = uint64(norm[OUTPUTS]), weights[norm[WEIGHT] :], weights[norm[BIAS] :]
    for i in range(TILE):
        mean = variance = float32(0)
        for j in range(width):
            mean += x[i, j]
        mean /= float32(width)
        for j in range(width):
            variance += (x[i, j] - mean) * (x[i, j] - mean)
        scale = scales[i] = float32(1 / np.sqrt(variance / width + NORM_EPSILON))
        for j in range(width):
            normalised[i, j] = (x[i, j] - mean) * scale
        for j in range(width):
            x[i, j] = normalised[i, j] * gain[j] + bias[j]


@serial
def _normalise_backward(
    norm: ndarray, weights: ndarray, grad: ndarray, normalised: ndarray, scales: ndarray, sums: ndarray
) -> None:
    width, gain = uint64(norm[OUTPUTS]), weights[norm[WEIGHT] :]
    grad_gain, grad_bias = sums[norm[SUMS] :], sums[norm[SUMS] + padded(1) * grad.shape[1] :]
    for i in range(TILE):
        mean = along = float32(0)
        for j in range(width):
            grad_gain[j] += grad[i, j] * normalised[i, j]
            grad_bias[j] += grad[i, j]
        for j in range(width):
            mean += grad[i, j] * gain[j]
            along += grad[i, j] * gain[j] * normalised[i, j]
        mean, along, scale = mean / float32(width), along / float32(width), scales[i]
        for j in range(width):
            grad[i, j] = (grad[i, j] * gain[j] - mean - normalised[i, j] * along) * scale


@serial
def _cross_forward(
    cross: ndarray, weights: ndarray, packed: ndarray, tiles: ndarray, scales: ndarray, buffers: ndarray
) -> None:
    for layer in range(len(cross)):
        down, up, norm, own = (
            cross[layer, 0],
            cross[layer, 1],
            cross[layer, 2],
            tiles[SHARED_TILES + CROSS_TILES * layer :],
        )
        width, bias = down[INPUTS], weights[up[BIAS] :]
        x0, x, out = _tile(tiles, X0, width), _cross_input(tiles, layer, width), _tile(own, OUTPUT, width)
        projection, term = _tile(own, PROJECTION, down[OUTPUTS]), _tile(own, TERM, width)
        apply(down, 0, packed, x, projection, False, buffers)
        apply(up, 0, packed, projection, term, False, buffers)
        for i in range(TILE):
            for j in range(uint64(width)):
                out[i, j] = x0[i, j] * (term[i, j] + bias[j]) + x[i, j]
        if norm[OUTPUTS]:
            _normalise(norm, weights, out, _tile(own, NORMALISED, width), scales[layer])


@serial
def _cross_backward(
    cross: ndarray,
    weights: ndarray,
    packed: ndarray,
    tiles: ndarray,
    scales: ndarray,
    sums: ndarray,
    buffers: ndarray,
) -> None:
    """Pass the gradient in GRAD down through the stack, and add it to GRAD_X0."""
    width = cross[0, 0, INPUTS]
    x0, grad, grad_x0, grad_term = (
        _tile(tiles, X0, width),
        _tile(tiles, GRAD, width),
        _tile(tiles, GRAD_X0, width),
        _tile(tiles, SPARE, width),
    )
    for layer in range(len(cross) - 1, -1, -1):
        down, up, norm, own = (
            cross[layer, 0],
            cross[layer, 1],
            cross[layer, 2],
            tiles[SHARED_TILES + CROSS_TILES * layer :],
        )
        if norm[OUTPUTS]:
            _normalise_backward(norm, weights, grad, _tile(own, NORMALISED, width), scales[layer], sums)
        # The first layer's input is x0 itself, so there the residual adds one to the term.
        term, bias, residual = _tile(own, TERM, width), weights[up[BIAS] :], float32(layer == 0)
        for i in range(TILE):
            for j in range(uint64(width)):
                grad_x0[i, j] += grad[i, j] * (term[i, j] + bias[j] + residual)
            for j in range(x0.shape[1]):
                grad_term[i, j] = grad[i, j] * x0[i, j]
        grad_projection = _tile(tiles, GRAD_PROJECTION, down[OUTPUTS])
        add_gradients(up, _tile(own, PROJECTION, down[OUTPUTS]), grad_term, sums, buffers)
        apply(up, 1, packed, grad_term, grad_projection, False, buffers)
        add_gradients(down, _cross_input(tiles, layer, width), grad_projection, sums, buffers)
        apply(down, 1, packed, grad_projection, grad if layer else grad_x0, True, buffers)


@serial
def _tower_forward(
    tower: ndarray,
    weights: ndarray,
    packed: ndarray,
    x: ndarray,
    outputs: ndarray,
    dropouts: ndarray,
    seeds: ndarray,
    row: int,
    buffers: ndarray,
) -> None:
    for index in range(len(tower)):
        size, bias = tower[index, OUTPUTS], weights[tower[index, BIAS] :]
        out, threshold, scale = (
            _tile(outputs, index, size),
            uint32(dropouts[index] * 2**32),
            float32(1 / (1 - dropouts[index])),
        )
        apply(tower[index], 0, packed, x, out, False, buffers)
        for i in range(TILE):
            start = uint32(seeds[index] + (row + i) * size)
            for j in range(uint64(size)):
                value = out[i, j] + bias[j]
                out[i, j] = (
                    float32(0) if (value < 0) | (noise(start + uint32(j)) < threshold) else value * scale
                )
        x = out


@serial
def _tower_backward(
    tower: ndarray,
    packed: ndarray,
    tiles: ndarray,
    outputs: ndarray,
    dropouts: ndarray,
    sums: ndarray,
    buffers: ndarray,
) -> None:
    """Pass the gradient in GRAD down through the tower, into GRAD_X0."""
    for index in range(len(tower) - 1, -1, -1):
        inputs, size, scale = tower[index, INPUTS], tower[index, OUTPUTS], float32(1 / (1 - dropouts[index]))
        grad, out = _tile(tiles, GRAD, size), _tile(outputs, index, size)
        for i in range(TILE):  # The output is no longer needed, so its gradient takes its place.
            for j in range(out.shape[1]):
                out[i, j] = grad[i, j] * (scale if out[i, j] > 0 else float32(0))
        x = _tile(outputs, index - 1, inputs) if index else _tile(tiles, X0, inputs)
        add_gradients(tower[index], x, out, sums, buffers)
        apply(tower[index], 1, packed, out, _tile(tiles, GRAD if index else GRAD_X0, inputs), False, buffers)


@serial
def _loss(
    logits: ndarray, bias: ndarray, offsets: ndarray, labels: ndarray, label_weights: ndarray, factor: float
) -> float:
    """The weighted log loss.

    Its gradient replaces both the logits and the `offsets` that are added to them.
    """
    total = 0.0
    for i in range(TILE):
        for j in range(labels.shape[1]):
            if i < len(labels):
                logit = logits[i, j] + bias[j] + offsets[i, j]
                small = np.exp(-abs(logit))
                total += label_weights[i, j] * (np.log1p(small) + logit * (float32(logit > 0) - labels[i, j]))
                chance = (1 if logit > 0 else small) / (1 + small)
                offsets[i, j] = factor * label_weights[i, j] * (chance - labels[i, j])
            logits[i, j] = offsets[i, j] if i < len(labels) else 0
    return total


@serial
def _run_tile(network: Any, batch: Any, row: int, tiles: ndarray, sums: ndarray, buffers: ndarray) -> float:
    cross, tower, heads, weights, packed, dropouts, seeds = network
    inputs, offsets, labels, label_weights, factor = batch
    end, width = min(row + TILE, len(inputs)), inputs.shape[1]
    x0, grad_x0, logits = (
        _tile(tiles, X0, width),
        _tile(tiles, GRAD_X0, width),
        _tile(tiles, LOGITS, labels.shape[1]),
    )
    for i in range(TILE):
        for j in range(width):
            x0[i, j] = inputs[min(row + i, end - 1), j]
    outputs, scales = tiles[SHARED_TILES + CROSS_TILES * len(cross) :], np.empty((len(cross), TILE), float32)
    _cross_forward(cross, weights, packed, tiles, scales, buffers)
    _tower_forward(tower, weights, packed, x0, outputs, dropouts, seeds, row, buffers)
    for head in range(len(heads)):
        size = heads[head, INPUTS]
        last = (
            _cross_input(tiles, len(cross), size)
            if len(cross) and not head
            else _tile(outputs, len(tower) - 1, size)
        )
        apply(heads[head], 0, packed, last, logits, head > 0, buffers)

    loss = _loss(
        logits, weights[heads[0, BIAS] :], offsets[row:end], labels[row:end], label_weights[row:end], factor
    )

    if len(tower):
        add_gradients(heads[-1], _tile(outputs, len(tower) - 1, heads[-1, INPUTS]), logits, sums, buffers)
        apply(heads[-1], 1, packed, logits, _tile(tiles, GRAD, heads[-1, INPUTS]), False, buffers)
        _tower_backward(tower, packed, tiles, outputs, dropouts, sums, buffers)
    else:
        grad_x0.fill(0)
    if len(cross):
        add_gradients(heads[0], _cross_input(tiles, len(cross), width), logits, sums, buffers)
        apply(heads[0], 1, packed, logits, _tile(tiles, GRAD, width), False, buffers)
        _cross_backward(cross, weights, packed, tiles, scales, sums, buffers)
    for i in range(end - row):
        for j in range(width):
            inputs[row + i, j] = grad_x0[i, j]
    return loss


@Threaded
def train_rows(
    layers: ndarray,
    network: Any,
    batch: Any,
    tiles: ndarray,
    sums: ndarray,
    buffers: ndarray,
    grads: ndarray,
    losses: ndarray,
) -> None:
    """Add the dense weights' gradients to `grads`, and put each worker's loss in `losses`.

    In the batch, x0 and the logits' offsets are replaced by their gradients.
    """
    workers, count = len(tiles), -(-len(batch[0]) // TILE)
    for worker in prange(workers):
        for index in range(len(layers)):
            pack(
                layers[index],
                network[3],
                network[4],
                tiles[worker, SPARE],
                buffers[worker, 0],
                np.int64(worker),
                workers,
            )
    for worker in prange(len(losses)):
        losses[worker] = 0
        for tile in range(count * worker // workers, count * (worker + 1) // workers):
            losses[worker] += _run_tile(
                network, batch, tile * TILE, tiles[worker], sums[worker], buffers[worker]
            )
    for worker in prange(len(sums)):
        for index in range(len(layers)):
            collect(layers[index], sums, grads, np.int64(worker), workers)
