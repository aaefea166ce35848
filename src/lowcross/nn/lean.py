"""The lean cross stack: for the backward pass it keeps x0 and each layer's code, h = x·down.

A layer's term is h·up + bias, so the wide tensors of all layers can be replayed from x0 and the codes.
Both passes work through the batch in tiles of rows, and only a tile is ever replayed.
BatchNorm needs nothing wide either: the term's statistics follow from those of the codes.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from lowcross.kernels.cross import FusedStack, fusable
from lowcross.kernels.dense import gate, gate_backward
from lowcross.nn.norm import BatchNorm

# What the replayed tensors of a tile may take. A GPU needs large tiles to be kept busy.
CPU_TILE_BYTES = 24 << 20
GPU_TILE_BYTES = 256 << 20


class LayerWeights(NamedTuple):
    """One layer, as `lean_cross` takes it."""

    down: Tensor
    up: Tensor
    bias: Tensor
    batch_norm: BatchNorm | None
    layer_norm: nn.LayerNorm | None


class _Layer(NamedTuple):
    """One layer's tensors, or their gradients. `gain` is BatchNorm's weight; with it `bias` is its bias."""

    down: Any
    up: Any
    bias: Any
    gain: Any = None
    out_gain: Any = None  # LayerNorm's weight
    out_bias: Any = None


def lean_cross(x0: Tensor, weights: Sequence[LayerWeights]) -> Tensor:
    """Run the layers on x0, (rows, width). Under autocast the whole stack runs in the lower precision."""
    device = x0.device.type
    autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if autocast:
        dtype = x0.dtype if x0.dtype == torch.float64 else torch.get_autocast_dtype(device)
        with torch.autocast(device, enabled=False):
            return lean_cross(x0.to(dtype), weights).to(x0.dtype)
    tensors: list[Tensor | None] = []
    for down, up, bias, batch_norm, layer_norm in weights:
        gain = None
        if batch_norm and batch_norm.uses_batch(len(x0)):
            # The batch's mean cancels the layer's own bias, whose gradient is therefore zero.
            gain, bias = batch_norm.weight, batch_norm.bias + 0 * bias
        elif batch_norm:
            assert batch_norm.running_mean is not None
            scale = batch_norm.scale()
            up, bias = up * scale, (bias - batch_norm.running_mean) * scale + batch_norm.bias
        tensors += _Layer(down, up, bias, gain, *(layer_norm.weight, layer_norm.bias) if layer_norm else ())
    normed = any(layer.batch_norm or layer.layer_norm for layer in weights)
    fused = not normed and fusable(x0, len(weights), weights[0].down.shape[1])
    return _LeanCross.apply(x0.contiguous(), weights, fused, *tensors)


class _LeanCross(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x0: Tensor, weights: Sequence[LayerWeights], fused: bool, *tensors: Any) -> Tensor:
        layers = _layers(x0, tensors)
        ctx.weights, ctx.fused = weights, FusedStack([layer[:3] for layer in layers]) if fused else None
        out, codes = ctx.fused.forward(x0) if fused else _Stack(x0, weights, layers).forward()
        ctx.save_for_backward(x0, codes, *tensors)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x0, codes, *tensors = ctx.saved_tensors
        if torch.is_grad_enabled():  # a second derivative is wanted: let autograd record the first
            inputs: list[Any] = [x0, None, None, *tensors]
            out = _Stack(x0, ctx.weights, _layers(x0, tensors)).differentiable()
            wanted = [item for item, needed in zip(inputs, ctx.needs_input_grad, strict=True) if needed]
            found = iter(torch.autograd.grad(out, wanted, grad, create_graph=True))
            return tuple(next(found) if needed else None for needed in ctx.needs_input_grad)
        if ctx.fused:
            grad_x0, grads = ctx.fused.backward(x0, codes, grad)
        else:
            with torch.autocast("cuda" if x0.is_cuda else "cpu", enabled=False):
                grad_x0, grads = _Stack(x0, ctx.weights, _layers(x0, tensors), codes).backward(grad)
        return grad_x0, None, None, *(item for layer in grads for item in _Layer(*layer))


def _layers(x0: Tensor, tensors: Sequence[Tensor | None]) -> list[_Layer]:
    """Group the flat arguments of `_LeanCross` by layer, in float32 at least."""
    exact, size = torch.promote_types(x0.dtype, torch.float32), len(_Layer._fields)
    tensors = [None if item is None else item.to(exact).contiguous() for item in tensors]
    return [_Layer(*tensors[start : start + size]) for start in range(0, len(tensors), size)]


def _fold(code: Tensor, up: Tensor, gain: Tensor, bias: Tensor, eps: float) -> tuple[Tensor, ...]:
    """BatchNorm(code·up) as code·up' + bias'. Returns up', bias', and the batch's mean and variance."""
    code = code.to(up.dtype)
    centre = code.mean(dim=0)
    covariance = (code - centre).T @ (code - centre) / len(code)  # (rank, rank)
    mean, variance = centre @ up, ((covariance @ up) * up).sum(dim=0).clamp(min=0)
    scale = gain * torch.rsqrt(variance + eps)
    return up * scale, bias - mean * scale, mean, variance


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """total += left·right, where the total may be more precise than the factors."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total += left @ right


class _Stack:
    """The state of one pass. Factors are in x0's dtype; biases, norms and sums are at least float32."""

    def __init__(
        self, x0: Tensor, modules: Sequence[LayerWeights], layers: list[_Layer], codes: Tensor | None = None
    ) -> None:
        self.x0, self.modules, self.layers, self.depth = x0, modules, layers, len(layers)
        rank = self.layers[0].down.shape[1]
        self.codes = x0.new_empty(self.depth, len(x0), rank) if codes is None else codes
        self.downs = [layer.down.to(x0.dtype) for layer in self.layers]
        self.ups = [layer.up.to(x0.dtype) for layer in self.layers]
        self.biases = [layer.bias for layer in self.layers]
        self.batch_norm = any(layer.gain is not None for layer in self.layers)
        self.layer_norm = self.layers[0].out_gain is not None
        row_bytes = ((3 if self.layer_norm else 2) * self.depth + 1) * x0.shape[1] * x0.element_size()
        most = max(32, (CPU_TILE_BYTES if x0.is_cpu else GPU_TILE_BYTES) // row_bytes)
        self.tile = -(-len(x0) // -(-len(x0) // most))  # equal tiles

    def tiles(self) -> Iterator[slice]:
        return (slice(start, start + self.tile) for start in range(0, len(self.x0), self.tile))

    def scratch(self) -> Tensor:
        return self.x0.new_empty(self.tile, self.x0.shape[1])

    def folded(self, index: int, code: Tensor, layer: _Layer) -> tuple[Tensor, ...]:
        norm = self.modules[index].batch_norm
        assert norm is not None
        return _fold(code, layer.up, layer.gain, layer.bias, norm.eps)

    def fold_batch_norm(self, index: int) -> tuple[Tensor, Tensor]:
        """Put BatchNorm into the layer's factor and bias. Returns the term's mean and variance."""
        up, self.biases[index], mean, variance = self.folded(index, self.codes[index], self.layers[index])
        self.ups[index] = up.to(self.x0.dtype)
        return mean, variance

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
            code = x @ self.downs[index]
            up, bias = (layer.up, layer.bias) if layer.gain is None else self.folded(index, code, layer)[:2]
            x = self.x0 * (code @ up.to(x.dtype) + bias.to(x.dtype)) + x
            x = self.normalise(index, x)[0] if self.layer_norm else x
        return x

    def forward(self) -> tuple[Tensor, Tensor]:
        """The output, and the codes that the backward pass needs."""
        x0, out, scratch = self.x0, torch.empty_like(self.x0), self.scratch()
        torch.mm(x0, self.downs[0], out=self.codes[0])
        for index, layer in enumerate(self.layers):
            if layer.gain is not None:
                self.track(self.modules[index], *self.fold_batch_norm(index))
            for rows in self.tiles():
                x = out[rows]
                term = torch.mm(self.codes[index, rows], self.ups[index], out=scratch[: len(x)])
                gate(x0[rows], term, self.biases[index], x if index else x0[rows], out=x)
                if self.layer_norm:
                    x.copy_(self.normalise(index, x)[0])
                if index + 1 < self.depth:  # the next code, while the tile is still in cache
                    torch.mm(x, self.downs[index + 1], out=self.codes[index + 1, rows])
        return out, self.codes

    def track(self, module: LayerWeights, mean: Tensor, variance: Tensor) -> None:
        """Update BatchNorm's running statistics as its own forward pass would."""
        norm: Any = module.batch_norm
        norm.num_batches_tracked += 1
        momentum = 1 / float(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        unbiased = variance * len(self.x0) / (len(self.x0) - 1)
        norm.running_mean.lerp_((mean + module.bias).to(norm.running_mean.dtype), momentum)
        norm.running_var.lerp_(unbiased.to(norm.running_var.dtype), momentum)

    def backward(self, grad: Tensor) -> tuple[Tensor, list[_Layer]]:
        self.grads = [
            _Layer(*(None if item is None else torch.zeros_like(item) for item in layer))
            for layer in self.layers
        ]
        self.grad_codes = torch.empty_like(self.codes)
        self.terms = [self.scratch() for _ in self.layers]
        self.sums = [self.scratch() for _ in self.layers]
        grad_x0 = torch.empty_like(self.x0)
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
            terms.append(torch.mm(self.codes[index, rows], self.ups[index], out=self.terms[index][: len(x0)]))
            if self.layer_norm or index + 1 < depth:
                x = gate(x0, terms[index], self.biases[index], inputs[index], out=self.sums[index][: len(x0)])
                if self.layer_norm:
                    y, *moments = self.normalise(index, x)
                    normed.append((x, *moments))
                inputs.append(y if self.layer_norm else x)
        return inputs, terms, normed

    def layer_norm_backward(
        self, index: int, grad: Tensor, normed: tuple[Tensor, ...], count: bool
    ) -> Tensor:
        """The gradient before LayerNorm. With `count`, its weights' gradients are added up too."""
        layer, (x, mean, inverse) = self.layers[index], normed
        gain, bias = layer.out_gain.to(x.dtype), layer.out_bias.to(x.dtype)
        grad, grad_gain, grad_bias = torch.ops.aten.native_layer_norm_backward(
            grad, x, x.shape[1:], mean, inverse, gain, bias, [True, count, count]
        )
        if count:
            self.grads[index].out_gain.add_(grad_gain)
            self.grads[index].out_bias.add_(grad_bias)
        return grad

    def term_backward(self, index: int, rows: slice, grad_term: Tensor, grad_bias: Tensor) -> None:
        """Pass a tile's gradient through term = code·up + bias."""
        self.grads[index].bias.add_(grad_bias)
        _add_product(self.grads[index].up, self.codes[index, rows].T, grad_term)
        torch.mm(grad_term, self.ups[index].T, out=self.grad_codes[index, rows])

    def tile_backward(self, rows: slice, grad: Tensor, grad_x0: Tensor) -> None:
        """Take one tile down through every layer."""
        inputs, terms, normed = self.replay(rows, self.depth)
        for index in reversed(range(self.depth)):
            if self.layer_norm:
                grad = self.layer_norm_backward(index, grad, normed[index], count=True)
            # The first layer's input is x0 itself, so there the residual adds one to the gate.
            bias = self.biases[index] if index else self.biases[0] + 1
            grad_bias = gate_backward(
                grad, inputs[0], terms[index], bias, grad_x0, add=index + 1 < self.depth
            )
            if not self.batch_norm:
                self.term_backward(index, rows, terms[index], grad_bias)
            grad_code, down = self.grad_codes[index, rows], self.downs[index]
            _add_product(self.grads[index].down, inputs[index].T, grad_code)
            if index == 0:
                grad_x0.addmm_(grad_code, down.T)
            elif index + 1 == self.depth:  # the caller's gradient must not be written to
                grad = torch.addmm(grad, grad_code, down.T, out=terms[index])
            else:
                grad.addmm_(grad_code, down.T)

    def batch_norm_backward(self, grad: Tensor) -> None:
        """Find the codes' gradients ahead of the tiles, layer by layer: BatchNorm ties all rows together."""
        for index, layer in enumerate(self.layers):
            if layer.gain is not None:
                self.fold_batch_norm(index)
        for index in reversed(range(self.depth)):
            for rows in self.tiles():
                part = grad[rows]
                if index + 1 < self.depth:
                    part.addmm_(self.grad_codes[index + 1, rows], self.downs[index + 1].T)
                if self.layer_norm:
                    normed = self.replay(rows, index + 1)[2][index]
                    part.copy_(self.layer_norm_backward(index, part, normed, count=False))
                grad_term = torch.mul(part, self.x0[rows], out=self.terms[0][: len(part)])
                self.term_backward(index, rows, grad_term, grad_term.sum(dim=0, dtype=self.biases[0].dtype))
            if self.layers[index].gain is not None:
                self.unfold_gradients(index)

    def unfold_gradients(self, index: int) -> None:
        """Turn the gradients of the folded factor and bias into those of what they were folded from."""
        layer, grads = self.layers[index], self.grads[index]
        sources = (self.codes[index], layer.up, layer.gain)
        code, up, gain = (item.detach().requires_grad_() for item in sources)
        with torch.enable_grad():
            folded = self.folded(index, code, layer._replace(up=up, gain=gain))[:2]
        grad_code, grad_up, grad_gain = torch.autograd.grad(folded, (code, up, gain), (grads.up, grads.bias))
        self.grad_codes[index] += grad_code
        self.grads[index] = grads._replace(up=grad_up, gain=grad_gain)
