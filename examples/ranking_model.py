"""`CrossNet` inside a ranking model of your own: plain PyTorch, and a pairwise loss.

Run it with `python examples/ranking_model.py`. A user likes an item when their hidden tastes agree,
which no sum of a user's score and an item's can express.
"""

import torch
from torch import Tensor, nn

from lowcross.nn import CrossNet

USERS, ITEMS, SIZE = 100, 80, 8


class Ranker(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, SIZE), nn.Embedding(ITEMS, SIZE)
        self.cross = CrossNet(2 * SIZE, layers=2, rank=8)
        self.head = nn.Linear(2 * SIZE, 1)

    def forward(self, users: Tensor, candidates: Tensor) -> Tensor:
        """(batch,) and (batch, candidates) -> scores, (batch, candidates)."""
        x0 = torch.cat([self.users(users[:, None].expand_as(candidates)), self.items(candidates)], dim=-1)
        return self.head(self.cross(x0)).squeeze(-1)  # the layer takes any leading dimensions


def main() -> float:
    torch.manual_seed(0)
    liking = torch.randn(USERS, 3) @ torch.randn(3, ITEMS)
    model = Ranker()
    optimiser = torch.optim.Adam(model.parameters(), lr=0.02)
    for _ in range(300):
        users, pairs = torch.randint(USERS, (256,)), torch.randint(ITEMS, (256, 2))
        preference = liking[users[:, None], pairs].diff(dim=1).sign()
        margin = model(users, pairs).diff(dim=1) * preference
        optimiser.zero_grad()
        nn.functional.softplus(-margin).mean().backward()
        optimiser.step()
    right = float((margin > 0).float().mean())
    print(f"{right:.0%} of the last batch's pairs are in the right order.")
    return right


if __name__ == "__main__":
    main()
