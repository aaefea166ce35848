"""Runs `network.forward` in PyTorch, which is how a model scores on a GPU."""

import numpy as np
import torch
from torch import Tensor

from lowcross.kernels import reference
from lowcross.network.attention import attend
from lowcross.network.forward import Ops, Step
from lowcross.schema.layout import RowLayout

BATCH_BYTES = 4 << 20  # of encoded rows in one pass; x0 takes about ten times as much


class TorchBackend(Ops):
    """The `Ops` of tensors on one device."""

    def __init__(self, device: str) -> None:
        self.device = device

    def constant(self, array: np.ndarray) -> Tensor:
        return torch.tensor(array, device=self.device)

    def embedding(self, layout: RowLayout, table: np.ndarray, knots: np.ndarray) -> Step:
        size = table.shape[1]
        arrays = table, knots, np.array(layout.slot_starts), np.array(layout.curve_offsets(size), np.int64)
        rows, points, starts, offsets = map(self.constant, arrays)

        def embed(ids: Tensor, values: Tensor) -> Tensor:
            out = rows.new_empty(len(ids), layout.width(size))
            reference.gather(rows, 1.0, ids, starts, values, layout.dense, out)
            reference.add_curves(points, values, offsets, out)
            return out

        return embed

    def attention(self, table: np.ndarray, weights: np.ndarray) -> Step:
        rows, learned = self.constant(table), self.constant(weights)
        return lambda ids, candidate: attend(torch, rows[ids], ids < 0, candidate, learned)

    def linear(self, weight: np.ndarray, bias: np.ndarray, relu: bool = False) -> Step:
        matrix, shift = self.constant(weight), self.constant(bias)
        return lambda x: torch.addmm(shift, x, matrix).relu_() if relu else torch.addmm(shift, x, matrix)

    def layer_norm(self, gain: np.ndarray, bias: np.ndarray) -> Step:
        scale, shift = self.constant(gain), self.constant(bias)
        return lambda x: torch.nn.functional.layer_norm(x, scale.shape, scale, shift)

    def concat(self, parts: list[Tensor]) -> Tensor:
        return torch.cat(parts, dim=1)

    def run(self, network: Step, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        size = max(BATCH_BYTES // (4 * (ids.shape[1] + values.shape[1])), 1)
        logits = [
            network(self.constant(ids[start : start + size]), self.constant(values[start : start + size]))
            for start in range(0, max(len(ids), 1), size)
        ]
        return torch.cat(logits).cpu().numpy()
