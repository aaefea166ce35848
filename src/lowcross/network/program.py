"""Writes a network as the two programs that `jit.tile` runs, forwards and backwards.

Each method below adds a layer's forward instructions at once, and leaves a function that adds its backward
ones. Those are called in reverse order at the end, as autograd would call them on every step.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lowcross.arrays import Arrays
from lowcross.jit import tile as op
from lowcross.jit.product import LANES
from lowcross.jit.step import SQUARE, Network
from lowcross.jit.tile import SKEW, TILE
from lowcross.network.spec import CURVES, POSITION, POSITION_SCALE, CrossSpec, NetworkSpec, TowerSpec
from lowcross.schema.settings import BaseSettings

DROPOUT_SALT = 0x2545F491  # sets the masks of successive layers apart


def has_program(settings: BaseSettings[Any]) -> bool:
    """Whether the instructions suffice for this network. BatchNorm, for one, needs all rows at once."""
    batch_norm = settings.norm in ("batch", "both") or settings.input_norm or settings.tower_norm
    known = settings.model in ("lowrank", "full", "mlp", "lr")
    return known and not (batch_norm or settings.cross_dropout or settings.attend)


def _padded(size: int, unit: int = LANES) -> int:
    return -(-size // unit) * unit


@dataclass
class Tile:
    """TILE rows of activations, at a place in each worker's memory."""

    start: int
    width: int  # with its padding
    grad: "Tile | None" = None
    pairs: dict[int, "Tile"] = field(default_factory=dict)  # its copies in bfloat16


