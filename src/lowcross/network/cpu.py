"""Runs `forward` on the CPU, with NumPy and a few kernels."""

import numpy as np

from lowcross.arrays import reuse_freed_memory
from lowcross.jit import embedding, linear
from lowcross.network.forward import Step
from lowcross.network.spec import NORM_EPSILON
from lowcross.schema.layout import RowLayout
from lowcross.threads import parallel_map

TILE_ROWS = 128  # A thread takes this many rows through the whole network, while they are in its cache.
FEW_INPUTS = 1 << 19  # With fewer ids and values, a second thread costs more than it saves.


class CpuBackend:
    """The `Ops` of NumPy arrays."""

    def __init__(self) -> None:
        reuse_freed_memory()

    def constant(self, array: np.ndarray) -> np.ndarray:
        return array

    def embedding(self, layout: RowLayout, table: np.ndarray, knots: np.ndarray) -> Step:
        size = table.shape[1]
        starts, offsets = np.array(layout.slot_starts), np.array(layout.curve_offsets(size), np.int64)

        def embed(ids: np.ndarray, values: np.ndarray) -> np.ndarray:
            x0 = np.empty((len(ids), layout.width(size)), np.float32)
            embedding.gather.serial(table, 1.0, ids, starts, values, layout.dense, x0)
            embedding.add_curves.serial(knots, values, offsets, x0)
            return x0

        return embed

    def attention(self, table: np.ndarray, weights: np.ndarray) -> Step:
        def attend(ids: np.ndarray, candidate: np.ndarray) -> np.ndarray:
            pooled = np.empty(candidate.shape, np.float32)
            embedding.attend(
                table, np.ascontiguousarray(ids), np.ascontiguousarray(candidate), weights, pooled
            )
            return pooled

        return attend

    def linear(self, weight: np.ndarray, bias: np.ndarray, relu: bool = False) -> Step:
        return linear.Linear(weight, bias, relu)

    def cross(self, weight: np.ndarray, bias: np.ndarray) -> Step:
        return linear.Linear(weight, bias).gated

    def layer_norm(self, gain: np.ndarray, bias: np.ndarray) -> Step:
        def normalise(x: np.ndarray) -> np.ndarray:
            deviation = np.sqrt(x.var(axis=1, keepdims=True) + NORM_EPSILON)
            return np.asarray((x - x.mean(axis=1, keepdims=True)) / deviation * gain + bias)

        return normalise

    def concat(self, parts: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(parts, axis=1)

    def run(self, network: Step, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
        def run_tile(start: int) -> np.ndarray:
            with np.errstate(all="ignore"):
                return np.asarray(network(ids[start : start + TILE_ROWS], values[start : start + TILE_ROWS]))

        starts, few = range(0, max(len(ids), 1), TILE_ROWS), ids.size + values.size < FEW_INPUTS
        return np.concatenate(list(map(run_tile, starts)) if few else parallel_map(run_tile, starts))
