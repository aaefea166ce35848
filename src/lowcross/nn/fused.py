"""Runs a lean cross stack on a CPU, with the training step's own instructions.

A small stack takes one sweep over the rows each way. A large one would not stay in the cache, so it is cut
into strips of columns. Only the projections tie the strips together, so a sweep ends wherever one is summed:
once a layer on the way forward, and once a layer on the way back. BatchNorm is folded between those sweeps.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from lowcross.jit.stack import READ, WRITE
from lowcross.jit.tile import GATE
from lowcross.network.blocks import CrossSpec
from lowcross.network.program import Line
from lowcross.nn.stack import LayerTensors, LayerWeights, LeanStack, fresh_like
from lowcross.nn.sweeps import Sweeps

MOST_UNCUT = 1 << 19  # weights


def _added(parts: Tensor) -> Tensor:
    return parts.sum(dim=0) if len(parts) > 1 else parts[0]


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
        large = sum(2 * down.numel() for down in self.downs) > MOST_UNCUT
        self.cut = (large or self.batch_norm) and not self.layer_norm
        norm = "layer" if self.layer_norm else None
        cross = CrossSpec(x0.shape[1], self.depth, self.projections.shape[2], norm)
        self.sweeps = Sweeps(x0, cross, self.cut, backward=projections is not None)
        self.program = self.sweeps.program
        self.down_stages, self.up_stages, self.gate_stages = (
            [self.program.stages[f"cross.layers.{index}.{name}"] for index in range(self.depth)]
            for name in ("down", "up", "bias")
        )

    def _tensors(self, index: int) -> dict[str, Tensor]:
        """A layer's tensors, with any BatchNorm folded in."""
        layer = self.layers[index]._replace(up=self.ups[index], bias=self.biases[index], gain=None)
        return {name: tensor for name, tensor in layer._asdict().items() if tensor is not None}

    def _link_layers(self, kind: int) -> None:
        """Link all weights, and READ or WRITE all projections."""
        for index, stage in enumerate(self.down_stages):
            self.sweeps.narrow(kind, self.projections[index], stage.out)
            for name, tensor in self._tensors(index).items():
                self.sweeps.weight(index, name, tensor)

    def forward(self) -> Tensor:
        sweeps, out = self.sweeps, fresh_like(self.x0)
        if not self.cut:
            self._link_layers(WRITE)
            sweeps.wide(WRITE, out, self.program.output)
            sweeps.run(self.program.forward)
            return out
        lines: list[Line] = []  # those of the layer before, which share a sweep with this one's projection
        for index, (down, up, gate) in enumerate(
            zip(self.down_stages, self.up_stages, self.gate_stages, strict=True)
        ):
            sweeps.weight(index, "down", self.downs[index])
            parts = sweeps.total(self.projections[index], down.out)
            sweeps.run(lines + down.forward)
            torch.sum(parts, dim=0, out=self.projections[index])
            if self.layers[index].gain is not None:
                self.track(self.modules[index], *self.fold_batch_norm(index))
            sweeps.weight(index, "up", self.ups[index])
            sweeps.weight(index, "bias", self.biases[index])
            sweeps.narrow(READ, self.projections[index], down.out)
            if index:
                sweeps.wide(READ, out, self.gate_stages[index - 1].out)
            sweeps.wide(WRITE, out, gate.out)
            lines = up.forward + gate.forward
        sweeps.run(lines)
        return out

    def backward(self, grad: Tensor) -> tuple[Tensor, list[LayerTensors]]:
        sweeps, program, grad, grad_x0 = self.sweeps, self.program, grad.contiguous(), fresh_like(self.x0)
        self.grads = [LayerTensors(None, None, None) for _ in self.layers]
        done = [line for stage in self.down_stages for line in stage.forward]
        if self.cut:
            self._find_projection_gradients(grad, spare=grad_x0)
            done += [line for stage in self.up_stages for line in stage.outer + stage.backward]
            for stage, known in zip(self.down_stages, self.grad_projections, strict=True):
                assert stage.out.grad
                sweeps.narrow(READ, known, stage.out.grad)
        self._link_layers(READ)
        sweeps.wide(READ, grad, program.grad_output)
        sweeps.wide(WRITE, grad_x0, program.grad_x0)
        parts = [
            self._ask(index, *(["down"] if self.cut else self._tensors(index))) for index in range(self.depth)
        ]
        replay = (
            program.forward[:-1] if program.forward[-1, 0] == GATE else program.forward
        )  # without the output
        sweeps.run([line for line in replay.tolist() + program.backward.tolist() if line not in done])
        for index, asked in enumerate(parts):
            self._keep(index, asked)
        return grad_x0, self.grads

    def _find_projection_gradients(self, grad: Tensor, spare: Tensor) -> None:
        """Go down the layers, with x's gradient in `spare`. This gives those of `up` and `bias` too."""
        sweeps, self.grad_projections = self.sweeps, torch.empty_like(self.projections)
        lines: list[Line] = []  # those that add the layer above to x's gradient
        for index in reversed(range(self.depth)):
            down, up, gate = self.down_stages[index], self.up_stages[index], self.gate_stages[index]
            assert down.out.grad
            if batch_norm := self.layers[index].gain is not None:
                self.fold_batch_norm(index)
            sweeps.weight(index, "up", self.ups[index])
            sweeps.narrow(READ, self.projections[index], down.out)
            sweeps.wide(READ, grad, self.program.grad_output)
            if lines and index:
                sweeps.wide(WRITE, grad := spare, self.program.grad_output)
            asked, parts = (
                self._ask(index, "up", "bias"),
                sweeps.total(self.projections[index], down.out.grad),
            )
            sweeps.run(lines + gate.backward + up.outer + up.backward)
            torch.sum(parts, dim=0, out=self.grad_projections[index])
            self._keep(index, asked)
            if batch_norm:
                self.unfold_gradients(index)
            if index:
                sweeps.weight(index, "down", self.downs[index])
                sweeps.narrow(READ, self.grad_projections[index], down.out.grad)
                lines = down.backward

    def _ask(self, index: int, *names: str) -> dict[str, Tensor]:
        """Have the next sweep sum the gradients of these tensors of a layer."""
        return {name: self.sweeps.gradient(index, name, getattr(self.layers[index], name)) for name in names}

    def _keep(self, index: int, asked: dict[str, Tensor]) -> None:
        self.grads[index] = self.grads[index]._replace(
            **{name: _added(parts) for name, parts in asked.items()}
        )