class Program:
    """A network's instructions, and the place of each of its dense weights.

    Attributes:
        places: For each weight, an array of its own shape that holds its elements' places in a flat array.
    """

    def __init__(self, spec: NetworkSpec, paired: bool, clip: float) -> None:
        self._shapes, self._paired = spec.shapes(), paired
        self.places: Arrays = {}
        self._lines: list[list[int]] = []
        self._backward: list[Callable[[], None]] = []
        self._transposes: list[int] = []
        self.tile_size = SQUARE  # The first square is spare room for transposing.
        # The matrices come first among the weights, and then everything else.
        matrices = (
            shape for name, shape in self._shapes.items() if name.startswith("branches.") and len(shape) == 2
        )
        self.matrix_size = self.size = sum(_padded(rows) * _padded(columns) for rows, columns in matrices)

        x0, logits = self._tile(spec.width), self._reserve(len(spec.branches) * TILE * spec.outputs)
        heads = []
        for index, branch in enumerate(spec.branches):
            x = x0
            for prefix, block in spec.blocks(branch):
                if isinstance(block, TowerSpec):
                    x = self._tower(x, prefix, block)
                elif isinstance(block, CrossSpec):
                    x = self._cross(x, prefix, block)
            head = self._head(x, logits + index * TILE * spec.outputs, spec.outputs)
            heads.append(head[:, : spec.output_width(branch)])
        self.places["head.weight"] = np.hstack(heads)
        forward, self._lines = np.array(self._lines), []
        for add_instructions in reversed(self._backward):
            add_instructions()
        layout = spec.layout
        self.network = Network(
            forward,
            np.array(self._lines),
            starts=np.array(layout.slot_starts),
            offsets=np.array(layout.curve_offsets(spec.embedding_size), np.int64),
            transposes=np.array(self._transposes, np.int64),
            dense=layout.dense,
            stride=x0.width | SKEW,
            x0=x0.start,
            grad_x0=self._gradient(x0)[0].start,
            logits=logits,
            branches=len(spec.branches),
            bias=self._vectors("head.bias"),
            position=self._vectors(POSITION) if spec.positions else -1,
            curve_steps=self._vectors(CURVES),
            curve_scale=float(spec.curve_scale),
            position_scale=POSITION_SCALE,
            clip=float(clip),
            paired=paired,
        )
        self.size = _padded(self.size, SQUARE)

    # Memory

    def _reserve(self, size: int) -> int:
        start, self.tile_size = self.tile_size, self.tile_size + _padded(size)
        return start

    def _tile(self, width: int) -> Tile:
        return Tile(self._reserve(TILE * (_padded(width) | SKEW)), _padded(width))

    def _gradient(self, x: Tile) -> tuple[Tile, bool]:
        """The tile of x's gradient, and whether an instruction has written to it already."""
        written, x.grad = x.grad is not None, x.grad or self._tile(x.width)
        return x.grad, written

    def _vectors(self, *names: str) -> int:
        """Place some weights one after another, and return where they begin."""
        start = self.size
        for name in names:
            count = int(np.prod(self._shapes[name]))
            self.places[name] = np.arange(self.size, self.size + count).reshape(self._shapes[name])
            self.size += count
        self.size = _padded(self.size)
        return start

    def _matrix(self, name: str, transposed: bool) -> tuple[int, int]:
        """Place a matrix as panels of LANES outputs. Returns where it begins, and its padded outputs."""
        inputs, outputs = self._shapes[name][:: -1 if transposed else 1]
        start = SQUARE * len(self._transposes)
        down = _padded(inputs) // LANES
        across = _padded(outputs) // LANES
        panels = start + np.arange(across * down * SQUARE).reshape(across, down * LANES, LANES)
        places = np.hstack(list(panels))[:inputs, :outputs]
        self.places[name] = places.T if transposed else places
        self._transposes += (
            (start // SQUARE + np.arange(down * across).reshape(down, across).T).ravel().tolist()
        )
        return start, across * LANES

    # Instructions

    def _emit(self, kind: int, n: int, m: int, *operands: Tile | int, weight: int = 0) -> None:
        places = [item.start if isinstance(item, Tile) else item for item in operands]
        self._lines.append([kind, n, m, *places, *[0] * (4 - len(places)), weight])

    def _rounded(self, x: Tile, kind: int) -> Tile:
        """x in pairs of bfloat16. Each such copy is made once."""
        if kind not in x.pairs:
            width, rows = (x.width // 2, TILE) if kind == op.PAIR_COLUMNS else (x.width, TILE // 2)
            x.pairs[kind] = Tile(self._reserve(rows * (width | SKEW)), width)
            self._emit(kind, x.width, 0, x, x.pairs[kind])
        return x.pairs[kind]

    def _product(self, x: Tile, panels: int, out: Tile, add: bool) -> None:
        if self._paired:
            x, panels = self._rounded(x, op.PAIR_COLUMNS), panels // 2
        self._emit(
            op.PAIRED_PRODUCT if self._paired else op.PRODUCT, x.width, out.width, x, out, add, weight=panels
        )

    # Layers

    def _linear(self, x: Tile, name: str, transposed: bool = False) -> Tile:
        """x·weight"""
        weight, outputs = self._matrix(name, transposed)
        out = self._tile(outputs)
        self._product(x, weight, out, add=False)

        def backward() -> None:
            assert out.grad
            factors = [self._rounded(own, op.PAIR_ROWS) if self._paired else own for own in (x, out.grad)]
            self._emit(
                op.PAIRED_OUTER if self._paired else op.OUTER, x.width, outputs, *factors, weight=weight
            )
            self._product(out.grad, self.matrix_size + weight, *self._gradient(x))

        self._backward.append(backward)
        return out

    def _activate(self, x: Tile, bias_name: str, dropout: float, layer: int) -> Tile:
        """dropout(relu(x + bias)), in place"""
        bias, threshold = self._vectors(bias_name), int(dropout * 2**32)
        self._emit(op.ACTIVATE, x.width, threshold, x, layer * DROPOUT_SALT, weight=bias)
        self._backward.append(
            lambda: self._emit(op.ACTIVATE_BACKWARD, x.width, threshold, self._gradient(x)[0], x, weight=bias)
        )
        return x

    def _gate(self, x0: Tile, term: Tile, bias_name: str, x: Tile) -> Tile:
        """x0 * (term + bias) + x"""
        bias, out = self._vectors(bias_name), self._tile(x.width)
        self._emit(op.GATE, x.width, 0, out, x0, term, x, weight=bias)

        def backward() -> None:
            assert out.grad
            grad_x0, written = self._gradient(x0)
            if not written:
                self._emit(op.CLEAR, x.width, 0, grad_x0)
            self._emit(op.GATE_BACKWARD, x.width, x is x0, out.grad, x0, term, grad_x0, weight=bias)
            term.grad = Tile(term.start, term.width)
            if x is not x0:  # The residual hands the gradient on as it is.
                x.grad = Tile(out.grad.start, x.width)

        self._backward.append(backward)
        return out

    def _normalise(self, x: Tile, prefix: str, width: int) -> Tile:
        """LayerNorm(x)"""
        affine = self._vectors(f"{prefix}.weight", f"{prefix}.bias")
        out = self._tile(width)
        scales = self._reserve(TILE)
        self._emit(op.NORMALISE, x.width, width, out, x, scales, weight=affine)

        def backward() -> None:
            assert out.grad
            self._emit(op.NORMALISE_BACKWARD, x.width, width, out.grad, x, scales, weight=affine)
            x.grad = Tile(out.grad.start, x.width)

        self._backward.append(backward)
        return out

    def _head(self, x: Tile, logits: int, labels: int) -> np.ndarray:
        """Write a branch's share of the logits, and return the places of its part of the head."""
        weight, self.size = self.size, self.size + labels * x.width
        self._emit(op.HEAD, x.width, labels, x, logits, weight=weight)
        self._backward.append(
            lambda: self._emit(
                op.HEAD_BACKWARD, x.width, labels, x, logits, *self._gradient(x), weight=weight
            )
        )
        return np.arange(weight, self.size).reshape(labels, x.width)

    def _tower(self, x: Tile, prefix: str, tower: TowerSpec) -> Tile:
        for index in range(len(tower.sizes)):
            x = self._linear(x, f"{prefix}.layers.{index}.weight", transposed=True)
            dropout = tower.dropout if index + 1 < len(tower.sizes) else 0.0
            x = self._activate(x, f"{prefix}.layers.{index}.bias", dropout, index)
        return x

    def _cross(self, x0: Tile, prefix: str, cross: CrossSpec) -> Tile:
        x = x0
        for layer in (f"{prefix}.layers.{index}" for index in range(cross.layers)):
            if cross.rank:
                term = self._linear(self._linear(x, f"{layer}.down"), f"{layer}.up")
            else:
                term = self._linear(x, f"{layer}.weight")
            x = self._gate(x0, term, f"{layer}.bias", x)
            if cross.layer_norm:
                x = self._normalise(x, f"{layer}.layer_norm", cross.width)
        return x
