"""An encoder and a network together: everything that scoring needs."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from lowcross.data.encoder import Cells, Encoder
from lowcross.data.source import Chunk
from lowcross.data.store import Store
from lowcross.data.target import Target
from lowcross.kernels import MANY_ROWS
from lowcross.model.frozen import NUMPY, Step, frozen_embeddings, frozen_logits
from lowcross.model.metrics import Scored, undo_sampling
from lowcross.nn.network import Network
from lowcross.settings import Settings

PASS_BYTES = 4 << 20  # of x0 in one forward pass on a CPU, which keeps the pass in cache
FEW_ROWS = 4  # up to here, the frozen network in NumPy is quicker than PyTorch


def network_logits(network: Network, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Run encoded rows through a network in evaluation mode, in float32."""
    device = network.head.weight.device
    size = max(PASS_BYTES * (1 if device.type == "cpu" else 8) // (4 * network.embeddings.width), MANY_ROWS)
    logits = np.empty(len(ids), np.float32)
    with torch.inference_mode():
        for start in range(0, len(ids), size):
            inputs = (torch.from_numpy(array[start : start + size]).to(device) for array in (ids, values))
            logits[start : start + size] = network(*inputs).cpu().numpy()
    return logits


def score_store(
    network: Network, encoder: Encoder, store: Store, most: int, share: tuple[int, int] = (0, 1)
) -> Scored:
    """The network's own logits, before any correction for sampling, for at most `most` stored rows.

    With a `share` of (rank, ranks), the rows of the other ranks are left at zero.
    """
    rows, (rank, ranks) = store.spaced(most), share
    logits = np.zeros(len(rows), np.float32)
    ours = np.array_split(np.arange(len(rows)), ranks)[rank]
    for start in range(0, len(ours), store.block_rows):
        places = ours[start : start + store.block_rows]
        codes, values = (store.take(name, rows[places]) for name in ("codes", "values"))
        logits[places] = network_logits(network, encoder.ids(codes), values)
    return Scored(logits, store.take("labels", rows), store.take("weights", rows))


def corrected(rows: Scored, negative_rate: float) -> Scored:
    """Logits and weights for the whole log, from those for one that kept only some non-clicks."""
    weights = undo_sampling(rows.weights, rows.labels, negative_rate)
    return Scored(rows.logits + np.float32(math.log(negative_rate)), rows.labels, weights, rows.groups)


@dataclass
class Scorer:
    """A finished model. `report` tells of its training: the history, the metrics and the speed."""

    settings: Settings
    target: Target
    encoder: Encoder
    network: Network
    report: dict[str, Any]

    def logits(self, codes: np.ndarray, values: np.ndarray) -> np.ndarray:
        """The logits of encoded rows, corrected for sampled non-clicks."""
        ids, shift = self.encoder.ids(codes), np.float32(math.log(self.settings.negative_rate))
        if len(ids) > FEW_ROWS:
            return network_logits(self.network, ids, values) + shift
        embed, logits = self._frozen
        return np.asarray(logits(embed(ids, values))[:, 0] + shift)

    def score(self, rows: Chunk | Cells, absent: np.ndarray | None = None) -> np.ndarray:
        """The logits of raw rows. `absent` is as for `Encoder.encode`."""
        return self.logits(*self.encoder.encode(rows, absent=absent))

    @cached_property
    def _frozen(self) -> tuple[Step, Step]:
        return frozen_embeddings(self.network.embeddings), frozen_logits(self.network, NUMPY)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_frozen"}
