"""The peers' training steps on the Criteo shape. Prints rows a second; batches are ready in memory.

Usage: peer_steps.py torchrec|plain|recipe fp32|bf16 DEVICE STEPS
"""

import sys
import time
from importlib import import_module
from importlib.util import find_spec
from itertools import accumulate, pairwise

import numpy as np
import torch
from logs import BATCH, CARDINALITIES, DROPOUT, LAYERS, NUMBERS, RANK, SIZE, TOWER, criteo_arrays
from torch import nn

WIDTH = NUMBERS + SIZE * len(CARDINALITIES)
WARM_UP = 5


class RecipeCross(nn.Module):
    """The recipe's cross stack, as one would write it in plain PyTorch."""

    def __init__(self, width, layers, rank, norm="batch"):
        super().__init__()

        def term():
            last = nn.BatchNorm1d(width) if norm == "batch" else nn.Identity()
            return nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width), last)

        self.terms = nn.ModuleList(term() for _ in range(layers))
        self.norms = nn.ModuleList(
            nn.LayerNorm(width) if norm == "layer" else nn.Identity() for _ in range(layers)
        )

    def forward(self, x0):
        x = x0
        for term, norm in zip(self.terms, self.norms, strict=True):
            x = norm(x0 * term(x) + x)
        return x


class Dense(nn.Module):
    """A cross stack beside the tower, and the head."""

    def __init__(self, cross):
        super().__init__()
        layers = []
        for shape in pairwise([WIDTH, *TOWER]):
            layers += [nn.Linear(*shape), nn.ReLU(inplace=True), nn.Dropout(DROPOUT)]
        self.cross, self.tower, self.head = (
            cross,
            nn.Sequential(*layers[:-1]),
            nn.Linear(WIDTH + TOWER[-1], 1),
        )

    def forward(self, x0):
        return self.head(torch.cat([self.cross(x0), self.tower(x0)], dim=1))[:, 0]


def recipe(device):
    """One embedding table a column, and dense Adam on everything."""
    tables = nn.ModuleList(nn.Embedding(values, SIZE) for values in CARDINALITIES).to(device)
    dense = Dense(RecipeCross(WIDTH, LAYERS, RANK)).to(device)
    optimiser = torch.optim.Adam([*tables.parameters(), *dense.parameters()], 3e-4, weight_decay=1e-5)
    return lambda ids: [table(column) for table, column in zip(tables, ids, strict=True)], dense, optimiser


def plain(device):
    """One table with sparse gradients, and the cross stack as its formula. SGD is its quickest update."""
    table = nn.Embedding(sum(CARDINALITIES), SIZE, sparse=True, device=device)
    starts = torch.tensor([0, *accumulate(CARDINALITIES[:-1])], device=device)
    dense = Dense(RecipeCross(WIDTH, LAYERS, RANK, norm=None)).to(device)
    optimiser = torch.optim.Adam(dense.parameters(), 3e-4, fused=True)
    rows = torch.optim.SGD(table.parameters(), 0.01)
    optimiser.register_step_post_hook(lambda *_: (rows.step(), rows.zero_grad()))
    return lambda ids: [table(ids.T + starts).flatten(1)], dense, optimiser


def has_torchrec(device):
    """Whether TorchRec is installed, with fused tables that run on this device."""
    return bool(find_spec("torchrec")) and (
        device == "cpu" or import_module("fbgemm_gpu").__variant__ != "cpu"
    )


def torchrec(device):
    """FBGEMM's fused tables with row-wise Adagrad, `LowRankCrossNet`, and fused Adam."""
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops
    from fbgemm_gpu.split_embedding_configs import EmbOptimType
    from torchrec.modules.crossnet import LowRankCrossNet

    on_cpu = device.type == "cpu"
    place = ops.EmbeddingLocation.HOST if on_cpu else ops.EmbeddingLocation.DEVICE
    compute = ops.ComputeDevice.CPU if on_cpu else ops.ComputeDevice.CUDA
    specs = [(values, SIZE, place, compute) for values in CARDINALITIES]
    tables = ops.SplitTableBatchedEmbeddingBagsCodegen(specs, optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    offsets = torch.arange(len(specs) * BATCH + 1, device=device)
    dense = Dense(LowRankCrossNet(WIDTH, LAYERS, RANK)).to(device)
    optimiser = torch.optim.Adam(dense.parameters(), 3e-4, fused=True)
    return lambda ids: [tables(ids.flatten(), offsets)], dense, optimiser


def rows_per_second(name, precision, device, steps):
    embed, dense, optimiser = {"recipe": recipe, "plain": plain, "torchrec": torchrec}[name](device)
    ids, counts, labels = criteo_arrays((steps + WARM_UP) * BATCH)
    arrays = (ids, (counts / counts.max(axis=0)).astype(np.float32), labels.astype(np.float32))
    batches = zip(*(torch.from_numpy(array).to(device).split(BATCH) for array in arrays), strict=True)
    batches = [(ids.T.contiguous(), numbers, labels) for ids, numbers, labels in batches]
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    for step, (ids, numbers, labels) in enumerate(batches):
        if step == WARM_UP:
            labels.sum().item()  # which waits for the device
            started = time.perf_counter()
        x0 = torch.cat([numbers, *embed(ids)], dim=1).to(dtype)
        with torch.autocast(device.type, torch.bfloat16, enabled=precision == "bf16"):
            logits = dense(x0)
        loss = nn.functional.binary_cross_entropy_with_logits(logits.float(), labels)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    assert loss.isfinite()  # which also waits for the device
    return steps * BATCH / (time.perf_counter() - started)


if __name__ == "__main__":
    print(rows_per_second(sys.argv[1], sys.argv[2], torch.device(sys.argv[3]), int(sys.argv[4])))
