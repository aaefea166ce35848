"""Runs a whole lean cross stack on the training step's own CPU instructions, one kernel each way."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from lowcross.jit import stack
from lowcross.jit.product import LANES
from lowcross.jit.tile import GATE, SQUARE, TILE, takes_bf16
from lowcross.kernels.cpu import launch
from lowcross.network.blocks import CrossSpec
from lowcross.network.operations import Operation
from lowcross.network.program import Program, Tile


@lru_cache(maxsize=64)
def _program(cross: CrossSpec, paired: bool) -> Program:
    return Program([Operation("cross", cross, ("x0",))], cross.width, paired)


class FusedStack:
    """One pass. Products are in bfloat16 if x0 is and the processor is faster so; sums are in float32.

    Args:
        weights: In the order of `CrossSpec.shapes`.
    """

    def __init__(self, cross: CrossSpec, weights: Sequence[Tensor], dtype: torch.dtype) -> None:
        self.cross, self.program = cross, _program(cross, dtype == torch.bfloat16 and takes_bf16())
        program = self.program
        self.weights = weights[0].new_zeros(program.size)
        for name, weight in zip(program.shapes, weights, strict=True):
            if name in program.matrices:
                padded = pad(weight, (0, -weight.shape[1] % LANES)) if weight.shape[1] % LANES else weight
                program.panels(self.weights, name)[: len(weight)] = padded.unflatten(1, (-1, LANES))
            else:
                self.weights[program.places[name]] = weight
        self.panels = self.weights.new_empty(program.matrix_size * (1 if program.paired else 2))
        spare = np.empty(SQUARE, np.float32)
        stack.fill_all_panels(
            self.weights.numpy(), self.panels.numpy(), program.transposes, program.paired, spare
        )

    def _sweep(
        self, lines: np.ndarray, result: Tile, x0: Tensor, grad: Tensor, projections: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The rows of the tile `result`, and each worker's sums of the weights' gradients."""
        program, workers = self.program, min(torch.get_num_threads(), -(-len(x0) // TILE))
        places = np.array(
            [tile.start for tile in (program.x0, program.grad_output, result, *program.projections)]
        )
        out, tiles = torch.empty_like(x0), self.weights.new_zeros(workers, program.tile_size)
        sums = self.weights.new_zeros(workers, program.size if len(grad) else 0)
        launch(stack.sweep, lines, places, x0, grad, out, projections, self.weights, self.panels, tiles, sums)
        return out, sums

    def forward(self, x0: Tensor) -> tuple[Tensor, Tensor]:
        """The output, and the projections that the backward pass needs."""
        projections = x0.new_empty(self.cross.layers, len(x0), self.cross.rank or 0)
        return self._sweep(self.program.forward, self.program.output, x0, x0[:0], projections)[0], projections

    def backward(self, x0: Tensor, projections: Tensor, grad: Tensor) -> tuple[Tensor, list[Tensor]]:
        """The gradients of x0 and of the weights."""
        program = self.program
        replay = (
            program.replay[:-1] if program.replay[-1, 0] == GATE else program.replay
        )  # No gradient needs it.
        lines = np.vstack([replay, program.backward])
        grad_x0, sums = self._sweep(lines, program.grad_x0, x0, grad.contiguous(), projections)
        grads = sums.sum(dim=0)
        return grad_x0, [program.read(grads, name) for name in program.shapes]
