"""Describes a network without its weights. Training, scoring and export all follow its operations."""

import math
from numbers import Integral
from typing import Literal

from lowcross.errors import InputError
from lowcross.network.blocks import (
    Attended,
    BatchNormSpec,
    Block,
    CrossSpec,
    EmbeddingSpec,
    HeadSpec,
    Layers,
    PairwiseSpec,
    PositionSpec,
    Shapes,
    TowerSpec,
    VectorCrossSpec,
)
from lowcross.network.operations import Operation
from lowcross.schema.layout import RowLayout
from lowcross.schema.settings import ResolvedSettings

CROSS_MODELS = ("lowrank", "full", "vector")
TABLE, CURVES = "embeddings.table", "embeddings.steps"
ATTENTION, WHITENING = "embeddings.attention", "embeddings.whitening"
POSITION, POSITION_SCALE = "position", 10.0  # The factor lets those terms learn before other weights can.
NORM_EPSILON = 1e-5  # PyTorch's default, with which the norms are trained

Rank = int | Literal["auto", "sqrt"] | None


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


class NetworkSpec:
    """The embeddings make x0, each branch passes it through its blocks, and one head reads all branches.

    Attributes:
        operations: That wiring as a list, which is all that a backend knows of it.
    """

    def __init__(
        self, settings: ResolvedSettings, layout: RowLayout, outputs: int = 1, positions: int = 0
    ) -> None:
        self.layout, self.outputs = layout, outputs
        self.positions = positions  # how many codes --position has
        self.embedding_size = size = 1 if settings.model == "lr" else settings.embedding_size
        self.width = layout.width(size)
        whitened = len(layout.scaled) if settings.whiten else 0
        attended = _attended(settings.attend, layout, size)
        self.embeddings = EmbeddingSpec(layout, size, settings.curve_scale, whitened, attended)
        self.branches = _branches(settings, self.width)
        self.operations: list[Operation] = []

        x0 = self._add("embeddings", self.embeddings, "ids", "values")
        if settings.input_norm:
            x0 = self._add("input_norm", BatchNormSpec(self.width), x0)
        ends, widths = zip(*(self._add_branch(name, x0) for name in self.branches), strict=True)
        logits = self._add("head", HeadSpec(widths, outputs), *ends)
        if settings.model in ("fm", "deepfm"):
            logits = self._add("pairwise", PairwiseSpec(layout, size, outputs), logits, x0)
        if positions:
            self._add(POSITION, PositionSpec(positions, outputs), logits, "positions")

    def _add(self, name: str, block: Block, *inputs: str) -> str:
        self.operations.append(Operation(name, block, inputs))
        return name

    def _add_branch(self, branch: str, x: str) -> tuple[str, int]:
        """Returns the name and the width of the branch's output."""
        blocks, width = self.branches[branch], self.width
        for index, block in enumerate(blocks):
            x = self._add(f"branches.{branch}" + (f".{index}" if len(blocks) > 1 else ""), block, x)
            width = block.sizes[-1] if isinstance(block, TowerSpec) else width
        return x, width

    def cross_stack(self) -> tuple[str, CrossSpec | VectorCrossSpec] | tuple[None, None]:
        """The cross stack with its prefix, if there is one."""
        for name, block, _ in self.operations:
            if isinstance(block, CrossSpec | VectorCrossSpec):
                return name, block
        return None, None

    def shapes(self) -> Shapes:
        """Every array that a trained model stores. A checkpoint holds the learned ones in this order."""
        ordered = sorted(self.operations, key=lambda operation: operation.name != POSITION)
        return {key: shape for name, block, _ in ordered for key, shape in block.shapes(name).items()}

    def learned_shapes(self) -> Shapes:
        """The arrays that gradients move."""
        fixed = ("running_mean", "running_var", "num_batches_tracked", "whitening", "pairwise")
        return {name: shape for name, shape in self.shapes().items() if not name.endswith(fixed)}

    def count_parameters(self) -> tuple[int, int]:
        """How many weights are learned in all, and how many of those are embeddings."""
        sizes = {name: math.prod(shape) for name, shape in self.learned_shapes().items()}
        return sum(sizes.values()), sizes[TABLE] + sizes[CURVES]


def _attended(pairs: tuple[str, ...], layout: RowLayout, size: int) -> tuple[Attended, ...]:
    """Where the fields of each `list=candidate` lie, if the layout has both."""
    fields, attended = {item.name: item for item in layout.embedded}, []
    for names in (pair.split("=") for pair in pairs):
        if fields.keys() >= set(names):
            slots, candidate_slots = (layout.slots(fields[name]) for name in names)
            ends = [layout.x0_columns(fields[name], size)[-1] + 1 for name in names]
            columns, candidate_columns = (slice(end - size, end) for end in ends)
            attended.append(
                Attended(slice(slots.start, slots.stop), columns, candidate_slots[0], candidate_columns)
            )
    return tuple(attended)


def _branches(settings: ResolvedSettings, width: int) -> dict[str, tuple[Layers, ...]]:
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


def _cross(settings: ResolvedSettings, width: int) -> Layers:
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
