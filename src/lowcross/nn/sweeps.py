"""Hands a cross stack's tensors to the kernel in `jit.stack`, and shares its work among the threads."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from lowcross.jit.product import LANES
from lowcross.jit.stack import GRADIENT, NOT_CUT, READ, SUM, WEIGHT, sweep
from lowcross.jit.tile import TILE, takes_bf16
from lowcross.kernels.cpu import launch
from lowcross.network.blocks import CrossSpec
from lowcross.network.operations import Operation
from lowcross.network.program import Line, Program, Tile

STRIP = 256  # columns at most, and at least half as many where threads share the strips
# A program's names for a layer's tensors, where they are not those of `LayerTensors`.
_NAMES = {"out_gain": "layer_norm.weight", "out_bias": "layer_norm.bias"}


@lru_cache(maxsize=64)
def _program(cross: CrossSpec, paired: bool) -> Program:
    return Program([Operation("cross", cross, ("x0",))], cross.width, paired)


class Sweeps:
    """Runs instructions of a stack's `program` over all of x0. Link a sweep's tensors, and then `run` it.

    Args:
        cut: Whether the columns are cut into strips. The program is then that of one strip.
        backward: Whether any sweep sums gradients.
    """

    def __init__(self, x0: Tensor, cross: CrossSpec, cut: bool, backward: bool) -> None:
        self._x0, self._shapes, threads = x0, cross.shapes("cross"), torch.get_num_threads()
        self._columns, self._column_parts = cross.width, 1
        if cut:
            most = min(max(2 * cross.width // STRIP, 1), threads)
            self._column_parts = max(parts for parts in range(1, most + 1) if threads % parts == 0)
            strips = self._column_parts * math.ceil(cross.width / (self._column_parts * STRIP))
            self._columns = LANES * math.ceil(cross.width / (strips * LANES))
        self._row_parts = min(threads // self._column_parts, math.ceil(len(x0) / TILE))
        paired = x0.dtype == torch.bfloat16 and takes_bf16()
        self.program = program = _program(replace(cross, width=self._columns), paired)

        memory = partial(x0.new_empty, self._row_parts * self._column_parts, dtype=torch.float32)
        tiles, panels = memory(program.tile_size), memory(program.matrix_size * (1 if paired else 2))
        if cut or cross.layer_norm:  # Then some of what the instructions read is never written.
            tiles.zero_()
        self._memory = tiles, memory(program.size).zero_(), panels, memory(program.size * backward).zero_()
        self._links: list[tuple[int, ...]] = []
        self._linked: list[Tensor] = []  # The kernel knows only their addresses, so they are kept alive here.

    def _link(self, kind: int, tensor: Tensor, shape: Sequence[int], cut: int, place: int, span: int) -> None:
        if not (tensor.is_cpu and tensor.is_contiguous() and tensor.data_ptr()):
            raise ValueError(f"the input is on the CPU, but a tensor of the layers is on {tensor.device}")
        self._links.append((kind, tensor.data_ptr(), *shape, tensor.element_size(), cut, place, span))
        self._linked.append(tensor)

    def wide(self, kind: int, tensor: Tensor, tile: Tile) -> None:
        """READ or WRITE a tensor of x0's shape."""
        self._link(kind, tensor, tensor.shape, 1, tile.start, tile.width)

    def narrow(self, kind: int, tensor: Tensor, tile: Tile) -> None:
        """The same for a projection, or for its gradient."""
        self._link(kind, tensor, tensor.shape[-2:], NOT_CUT, tile.start, tile.width)

    def total(self, like: Tensor, tile: Tile) -> Tensor:
        """Sum such a tile over the strips. The sweep leaves the result in parts, along the first axis."""
        self.narrow(SUM, parts := like.new_zeros(self._column_parts, *like.shape), tile)
        return parts

    def weight(self, layer: int, name: str, tensor: Tensor) -> None:
        """Give the instructions one of a layer's tensors."""
        self._link_weight(WEIGHT, layer, name, tensor, tensor.shape)

    def gradient(self, layer: int, name: str, like: Tensor) -> Tensor:
        """Ask for such a tensor's gradient, which also comes in parts."""
        self._link_weight(
            GRADIENT, layer, name, parts := like.new_zeros(self._row_parts, *like.shape), like.shape
        )
        return parts

    def _link_weight(self, kind: int, layer: int, name: str, tensor: Tensor, shape: torch.Size) -> None:
        key = f"cross.layers.{layer}.{_NAMES.get(name, name)}"
        if shape != self._shapes[key]:
            raise ValueError(f"{name} of layer {layer} has the shape {tuple(shape)}, not {self._shapes[key]}")
        if matrix := self.program.matrices.get(key):
            self._link(kind, tensor, shape, int(name != "down"), matrix.start, matrix.rows)
        else:
            self._link(kind, tensor, (1, *shape), 1, self.program.places[key].start, 1)

    def run(self, lines: Sequence[Line] | np.ndarray) -> None:
        """Sweep these instructions over the linked tensors and x0."""
        program, (rows, width) = self.program, self._x0.shape
        self.wide(READ, self._x0, program.x0)
        sizes = rows, self._columns, math.ceil(width / self._columns), self._column_parts
        launch(
            sweep,
            np.asarray(lines),
            np.array(self._links),
            program.transposes,
            program.paired,
            *sizes,
            *self._memory,
        )
        self._links, self._linked = [], []
