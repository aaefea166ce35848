"""Runs a lean cross stack on a CPU, with the training step's own instructions.

A small stack takes one sweep over the rows each way. A large one would not stay in the cache, so it is cut
into strips of columns. Only the projections tie the strips together, so a sweep ends wherever one is summed:
once a layer on the way forward, and once a layer on the way back. BatchNorm is folded between those sweeps.
"""

import ctypes
import math
import mmap
from collections.abc import Sequence
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from lowcross.jit.product import LANES
from lowcross.jit.stack import GRADIENT, NOT_CUT, READ, SUM, WEIGHT, WRITE, sweep
from lowcross.jit.tile import GATE, TILE, takes_bf16
from lowcross.kernels.cpu import launch
from lowcross.network.blocks import CrossSpec
from lowcross.network.operations import Operation
from lowcross.network.program import Line, Program, Tile
from lowcross.nn.stack import LayerTensors, LayerWeights, LeanStack

MOST_UNCUT = 1 << 19  # weights
STRIP = 256  # columns at most, and at least half as many where threads share the strips
_LEAST_HUGE = 4 << 20  # bytes
# The names that a program gives to the tensors of a layer.
_NAMES = LayerTensors("down", "up", "bias", None, "layer_norm.weight", "layer_norm.bias")
Link = tuple[int, ...]


@lru_cache(maxsize=64)
def _program(cross: CrossSpec, paired: bool) -> Program:
    return Program([Operation("cross", cross, ("x0",))], cross.width, paired)


def _fresh_like(x: Tensor) -> Tensor:
    """An empty tensor. As NumPy does, it asks Linux for huge pages, since small ones are slow to fault in."""
    out = torch.empty_like(x)
    if out.nbytes >= _LEAST_HUGE and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -out.data_ptr() % mmap.PAGESIZE
        start, size = ctypes.c_void_p(out.data_ptr() + skipped), ctypes.c_size_t(out.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, size, mmap.MADV_HUGEPAGE)
    return out


