"""Writes a list of operations as the two programs that `jit.tile` runs, forwards and backwards.

Each method below adds a layer's forward instructions at once, and leaves a function that adds its backward
ones. Those are called in reverse order at the end, as autograd would call them on every step.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lowcross.jit import tile as op
from lowcross.jit.product import LANES
from lowcross.jit.tile import SKEW, SQUARE, TILE
from lowcross.network import blocks
from lowcross.network.operations import Declined, Operation, follow

DROPOUT_SALT = 0x2545F491  # sets the masks of successive layers apart


def _padded(size: int, unit: int = LANES) -> int:
    return -(-size // unit) * unit


@dataclass
class Tile:
    """TILE rows of activations, at a place in each worker's memory."""

    start: int
    width: int  # with its padding
    grad: "Tile | None" = None
    sparse: bool = False  # whether ReLU has left it, and so its gradient, mostly zeros
    pairs: dict[int, "Tile"] = field(default_factory=dict)  # its copies in bfloat16


Line = list[int]  # an instruction and its operands


@dataclass
class Stage:
    """A layer's output and its instructions. `backward` gives the gradients of all but a matrix."""

    out: Tile
    forward: list[Line] = field(default_factory=list)
    backward: list[Line] = field(default_factory=list)
    outer: list[Line] = field(default_factory=list)  # for the matrix's gradient


class _Matrix(NamedTuple):
    start: int
    rows: int  # with padding, as are the columns
    columns: int


