"""Describes a network without its weights. Training, scoring and export are all built from this."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from lowcross.errors import InputError
from lowcross.schema.layout import KNOTS, RowLayout
from lowcross.schema.settings import ResolvedSettings

CROSS_MODELS = ("lowrank", "full", "vector")
TABLE, CURVES = "embeddings.table", "embeddings.steps"
ATTENTION, WHITENING = "embeddings.attention", "embeddings.whitening"
POSITION, POSITION_SCALE = "position", 10.0  # The factor lets those terms learn before other weights can.
NORM_EPSILON = 1e-5  # PyTorch's default, with which the norms are trained
LIKENESS_EPSILON = 1e-3  # is added to an embedding's squared length, before a cosine is taken

Rank = int | Literal["auto", "sqrt"] | None
Shapes = dict[str, tuple[int, ...]]  # the shape of each weight, by its name in the model folder


def choose_rank(rank: Rank, width: int) -> int | None:
    """Apply a rank rule to a width. None stands for full rank."""
    if rank == "auto":
        return 16 if width <= 1000 else 32 if width <= 5000 else 64
    if rank == "sqrt":
        return max(1, round(math.sqrt(width) / 2))
    if rank is None:
        return None
    if isinstance(rank, Integral) and int(rank) > 0:
        return int(rank)
    raise ValueError(f"rank must be a positive integer, 'auto', 'sqrt' or None, not {rank!r}")


def _vectors(prefix: str, width: int, *names: str) -> Shapes:
    return {f"{prefix}.{name}": (width,) for name in names}


def _batch_norm(prefix: str, width: int, *parameters: str) -> Shapes:
    statistics = _vectors(prefix, width, *parameters, "running_mean", "running_var")
    return statistics | {f"{prefix}.num_batches_tracked": ()}


@dataclass(frozen=True)
class CrossSpec:
    """A stack of DCN-V2 cross layers. The attributes are the arguments of `lowcross.nn.CrossNet`."""

    width: int
    layers: int
    rank: int | None
    norm: str | None
    batch_norm_after: bool
    dropout: float
    init_scale: float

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
                shapes |= _batch_norm(f"{layer}.batch_norm", width, "weight", "bias")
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
    """Linear layers with ReLU."""

    width: int
    sizes: tuple[int, ...]
    dropout: float
    batch_norm: bool

    def shapes(self, prefix: str) -> Shapes:
        shapes = Shapes()
        for index, (inputs, size) in enumerate(zip((self.width, *self.sizes), self.sizes, strict=False)):
            layer = f"{prefix}.layers.{index}"
            shapes |= {f"{layer}.weight": (size, inputs), f"{layer}.bias": (size,)}
            if self.batch_norm:
                shapes |= _batch_norm(f"{prefix}.norms.{index}", size)
        return shapes


Block = CrossSpec | VectorCrossSpec | TowerSpec


class NetworkSpec:
    """The embeddings make x0, each branch passes it through its blocks, and one head reads all branches."""

    def __init__(
        self, settings: ResolvedSettings, layout: RowLayout, outputs: int = 1, positions: int = 0
    ) -> None:
        self.outputs, self.positions = outputs, positions  # how many labels, and how many codes of --position
        self.layout, self.curve_scale, self.input_norm = layout, settings.curve_scale, settings.input_norm
        self.embedding_size = 1 if settings.model == "lr" else settings.embedding_size
        self.width = layout.width(self.embedding_size)
        self.whitened = len(layout.scaled) if settings.whiten else 0  # how many numbers are decorrelated
        self.pairwise = settings.model in ("fm", "deepfm")  # whether it adds a factorisation machine's term
        self.branches = _branches(settings, self.width)
        fields = {item.name: item for item in layout.embedded}
        pairs = (pair.split("=") for pair in settings.attend)
        # Each list that is weighed by attention, with the field that its values are likened to.
        self.attended = [(fields[a], fields[b]) for a, b in pairs if a in fields and b in fields]

    def blocks(self, branch: str) -> Iterator[tuple[str, Block]]:
        """The blocks of a branch in order, each with the prefix of its weights' names."""
        blocks = self.branches[branch]
        for index, block in enumerate(blocks):
            yield f"branches.{branch}" + (f".{index}" if len(blocks) > 1 else ""), block

    def output_width(self, branch: str) -> int:
        """How many values the head reads from a branch."""
        towers = [block for block in self.branches[branch] if isinstance(block, TowerSpec)]
        return towers[-1].sizes[-1] if towers else self.width

    def cross_stack(self) -> tuple[str, CrossSpec | VectorCrossSpec] | tuple[None, None]:
        """The cross stack with its prefix, if there is one."""
        blocks = (pair for branch in self.branches for pair in self.blocks(branch))
        return next(((name, b) for name, b in blocks if not isinstance(b, TowerSpec)), (None, None))

    def shapes(self) -> Shapes:
        """Every array that a trained model stores. A checkpoint holds the learned ones in this order."""
        shapes: Shapes = {POSITION: (self.positions, self.outputs)} if self.positions else {}
        shapes[TABLE] = (self.layout.table_rows, self.embedding_size)
        shapes[CURVES] = (len(self.layout.curves), KNOTS, self.embedding_size)
        if self.whitened:
            shapes[WHITENING] = (self.whitened, self.whitened)
        if self.attended:
            shapes[ATTENTION] = (len(self.attended), 1 + self.embedding_size)
        if self.pairwise:
            shapes["pairwise"] = (self.outputs,)
        if self.input_norm:
            shapes |= _batch_norm("input_norm", self.width, "weight", "bias")
        for branch in self.branches:
            for prefix, block in self.blocks(branch):
                shapes |= block.shapes(prefix)
        inputs = sum(map(self.output_width, self.branches))
        return shapes | {"head.weight": (self.outputs, inputs), "head.bias": (self.outputs,)}

    def learned_shapes(self) -> Shapes:
        """The arrays that gradients move."""
        fixed = ("running_mean", "running_var", "num_batches_tracked", "whitening", "pairwise")
        return {name: shape for name, shape in self.shapes().items() if not name.endswith(fixed)}

    def count_parameters(self) -> tuple[int, int]:
        """How many weights are learned in all, and how many of those are embeddings."""
        sizes = {name: math.prod(shape) for name, shape in self.learned_shapes().items()}
        return sum(sizes.values()), sizes[TABLE] + sizes[CURVES]