class FusedStack(LeanStack):
    """Products are in bfloat16 if x0 is and the processor is faster so. All else is in float32."""

    def __init__(
        self,
        x0: Tensor,
        modules: Sequence[LayerWeights],
        layers: list[LayerTensors],
        projections: Tensor | None = None,
    ) -> None:
        super().__init__(x0, modules, layers, projections, torch.float32)
        (rows, width), threads = x0.shape, torch.get_num_threads()
        small = sum(2 * down.numel() for down in self.downs) <= MOST_UNCUT
        self.uncut = self.layer_norm or (small and not self.batch_norm)
        self.columns, self.column_parts = width, 1
        if not self.uncut:
            most = max(2 * width // STRIP, 1)
            self.column_parts = max(
                parts for parts in range(1, min(most, threads) + 1) if threads % parts == 0
            )
            strips = self.column_parts * math.ceil(width / (self.column_parts * STRIP))
            self.columns = LANES * math.ceil(width / (strips * LANES))
        self.row_parts = min(threads // self.column_parts, math.ceil(rows / TILE))
        cross = CrossSpec(
            self.columns, self.depth, self.projections.shape[2], "layer" if self.layer_norm else None
        )
        self.program = program = _program(cross, x0.dtype == torch.bfloat16 and takes_bf16())
        self.down_stages, self.up_stages, self.gate_stages = (
            [program.stages[f"cross.layers.{index}.{name}"] for index in range(self.depth)]
            for name in _NAMES[:3]
        )
        memory = partial(self.projections.new_empty, self.row_parts * self.column_parts)
        tiles, panels = memory(program.tile_size), memory(program.matrix_size * (1 if program.paired else 2))
        if self.layer_norm or not self.uncut:  # Then some of what the instructions read is never written.
            tiles.zero_()
        sums = memory(0 if projections is None else program.size)
        self.memory = tiles, memory(program.size).zero_(), panels, sums.zero_()

    def forward(self) -> Tensor:
        program, out = self.program, _fresh_like(self.x0)
        if self.uncut:
            links = [
                self._rows(WRITE, h, stage.out)
                for h, stage in zip(self.projections, self.down_stages, strict=True)
            ]
            self._sweep(program.forward, *self._all_weights(), *links, self._wide(WRITE, out, program.output))
            return out
        self._project(0, [], [])
        for index, (up, gate) in enumerate(zip(self.up_stages, self.gate_stages, strict=True)):
            if self.layers[index].gain is not None:
                self.track(self.modules[index], *self.fold_batch_norm(index))
            links = [
                *self._weights(WEIGHT, index, up=self.ups[index], bias=self.biases[index]),
                self._rows(READ, self.projections[index], self.down_stages[index].out),
                *([self._wide(READ, out, self.gate_stages[index - 1].out)] if index else []),
                self._wide(WRITE, out, gate.out),
            ]
            if index + 1 < self.depth:
                self._project(index + 1, up.forward + gate.forward, links)
            else:
                self._sweep(up.forward + gate.forward, *links)
        return out

    def _project(self, index: int, lines: list[Line], links: list[Link]) -> None:
        """Follow some instructions, and then sum a layer's projection over the strips."""
        stage, parts = self.down_stages[index], self._parts()
        down = self._weights(WEIGHT, index, down=self.downs[index])
        self._sweep(lines + stage.forward, *links, *down, self._rows(SUM, parts, stage.out))
        torch.sum(parts, dim=0, out=self.projections[index])

    def backward(self, grad: Tensor) -> tuple[Tensor, list[LayerTensors]]:
        program, grad, grad_x0 = self.program, grad.contiguous(), _fresh_like(self.x0)
        self.grads = [LayerTensors(None, None, None) for _ in self.layers]
        known = [line for stage in self.down_stages for line in stage.forward]
        links = [
            self._rows(READ, h, stage.out)
            for h, stage in zip(self.projections, self.down_stages, strict=True)
        ]
        if not self.uncut:
            self._find_projection_gradients(grad, grad_x0)
            known += [line for stage in self.up_stages for line in stage.outer + stage.backward]
            links += [
                self._rows(READ, h, stage.out.grad)
                for h, stage in zip(self.grad_projections, self.down_stages, strict=True)
            ]
        replay = [line for line in program.forward.tolist() if line not in known]
        if replay[-1][0] == GATE:  # No gradient needs the output.
            replay.pop()
        wanted = [
            {
                name: self._copies(item)
                for name, item in layer._asdict().items()
                if item is not None and (self.uncut or name == "down")
            }
            for layer in self.layers
        ]
        self._sweep(
            replay + [line for line in program.backward.tolist() if line not in known],
            *self._all_weights(),
            *links,
            self._wide(READ, grad, program.grad_output),
            self._wide(WRITE, grad_x0, program.grad_x0),
            *(
                link
                for index, copies in enumerate(wanted)
                for link in self._weights(GRADIENT, index, **copies)
            ),
        )
        for index, copies in enumerate(wanted):
            self._add_up(index, copies)
        return grad_x0, self.grads

    def _find_projection_gradients(self, grad: Tensor, spare: Tensor) -> None:
        """Go down the layers, with their input's gradient in `spare`. This gives those of `up` and `bias` too."""
        self.grad_projections, tile = torch.empty_like(self.projections), self.program.grad_output
        for index in reversed(range(self.depth)):
            layer, up, projection = self.layers[index], self.up_stages[index], self.down_stages[index].out
            if layer.gain is not None:
                self.fold_batch_norm(index)
            parts, copies = self._parts(), {"up": self._copies(layer.up), "bias": self._copies(layer.bias)}
            lines = self.gate_stages[index].backward + up.outer + up.backward
            links = [
                *self._weights(WEIGHT, index, up=self.ups[index]),
                *self._weights(GRADIENT, index, **copies),
                self._wide(READ, grad, tile),
                self._rows(READ, self.projections[index], projection),
                self._rows(SUM, parts, projection.grad),
            ]
            if (above := index + 1) < self.depth:
                lines = self.down_stages[above].backward + lines
                links += self._weights(WEIGHT, above, down=self.downs[above])
                links.append(self._rows(READ, self.grad_projections[above], self.down_stages[above].out.grad))
                links += [self._wide(WRITE, grad := spare, tile)] if index else []
            self._sweep(lines, *links)
            torch.sum(parts, dim=0, out=self.grad_projections[index])
            self._add_up(index, copies)
            if layer.gain is not None:
                self.unfold_gradients(index)

    # What workers sum apart

    def _parts(self) -> Tensor:
        return self.projections.new_zeros(self.column_parts, *self.projections.shape[1:])

    def _copies(self, weight: Tensor) -> Tensor:
        return weight.new_zeros(self.row_parts, *weight.shape)

    def _add_up(self, index: int, copies: dict[str, Tensor]) -> None:
        totals = {name: item.sum(dim=0) if len(item) > 1 else item[0] for name, item in copies.items()}
        self.grads[index] = self.grads[index]._replace(**totals)

    # Links, as `jit.stack` describes them. Their tensors must outlive the sweep.

    def _rows(self, kind: int, tensor: Tensor, tile: Tile | None, cut: int = NOT_CUT) -> Link:
        assert tile and tensor.is_contiguous()
        return kind, tensor.data_ptr(), *tensor.shape[-2:], tensor.element_size(), cut, tile.start, tile.width

    def _wide(self, kind: int, tensor: Tensor, tile: Tile) -> Link:
        return self._rows(kind, tensor, tile, cut=1)

    def _weights(self, kind: int, index: int, **tensors: Tensor | None) -> list[Link]:
        links: list[Link] = []
        for name, tensor in tensors.items():
            if tensor is not None and getattr(_NAMES, name):
                assert tensor.is_contiguous() and tensor.dtype == torch.float32
                key = f"cross.layers.{index}.{getattr(_NAMES, name)}"
                if key in self.program.matrices:
                    shape, place = tensor.shape[-2:], self.program.matrices[key][:2]
                else:
                    shape, place = (1, tensor.shape[-1]), (self.program.places[key].start, 1)
                links.append((kind, tensor.data_ptr(), *shape, 4, int(name != "down"), *place))
        return links

    def _all_weights(self) -> list[Link]:
        folded = (
            layer._replace(up=up, bias=bias)
            for layer, up, bias in zip(self.layers, self.ups, self.biases, strict=True)
        )
        return [
            link
            for index, layer in enumerate(folded)
            for link in self._weights(WEIGHT, index, **layer._asdict())
        ]

    def _sweep(self, lines: Sequence[Line] | np.ndarray, *links: Link) -> None:
        program, (rows, width) = self.program, self.x0.shape
        table = np.array([self._wide(READ, self.x0, program.x0), *links])
        sizes = rows, self.columns, math.ceil(width / self.columns), self.column_parts
        launch(sweep, np.asarray(lines), table, program.transposes, program.paired, *sizes, *self.memory)
