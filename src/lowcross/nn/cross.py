"""The cross layers, written as their formulas. `lowcross.nn.lean` holds the fast path."""

import copy
import math
from collections.abc import Mapping
from typing import Any, Literal

import torch
from torch import Tensor, nn

from lowcross.network.spec import Rank, choose_rank
from lowcross.nn.layouts import as_crossnet
from lowcross.nn.lean import lean_cross
from lowcross.nn.norm import BatchNorm
from lowcross.nn.stack import LayerWeights
from lowcross.nn.tracing import being_traced, has_hooks


class CrossLayer(nn.Module):
    """x' = x0 * (x·down·up + bias) + x, with one (width, width) `weight` for the two at full rank."""

    def __init__(
        self,
        width: int,
        rank: int | None,
        norm: str | None,
        norm_after: bool,
        dropout: float,
        scale: float,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()

        def empty(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.low_rank, self.init_scale = rank is not None, scale
        if rank is None:
            self.weight = empty(width, width)
        else:
            self.down, self.up = empty(width, rank), empty(rank, width)
        self.bias = empty(width)
        self.batch_norm = BatchNorm(width, device=device, dtype=dtype) if norm in ("batch", "both") else None
        self.layer_norm = (
            nn.LayerNorm(width, device=device, dtype=dtype) if norm in ("layer", "both") else None
        )
        self.norm_after = norm_after and self.batch_norm is not None
        self.dropout = nn.Dropout(dropout)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draw Xavier-normal weights, and start the bias and the norms afresh."""
        for matrix in (self.down, self.up) if self.low_rank else (self.weight,):
            nn.init.normal_(matrix, std=self.init_scale * math.sqrt(2 / sum(matrix.shape)))
        nn.init.zeros_(self.bias)
        for norm in (self.batch_norm, self.layer_norm):
            if norm:
                norm.reset_parameters()

    def forward(self, x0: Tensor, x: Tensor) -> Tensor:
        term = x @ self.down @ self.up if self.low_rank else x @ self.weight
        term = term + self.bias.to(term.dtype)  # under autocast, the bias must not widen it again
        if self.batch_norm and not self.norm_after:
            term = self.batch_norm(term)
        x = x0 * self.dropout(term) + x
        if self.batch_norm and self.norm_after:
            x = self.batch_norm(x)
        return self.layer_norm(x) if self.layer_norm else x

    def has_lean_path(self) -> bool:
        """Whether `lean_cross` computes this layer. It knows only the layer's own norms, and runs no hook."""
        dropping = self.dropout.training and self.dropout.p > 0
        known_norm = self.batch_norm is None or type(self.batch_norm) is BatchNorm
        plain = known_norm and not self.norm_after and not dropping
        return self.low_rank and plain and not has_hooks(self)

    def lean_weights(self) -> LayerWeights:
        """The parameters, in the form that `lean_cross` takes."""
        return LayerWeights(self.down, self.up, self.bias, self.batch_norm, self.layer_norm)


class CrossNet(nn.Module):
    """A stack of DCN-V2 cross layers, (..., width) -> (..., width).

    Each layer computes `x' = x0 * (x·down·up + bias) + x`, where x0 is the stack's input,
    `down` is (width, rank) and `up` is (rank, width).

    Args:
        width: The size of the last dimension.
        layers: How many layers. Each raises the degree of the crosses by one.
        rank: A number; "auto" for 16, 32 or 64 by width; "sqrt" for half the root of the width;
            or None for one full (width, width) matrix.
        norm: None; "batch" for BatchNorm on the term in brackets; "layer" for LayerNorm on each layer's
            output; or "both".
        batch_norm_after: Move BatchNorm from the term to the sum.
        dropout: The chance of dropping an element of the term.
        init_scale: A factor on the Xavier-normal initial weights.
        lean: Keep only x0 and the rank-wide projections for the backward pass, wherever the other arguments
            allow it. False always runs `CrossLayer.forward`, which gives the same values and gradients.
        device: Where the weights are made. After "meta", call `to_empty` and `reset_parameters`.
        dtype: The weights' type.
    """

    def __init__(
        self,
        width: int,
        layers: int = 3,
        rank: Rank = 32,
        norm: Literal["batch", "layer", "both"] | None = None,
        *,
        batch_norm_after: bool = False,
        dropout: float = 0.0,
        init_scale: float = 1.0,
        lean: bool = True,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if width < 1 or layers < 1:
            raise ValueError(f"width and layers must be at least 1, not {width} and {layers}")
        if norm not in (None, "batch", "layer", "both"):
            raise ValueError(f"norm must be None, 'batch', 'layer' or 'both', not {norm!r}")
        self.width, self.norm, self.lean = width, norm, lean
        self.rank = choose_rank(rank, width)
        self.layers = nn.ModuleList(
            CrossLayer(width, self.rank, norm, batch_norm_after, dropout, init_scale, device, dtype)
            for _ in range(layers)
        )

    def reset_parameters(self) -> None:
        """Give every layer the weights and statistics of a new stack, in place."""
        for layer in self.modules():
            if isinstance(layer, CrossLayer):
                layer.reset_parameters()

    def forward(self, x: Tensor) -> Tensor:
        symbolic = isinstance(x, torch.fx.Proxy)
        if not symbolic and x.shape[-1:] != (self.width,):
            raise ValueError(f"expected a last dimension of {self.width}, got shape {tuple(x.shape)}")
        layers: list[CrossLayer] = list(self.layers)  # type: ignore[arg-type]
        x0 = out = x.reshape(-1, self.width)
        lean = self.lean and not symbolic and not being_traced()
        if lean and len(x0) and all(layer.has_lean_path() for layer in layers):
            return lean_cross(x0, [layer.lean_weights() for layer in layers]).reshape(x.shape)
        for layer in layers:
            out = layer(x0, out)
        return out.reshape(x.shape)

    @classmethod
    def from_state_dict(cls, state: Mapping[str, Tensor]) -> "CrossNet":
        """A stack with a copy of another's weights, and so its outputs, on their device and in their dtype.

        It reads TorchRec's `LowRankCrossNet` and `CrossNet`, FuxiCTR's `CrossNetV2`, DeepCTR-Torch's
        `CrossNet` in matrix form, and its own state dict, for which BatchNorm is taken to be on the term.
        """
        state = as_crossnet(state)
        if "layers.0.bias" not in state:
            raise ValueError(f"the state dict has no first cross layer, only the keys {list(state)}")
        bias, down = state["layers.0.bias"], state.get("layers.0.down")
        norms = [name for name in ("batch", "layer") if f"layers.0.{name}_norm.weight" in state]
        norm: Any = "both" if len(norms) == 2 else next(iter(norms), None)
        layers = len({key.split(".")[1] for key in state})
        with torch.device("meta"):
            net = cls(len(bias), layers, None if down is None else down.shape[-1], norm)
        copies = {
            key: tensor.detach().clone(memory_format=torch.contiguous_format) for key, tensor in state.items()
        }
        try:
            net.load_state_dict(copies, assign=True)
        except RuntimeError as error:
            raise ValueError(f"these are not the weights of matrix cross layers: {error}") from None
        return net

    @torch.no_grad()
    def compress(self, rank: int) -> tuple["CrossNet", list[float]]:
        """A copy in which each layer's matrix is its best approximation of a lower rank, found by SVD.

        Also returns each layer's error: the Frobenius norm of what was cut off, over that of the matrix.
        """
        if not (isinstance(rank, int) and 1 <= rank <= self.width):
            raise ValueError(f"rank must be an integer from 1 to the width, {self.width}, not {rank!r}")
        net = copy.deepcopy(self)
        net.rank = rank
        errors = []
        layers: Any = net.layers
        for layer in layers:
            matrix = layer.down @ layer.up if layer.low_rank else layer.weight
            left, values, right = torch.linalg.svd(matrix.double())
            if not layer.low_rank:
                del layer.weight
            layer.low_rank = True
            root = values[:rank].sqrt()
            layer.down = nn.Parameter((left[:, :rank] * root).to(matrix.dtype).contiguous())
            layer.up = nn.Parameter((root[:, None] * right[:rank]).to(matrix.dtype).contiguous())
            errors.append(float(values[rank:].norm() / values.norm().clamp(min=1e-300)))
        return net, errors

    def extra_repr(self) -> str:
        return f"width={self.width}, rank={self.rank}, norm={self.norm!r}, lean={self.lean}"


class VectorCrossNet(nn.Module):
    """The cross stack of 2017, (rows, width) -> (rows, width): x' = x0 (x·w) + b + x, with w a vector."""

    def __init__(self, width: int, layers: int, init_scale: float = 1.0) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(layers, width))
        nn.init.normal_(self.weight, std=init_scale * math.sqrt(2 / (width + 1)))
        self.bias = nn.Parameter(torch.zeros(layers, width))

    def forward(self, x0: Tensor) -> Tensor:
        x = x0
        for weight, bias in zip(self.weight, self.bias, strict=True):
            x = x0 * (x @ weight)[:, None] + bias.to(x.dtype) + x
        return x