def _branches(settings: ResolvedSettings, width: int) -> dict[str, tuple[Block, ...]]:
    tower = TowerSpec(width, settings.tower, settings.dropout, settings.tower_norm)
    if settings.model in ("lr", "fm"):
        return {"linear": ()}
    if settings.model in CROSS_MODELS and (settings.arrangement == "cross-only" or not settings.tower):
        return {"cross": (_cross(settings, width),)}
    if not settings.tower:
        raise InputError(f"--model {settings.model} needs a --tower, such as 256,128.")
    if settings.model == "mlp":
        return {"tower": (tower,)}
    if settings.model == "deepfm":
        return {"linear": (), "tower": (tower,)}
    if settings.arrangement == "cross-first":
        return {"stack": (_cross(settings, width), tower)}
    if settings.arrangement == "tower-first":
        return {"stack": (tower, _cross(settings, settings.tower[-1]))}
    return {"cross": (_cross(settings, width),), "tower": (tower,)}


def _cross(settings: ResolvedSettings, width: int) -> Block:
    if settings.model == "vector":
        return VectorCrossSpec(width, settings.cross_layers, settings.init_scale)
    return CrossSpec(
        width,
        settings.cross_layers,
        choose_rank(None if settings.model == "full" or settings.rank == "full" else settings.rank, width),
        None if settings.norm == "none" else settings.norm,
        settings.batch_norm_after,
        settings.cross_dropout,
        settings.init_scale,
    )
