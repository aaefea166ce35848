"""The kinds of block that networks are made of. Each holds its sizes, and names its weights."""

from dataclasses import dataclass
from typing import NamedTuple

from lowcross.schema.layout import KNOTS, RowLayout

Shapes = dict[str, tuple[int, ...]]  # the shape of each weight, by its name in the model folder


def _vectors(prefix: str, width: int, *names: str) -> Shapes:
    return {f"{prefix}.{name}": (width,) for name in names}


class Attended(NamedTuple):
    """A list that is pooled by attention, and the candidate that its values are likened to."""

    slots: slice  # among the ids
    columns: slice  # in x0
    candidate_slot: int
    candidate_columns: slice


@dataclass(frozen=True)
class EmbeddingSpec:
    """(ids, values) -> x0, as `RowLayout` describes them."""

    layout: RowLayout
    size: int
    curve_scale: float
    whitened: int  # how many numbers are decorrelated
    attended: tuple[Attended, ...]

    def shapes(self, prefix: str) -> Shapes:
        shapes: Shapes = {
            f"{prefix}.table": (self.layout.table_rows, self.size),
            f"{prefix}.steps": (len(self.layout.curves), KNOTS, self.size),
        }
        if self.whitened:
            shapes[f"{prefix}.whitening"] = (self.whitened, self.whitened)
        if self.attended:
            shapes[f"{prefix}.attention"] = (len(self.attended), 1 + self.size)
        return shapes


@dataclass(frozen=True)
class BatchNormSpec:
    """x -> BatchNorm(x)"""

    width: int
    affine: bool = True

    def shapes(self, prefix: str) -> Shapes:
        learned = ("weight", "bias") if self.affine else ()
        vectors = _vectors(prefix, self.width, *learned, "running_mean", "running_var")
        return vectors | {f"{prefix}.num_batches_tracked": ()}


@dataclass(frozen=True)
class CrossSpec:
    """A stack of DCN-V2 cross layers. The attributes are the arguments of `lowcross.nn.CrossNet`."""

    width: int
    layers: int
    rank: int | None
    norm: str | None
    batch_norm_after: bool = False
    dropout: float = 0.0
    init_scale: float = 1.0

    @property
    def batch_norm(self) -> bool:
        return self.norm in ("batch", "both")

    @property
    def layer_norm(self) -> bool:
        return self.norm in ("layer", "both")

    def shapes(self, prefix: str) -> Shapes:
        width, rank, shapes = self.width, self.rank, Shapes()
        for layer in (f"{prefix}.layers.{index}" for index in range(self.layers)):
            factors = {"down": (width, rank), "up": (rank, width)} if rank else {"weight": (width, width)}
            shapes |= {f"{layer}.{name}": shape for name, shape in factors.items()}
            shapes |= _vectors(layer, width, "bias")
            if self.batch_norm:
                shapes |= BatchNormSpec(width).shapes(f"{layer}.batch_norm")
            if self.layer_norm:
                shapes |= _vectors(f"{layer}.layer_norm", width, "weight", "bias")
        return shapes


@dataclass(frozen=True)
class VectorCrossSpec:
    """A stack of the cross layers of 2017, each with one vector of weights."""

    width: int
    layers: int
    init_scale: float

    def shapes(self, prefix: str) -> Shapes:
        return {f"{prefix}.{name}": (self.layers, self.width) for name in ("weight", "bias")}


@dataclass(frozen=True)
class TowerSpec:
    """Linear layers with ReLU. Any BatchNorm stands between a layer's product and its bias."""

    width: int
    sizes: tuple[int, ...]
    dropout: float
    batch_norm: bool

    @property
    def dropouts(self) -> list[float]:
        """The chance of dropout after each layer."""
        return [self.dropout] * (len(self.sizes) - 1) + [0.0]

    def shapes(self, prefix: str) -> Shapes:
        shapes = Shapes()
        for index, (inputs, size) in enumerate(zip((self.width, *self.sizes), self.sizes, strict=False)):
            layer = f"{prefix}.layers.{index}"
            shapes |= {f"{layer}.weight": (size, inputs), f"{layer}.bias": (size,)}
            if self.batch_norm:
                shapes |= BatchNormSpec(size, affine=False).shapes(f"{prefix}.norms.{index}")
        return shapes


@dataclass(frozen=True)
class HeadSpec:
    """Inputs of these widths -> logits, by one linear layer. Each input meets its own part of the weight."""

    widths: tuple[int, ...]
    outputs: int

    def shapes(self, prefix: str) -> Shapes:
        return {f"{prefix}.weight": (self.outputs, sum(self.widths)), f"{prefix}.bias": (self.outputs,)}


@dataclass(frozen=True)
class PairwiseSpec:
    """(logits, x0) -> logits, plus a factorisation machine's sum of products of x0's embeddings."""

    layout: RowLayout
    size: int
    outputs: int

    def shapes(self, prefix: str) -> Shapes:
        return {prefix: (self.outputs,)}


@dataclass(frozen=True)
class PositionSpec:
    """(logits, positions) -> logits, plus a term for the position at which each training row was shown."""

    positions: int
    outputs: int

    def shapes(self, prefix: str) -> Shapes:
        return {prefix: (self.positions, self.outputs)}


Layers = CrossSpec | VectorCrossSpec | TowerSpec
Block = EmbeddingSpec | BatchNormSpec | Layers | HeadSpec | PairwiseSpec | PositionSpec
