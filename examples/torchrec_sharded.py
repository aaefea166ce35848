"""`CrossNet` inside TorchRec's sharded model, for embedding tables too large for one machine.

Run it with `torchrun --standalone --nproc-per-node 2 examples/torchrec_sharded.py`, with TorchRec installed.
TorchRec spreads the tables over the ranks and copies the dense part, the cross stack included, to each.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingBagConfig, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology

from lowcross.nn import CrossNet

FIELDS, VALUES, SIZE, BATCH = ["user", "item"], 50, 16, 512


class ClickModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        tables = [EmbeddingBagConfig(VALUES, SIZE, name, feature_names=[name]) for name in FIELDS]
        self.tables = EmbeddingBagCollection(tables, device=torch.device("meta"))
        self.dense = nn.Sequential(CrossNet(SIZE * len(FIELDS), 2, rank=8), nn.Linear(SIZE * len(FIELDS), 1))

    def forward(self, ids: KeyedJaggedTensor) -> Tensor:
        return self.dense(self.tables(ids).values()).squeeze(-1)


def sharded(model: ClickModel, device: torch.device) -> DistributedModelParallel:
    """Each table lives on one rank, and is updated during the backward pass."""
    _apply_optimizer_in_backward(torch.optim.Adagrad, model.tables.parameters(), {"lr": 0.1})
    planner = EmbeddingShardingPlanner(
        Topology(dist.get_world_size(), device.type),
        constraints={name: ParameterConstraints(sharding_types=["table_wise"]) for name in FIELDS},
    )
    plan = planner.collective_plan(model, [EmbeddingBagCollectionSharder()], dist.group.WORLD)
    return DistributedModelParallel(model, device=device, plan=plan)


def main() -> None:
    device = torch.device(f"cuda:{os.environ['LOCAL_RANK']}" if torch.cuda.is_available() else "cpu")
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(dist.get_rank())
    model = sharded(ClickModel(), device)
    optimiser = torch.optim.Adam(model.module.dense.parameters(), lr=0.01)
    for _ in range(200):
        ids = torch.randint(VALUES, (len(FIELDS), BATCH), device=device)
        clicks = (ids.sum(dim=0) % 2).float()  # neither id says anything alone
        logits = model(KeyedJaggedTensor(FIELDS, ids.flatten(), lengths=torch.ones_like(ids).flatten()))
        loss = nn.functional.binary_cross_entropy_with_logits(logits, clicks)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    weights = nn.utils.parameters_to_vector(model.module.dense.parameters()).detach()
    leaders = weights.clone()
    dist.broadcast(leaders, src=0)
    assert loss < 0.1 and torch.equal(weights, leaders), "the ranks did not learn one model"
    if dist.get_rank() == 0:
        print(f"{dist.get_world_size()} ranks learned the cross: log loss {loss:.4f}, from 0.6931.")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
