"""The weight view: what the cross layers' matrices say, without data and without forming down·up."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from lowcross.data.counters import FEATURES
from lowcross.data.encoder import Encoder
from lowcross.model.scorer import Scorer
from lowcross.nn.cross import CrossNet, VectorCrossNet

MOST_COLUMNS = 128
MOST_RANK = 2048  # past this, a layer's singular values take minutes


def _owners(encoder: Encoder, size: int) -> list[str | None]:
    """The raw column behind each element of x0. A pair's counter has none."""
    owners: list[str | None] = [item.column for item in encoder.scaled]
    if encoder.counters:
        by_slot = [item.column for item in encoder.embedded for _ in range(item.slots)]
        owners += [by_slot[slot] for slot in encoder.counters.slots for _ in range(FEATURES)]
        owners += [None] * (FEATURES * len(encoder.counters.pairs))
    return owners + [item.column for item in encoder.embedded for _ in range(size)]


def _factors(stack: nn.Module) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Each layer's `down` and `up` with the norms' scales folded in; at full rank, its matrix and None."""
    if isinstance(stack, VectorCrossNet):
        yield from ((weight[:, None], torch.ones(1, len(weight))) for weight in stack.weight.detach())
        return
    assert isinstance(stack, CrossNet)
    gain = torch.ones(stack.width)  # of the LayerNorm that the layer reads from
    for module in stack.layers:
        layer: Any = module
        scale = layer.batch_norm.scale().detach() if layer.batch_norm else 1
        if layer.low_rank:
            yield gain[:, None] * layer.down.detach(), layer.up.detach() * scale
        else:
            yield gain[:, None] * layer.weight.detach() * scale, None
        gain = layer.layer_norm.weight.detach() if layer.layer_norm else gain


def _stack(scorer: Scorer) -> nn.Module | None:
    return next((m for m in scorer.network.modules() if isinstance(m, CrossNet | VectorCrossNet)), None)


def block_norms(scorer: Scorer, names: list[str] | None = None) -> dict[tuple[str, str], list[float]]:
    """For each pair of columns and each layer, the Frobenius norm of their two blocks of down·up.

    Without `names`, the columns with the largest weights are taken. A stack behind the tower has no blocks.
    """
    stack = _stack(scorer)
    if stack is None or (scorer.settings.arrangement == "tower-first" and scorer.settings.tower):
        return {}
    layers, places = list(_factors(stack)), {name: [] for name in scorer.encoder.inputs}  # type: ignore[var-annotated]
    for index, owner in enumerate(_owners(scorer.encoder, scorer.network.embeddings.size)):
        places.get(owner or "", []).append(index)
    if names is None:
        sizes = sum(
            down.square().sum(dim=1) + (down if up is None else up).square().sum(dim=0) for down, up in layers
        )
        names = sorted(places, key=lambda name: -float(sizes[places[name]].sum()))[:MOST_COLUMNS]  # type: ignore[index]
    names = sorted(names)
    blocks, found = [places[name] for name in names], []
    for down, up in layers:
        if up is None:
            by_row = torch.stack([down[block].square().sum(dim=0) for block in blocks])
            squares = torch.stack([by_row[:, block].sum(dim=1) for block in blocks], dim=1)
        else:  # |down[a]·up[:, b]|² is the dot product of two rank × rank Gram matrices
            left = torch.stack([(down[block].T @ down[block]).flatten() for block in blocks])
            right = torch.stack([(up[:, block] @ up[:, block].T).flatten() for block in blocks])
            squares = left @ right.T
        found.append((squares + squares.T).clamp(min=0).sqrt())
    norms = torch.stack(found, dim=-1).tolist()
    return {(a, b): norms[i][j] for i, a in enumerate(names) for j, b in enumerate(names) if i < j}


def spectra(scorer: Scorer) -> list[dict[str, Any]]:
    """Each matrix layer's singular values, and whether its rank is too small, fits, or is wasted.

    Random initial weights have singular values too. A direction counts as used when it stands out
    from the largest that they would give.
    """
    stack, found = _stack(scorer), []
    if not isinstance(stack, CrossNet) or (stack.rank or stack.width) > MOST_RANK:
        return []
    rank, scale = stack.rank or stack.width, scorer.settings.init_scale
    ratio = min(rank / stack.width, 1)
    initial = 2 * scale if stack.rank is None else 2 * scale**2 / (1 + ratio) * (1 + 1.5 * ratio**0.5)
    for module, (down, up) in zip(stack.layers, _factors(stack), strict=True):
        layer: Any = module
        values = singular_values(down, up)
        learned = singular_values(*((layer.down, layer.up) if layer.low_rank else (layer.weight, None)))
        used = int((learned > max(1.1 * initial, 0.05 * float(learned[0]))).sum())
        verdict = "too small" if used >= 0.9 * rank else "wasted" if used <= rank / 4 else "fits"
        found.append({"rank": rank, "singular_values": values.tolist(), "used": used, "verdict": verdict})
    return found


@torch.no_grad()
def singular_values(down: Tensor, up: Tensor | None) -> Tensor:
    """Those of down·up, from the triangular factors of the two."""
    core = down if up is None else torch.linalg.qr(down).R @ torch.linalg.qr(up.T).R.T
    return torch.as_tensor(torch.linalg.svdvals(core))