class Program:
    """The instructions of some operations, and the place of each dense weight in one flat array.

    Whoever runs it fills the tile `x0`, which is this wide, and the gradient of the tile `output`.
    It raises `Declined` for what the instructions cannot do. BatchNorm, for one, needs all rows at once.

    Args:
        paired: Whether products are in bfloat16.

    Attributes:
        stages: For one who runs a part of the programs: the layers of the network, each by its weight's name.
        transposes: For each square of the matrices, the place of its transpose among the squares.
    """

    def __init__(self, operations: Sequence[Operation], width: int, paired: bool) -> None:
        self.paired, self.shapes, matrices = paired, blocks.Shapes(), []
        for name, block, _ in operations:
            self.shapes |= block.shapes(name)
            if isinstance(block, blocks.Layers):
                matrices += [shape for shape in block.shapes(name).values() if len(shape) == 2]
        # The matrices come first among the weights, and then everything else.
        self.matrix_size = self.size = sum(_padded(rows) * _padded(columns) for rows, columns in matrices)
        self.matrices: dict[str, _Matrix] = {}
        self.places: dict[str, Any] = {}  # of the other weights, each as a slice or an index
        self.stages: dict[str, Stage] = {}
        self._lines: list[Line] = []
        self._backward: list[Callable[[], object]] = []
        self._transposes: list[int] = []
        self.tile_size = SQUARE  # The first square is spare room for transposing.

        self.x0 = self._tile(width)
        steps = [partial(self._write, name, block) for name, block, _ in operations]
        self.output = follow(operations, steps, x0=self.x0, ids=None, values=None, positions=None)
        self.forward, self._lines = np.array(self._lines), []
        self.grad_output = self._gradient(self.output)[0]
        for add_instructions in reversed(self._backward):
            add_instructions()
        self.backward, self.grad_x0 = np.array(self._lines), self._gradient(self.x0)[0]
        self.transposes, self.size = np.array(self._transposes, np.int64), _padded(self.size, SQUARE)

    def read(self, flat: np.ndarray, name: str) -> np.ndarray:
        """One weight's part of a flat array, in the weight's own shape."""
        if name in self.places:
            return flat[self.places[name]].reshape(self.shapes[name])
        (start, rows, columns), shape = self.matrices[name], self.shapes[name]
        panels = flat[start : start + rows * columns].reshape(-1, rows, LANES)
        return panels.swapaxes(0, 1).reshape(rows, columns)[: shape[0], : shape[1]]

    # Blocks

    def _write(self, name: str, block: blocks.Block, *inputs: Tile) -> Tile:
        match block:
            case blocks.EmbeddingSpec(attended=()):  # `jit.step` makes x0 itself.
                self._vectors(f"{name}.steps")
                return self.x0
            case blocks.CrossSpec(batch_norm=False, dropout=0):
                return self._cross(name, block, *inputs)
            case blocks.TowerSpec(batch_norm=False):
                return self._tower(name, block, *inputs)
            case blocks.HeadSpec():
                return self._head(name, block, inputs)
            case blocks.PositionSpec():  # `jit.step` adds this term and the head's bias, within the loss.
                self._vectors(name)
                return inputs[0]
        raise Declined(name)

    def _cross(self, prefix: str, cross: blocks.CrossSpec, x0: Tile) -> Tile:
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

    def _tower(self, prefix: str, tower: blocks.TowerSpec, x: Tile) -> Tile:
        for index, dropout in enumerate(tower.dropouts):
            x = self._linear(x, f"{prefix}.layers.{index}.weight", transposed=True)
            x = self._activate(x, f"{prefix}.layers.{index}.bias", dropout, index)
        return x

    def _head(self, prefix: str, head: blocks.HeadSpec, inputs: Sequence[Tile]) -> Tile:
        """The logits have no padding. Whoever runs this clears them first, and puts their gradient there."""
        logits = Tile(self._reserve(TILE * head.outputs), head.outputs)
        logits.grad = logits
        parts = [self._add_dots(x, logits)[:, :width] for x, width in zip(inputs, head.widths, strict=True)]
        self.places[f"{prefix}.weight"] = np.hstack(parts)
        self._vectors(f"{prefix}.bias")
        return logits

    # Layers

    def _linear(self, x: Tile, name: str, transposed: bool = False) -> Tile:
        """x·weight, or x·weight.T"""
        weight, rows, columns = self._matrix(name)
        order = -1 if transposed else 1
        forth, back = (weight, self.matrix_size + weight)[::order]
        out = self._tile(rows if transposed else columns)
        stage = self.stages[name] = Stage(out)
        stage.forward = self._product(x, forth, out, add=False)

        def backward() -> None:
            assert out.grad
            out.grad.sparse = out.sparse
            left, right = (x, out.grad)[::order]
            stage.outer = self._outer(left, right, weight)
            stage.backward = self._product(out.grad, back, *self._gradient(x))

        self._backward.append(backward)
        return out

    def _activate(self, x: Tile, bias_name: str, dropout: float, layer: int) -> Tile:
        """dropout(relu(x + bias)), in place"""
        bias, threshold = self._vectors(bias_name), int(dropout * 2**32)
        x.sparse = True
        self._emit(op.ACTIVATE, x.width, threshold, x, layer * DROPOUT_SALT, weight=bias)
        self._backward.append(
            lambda: self._emit(op.ACTIVATE_BACKWARD, x.width, threshold, self._gradient(x)[0], x, weight=bias)
        )
        return x

    def _gate(self, x0: Tile, term: Tile, bias_name: str, x: Tile) -> Tile:
        """x0 * (term + bias) + x"""
        bias, out = self._vectors(bias_name), self._tile(x.width)
        stage = self.stages[bias_name] = Stage(out)
        stage.forward = [self._emit(op.GATE, x.width, 0, out, x0, term, x, weight=bias)]

        def backward() -> None:
            assert out.grad
            grad_x0, written = self._gradient(x0)
            flags = op.ADDING * written + op.FIRST_LAYER * (x is x0)
            stage.backward = [
                self._emit(op.GATE_BACKWARD, x.width, flags, out.grad, x0, term, grad_x0, weight=bias)
            ]
            term.grad = Tile(term.start, term.width)
            if x is not x0:  # The residual hands the gradient on as it is.
                x.grad = Tile(out.grad.start, x.width)

        self._backward.append(backward)
        return out

    def _normalise(self, x: Tile, prefix: str, width: int) -> Tile:
        """LayerNorm(x)"""
        affine = self._vectors(f"{prefix}.weight", f"{prefix}.bias")
        out, scales = self._tile(width), self._reserve(TILE)
        self._emit(op.NORMALISE, x.width, width, out, x, scales, weight=affine)

        def backward() -> None:
            assert out.grad
            self._emit(op.NORMALISE_BACKWARD, x.width, width, out.grad, x, scales, weight=affine)
            x.grad = Tile(out.grad.start, x.width)

        self._backward.append(backward)
        return out

    def _add_dots(self, x: Tile, logits: Tile) -> np.ndarray:
        """logits += x·weight.T. Returns the places of the weight's elements."""
        weight, labels = self.size, logits.width
        self.size += labels * x.width
        self._emit(op.DOTS, x.width, labels, x, logits, weight=weight)
        self._backward.append(
            lambda: self._emit(
                op.DOTS_BACKWARD, x.width, labels, x, logits, *self._gradient(x), weight=weight
            )
        )
        return np.arange(weight, self.size).reshape(labels, x.width)

    # Instructions

    def _emit(self, kind: int, n: int, m: int, *operands: Tile | int, weight: int = 0) -> Line:
        places = [item.start if isinstance(item, Tile) else item for item in operands]
        self._lines.append([kind, n, m, *places, *[0] * (4 - len(places)), weight])
        return self._lines[-1]

    def _rounded(self, x: Tile, kind: int) -> Tile:
        """x in pairs of bfloat16. Each such copy is made once."""
        if kind not in x.pairs:
            width, rows = (x.width // 2, TILE) if kind == op.PAIR_COLUMNS else (x.width, TILE // 2)
            x.pairs[kind] = Tile(self._reserve(rows * (width | SKEW)), width)
            self._emit(kind, x.width, 0, x, x.pairs[kind])
        return x.pairs[kind]

    def _product(self, x: Tile, panels: int, out: Tile, add: bool) -> list[Line]:
        first = len(self._lines)
        if self.paired:
            x, panels = self._rounded(x, op.PAIR_COLUMNS), panels // 2
        kind = op.PAIRED_PRODUCT if self.paired else op.SPARSE_PRODUCT if x.sparse else op.PRODUCT
        self._emit(kind, x.width, out.width, x, out, add, weight=panels)
        return self._lines[first:]

    def _outer(self, left: Tile, right: Tile, weight: int) -> list[Line]:
        first = len(self._lines)
        if self.paired:
            left, right = self._rounded(left, op.PAIR_ROWS), self._rounded(right, op.PAIR_ROWS)
        kind = op.PAIRED_OUTER if self.paired else op.SPARSE_OUTER if left.sparse else op.OUTER
        self._emit(kind, left.width, right.width, left, right, weight=weight)
        return self._lines[first:]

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
            self.places[name] = slice(self.size, self.size + math.prod(self.shapes[name]))
            self.size = self.places[name].stop
        self.size = _padded(self.size)
        return start

    def _matrix(self, name: str) -> _Matrix:
        """Place a matrix as panels of LANES columns."""
        rows, columns = map(_padded, self.shapes[name])
        first = len(self._transposes)
        squares = first + np.arange(rows * columns // SQUARE).reshape(rows // LANES, -1)
        self._transposes += squares.T.ravel().tolist()
        self.matrices[name] = _Matrix(first * SQUARE, rows, columns)
        return self.matrices[name]
