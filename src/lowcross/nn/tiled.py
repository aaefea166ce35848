"""Runs the lean cross stack in tiles of rows, on any device and with any norms.

The backward pass replays one tile at a time from x0 and the layers' projections.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from lowcross.kernels import backend_for
from lowcross.nn.stack import LayerTensors, LayerWeights, LeanStack, fresh_like

# What the replayed tensors of a tile may take. A GPU needs large tiles to be kept busy.
CPU_TILE_BYTES = 24 << 20
GPU_TILE_BYTES = 256 << 20


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left·right, where the total may be more precise than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


class TiledStack(LeanStack):
    """Factors are in x0's dtype; biases, norms and sums are at least float32."""

    def __init__(
        self,
        x0: Tensor,
        modules: Sequence[LayerWeights],
        layers: list[LayerTensors],
        projections: Tensor | None = None,
    ) -> None:
        super().__init__(x0, modules, layers, projections, x0.dtype)
        self.kernels = backend_for(x0)
        row_bytes = ((3 if self.layer_norm else 2) * self.depth + 1) * x0.shape[1] * x0.element_size()
        most = max(32, (CPU_TILE_BYTES if x0.is_cpu else GPU_TILE_BYTES) // row_bytes)
        tiles = math.ceil(len(x0) / most)
        self.tile = math.ceil(len(x0) / tiles)  # rows, so that the tiles are of about equal size

    def tiles(self) -> Iterator[slice]:
        return (slice(start, start + self.tile) for start in range(0, len(self.x0), self.tile))

    def scratch(self) -> Tensor:
        return self.x0.new_empty(self.tile, self.x0.shape[1])

    def normalise(self, index: int, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """LayerNorm's output, and each row's mean and inverse deviation."""
        layer, norm = self.layers[index], self.modules[index].layer_norm
        assert norm is not None
        gain, bias = layer.out_gain.to(x.dtype), layer.out_bias.to(x.dtype)
        return torch.native_layer_norm(x, x.shape[1:], gain, bias, norm.eps)

    def differentiable(self) -> Tensor:
        """The forward pass in operations that autograd can follow."""
        x = self.x0
        for index, layer in enumerate(self.layers):
            projection = x @ self.downs[index]
            up, bias = layer.up, layer.bias
            if layer.gain is not None:
                up, bias, _, _ = self.folded(index, projection, layer)
            x = self.x0 * (projection @ up.to(x.dtype) + bias.to(x.dtype)) + x
            x = self.normalise(index, x)[0] if self.layer_norm else x
        return x

    def forward(self) -> Tensor:
        x0, out, scratch = self.x0, fresh_like(self.x0), self.scratch()
        torch.mm(x0, self.downs[0], out=self.projections[0])
        for index, layer in enumerate(self.layers):
            if layer.gain is not None:
                self.track(self.modules[index], *self.fold_batch_norm(index))
            for rows in self.tiles():
                x = out[rows]
                term = torch.mm(self.projections[index, rows], self.ups[index], out=scratch[: len(x)])
                self.kernels.gate(x0[rows], term, self.biases[index], x if index else x0[rows], out=x)
                if self.layer_norm:
                    x.copy_(self.normalise(index, x)[0])
                if index + 1 < self.depth:  # the next projection, while the tile is still in cache
                    torch.mm(x, self.downs[index + 1], out=self.projections[index + 1, rows])
        return out

    def backward(self, grad: Tensor) -> tuple[Tensor, list[LayerTensors]]:
        self.grads = [
            LayerTensors(*(None if item is None else torch.zeros_like(item) for item in layer))
            for layer in self.layers
        ]
        self.grad_projections = torch.empty_like(self.projections)
        self.terms = [self.scratch() for _ in self.layers]
        self.sums = [self.scratch() for _ in self.layers]
        grad_x0 = fresh_like(self.x0)
        if self.batch_norm:
            self.batch_norm_backward(grad_x0.copy_(grad))
        for rows in self.tiles():
            self.tile_backward(rows, grad[rows].contiguous(), grad_x0[rows])
        return grad_x0, self.grads

    def replay(self, rows: slice, depth: int) -> tuple[list[Tensor], list[Tensor], list[tuple[Tensor, ...]]]:
        """For a tile and the first layers: their inputs, their terms, and what LayerNorm's gradient needs."""
        x0 = self.x0[rows]
        inputs, terms, normed = [x0], [], []
        for index in range(depth):
            terms.append(
                torch.mm(self.projections[index, rows], self.ups[index], out=self.terms[index][: len(x0)])
            )
            if self.layer_norm or index + 1 < depth:
                x = self.kernels.gate(
                    x0, terms[index], self.biases[index], inputs[index], out=self.sums[index][: len(x0)]
                )
                if self.layer_norm:
                    y, *moments = self.normalise(index, x)
                    normed.append((x, *moments))
                inputs.append(y if self.layer_norm else x)
        return inputs, terms, normed

    def layer_norm_backward(
        self, index: int, grad: Tensor, normed: tuple[Tensor, ...], count: bool
    ) -> Tensor:
        """The gradient before LayerNorm. With `count`, its weights' gradients are added up too."""
        layer = self.layers[index]
        x, mean, inverse = normed
        gain, bias = layer.out_gain.to(x.dtype), layer.out_bias.to(x.dtype)
        grad, grad_gain, grad_bias = torch.ops.aten.native_layer_norm_backward(
            grad, x, x.shape[1:], mean, inverse, gain, bias, [True, count, count]
        )
        if count:
            self.grads[index].out_gain.add_(grad_gain)
            self.grads[index].out_bias.add_(grad_bias)
        return grad

    def term_backward(self, index: int, rows: slice, grad_term: Tensor, grad_bias: Tensor) -> None:
        """Pass a tile's gradient through term = projection·up + bias."""
        self.grads[index].bias.add_(grad_bias)
        _add_product(self.grads[index].up, self.projections[index, rows].T, grad_term)
        torch.mm(grad_term, self.ups[index].T, out=self.grad_projections[index, rows])

    def tile_backward(self, rows: slice, grad: Tensor, grad_x0: Tensor) -> None:
        """Take one tile down through every layer."""
        inputs, terms, normed = self.replay(rows, self.depth)
        for index in reversed(range(self.depth)):
            if self.layer_norm:
                grad = self.layer_norm_backward(index, grad, normed[index], count=True)
            # The first layer's input is x0 itself, so there the residual adds one to the gate.
            bias = self.biases[index] if index else self.biases[0] + 1
            grad_bias = self.kernels.gate_backward(
                grad, inputs[0], terms[index], bias, grad_x0, add=index + 1 < self.depth
            )
            if not self.batch_norm:
                self.term_backward(index, rows, terms[index], grad_bias)
            grad_projection, down = self.grad_projections[index, rows], self.downs[index]
            _add_product(self.grads[index].down, inputs[index].T, grad_projection)
            if index == 0:
                grad_x0.addmm_(grad_projection, down.T)
            elif index + 1 == self.depth:  # the caller's gradient must not be written to
                grad = torch.addmm(grad, grad_projection, down.T, out=terms[index])
            else:
                grad.addmm_(grad_projection, down.T)

    def batch_norm_backward(self, grad: Tensor) -> None:
        """Find the projections' gradients ahead of the tiles, since BatchNorm ties all rows together."""
        for index, layer in enumerate(self.layers):
            if layer.gain is not None:
                self.fold_batch_norm(index)
        for index in reversed(range(self.depth)):
            for rows in self.tiles():
                part = grad[rows]
                if index + 1 < self.depth:
                    part.addmm_(self.grad_projections[index + 1, rows], self.downs[index + 1].T)
                if self.layer_norm:
                    normed = self.replay(rows, index + 1)[2][index]
                    part.copy_(self.layer_norm_backward(index, part, normed, count=False))
                grad_term = torch.mul(part, self.x0[rows], out=self.terms[0][: len(part)])
                self.term_backward(index, rows, grad_term, grad_term.sum(dim=0, dtype=self.biases[0].dtype))
            if self.layers[index].gain is not None:
                self.unfold_gradients(index)
