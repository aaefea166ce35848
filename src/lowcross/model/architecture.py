"""From settings and an encoder's sizes to a network."""

from typing import Any

import torch
from torch import nn

from lowcross.errors import InputError
from lowcross.nn.cross import CrossNet, VectorCrossNet
from lowcross.nn.embeddings import Embeddings, Layout
from lowcross.nn.network import Network
from lowcross.nn.tower import Tower
from lowcross.settings import Settings

CROSS_MODELS = ("lowrank", "full", "vector")


def build_network(settings: Settings, layout: Layout) -> Network:
    """A network with fresh weights."""
    size = 1 if settings.model == "lr" else settings.embedding_size
    # In these, no weight stands between the embeddings and the logit.
    direct = settings.model in ("lr", "fm", "deepfm")
    deviation = min(settings.embedding_init, 0.01) if direct else settings.embedding_init
    embeddings = Embeddings(layout, size, deviation, settings.curve_scale, settings.whiten > 0)
    branches, joined_width = _branches(settings, embeddings.width)
    network = Network(
        embeddings, branches, joined_width, settings.input_norm, settings.model in ("fm", "deepfm")
    )
    if settings.model == "lr":  # each embedding is a coefficient, so the head starts by adding them up
        with torch.no_grad():
            network.head.weight[:, layout.plain :] = 1
    return network


def _branches(settings: Settings, width: int) -> tuple[dict[str, nn.Module], int]:
    """The modules that the head reads, and the sum of their widths."""

    def tower() -> Tower:
        return Tower(width, settings.tower, settings.dropout, settings.tower_norm)

    if settings.model in ("lr", "fm"):
        return {"linear": nn.Identity()}, width
    if settings.model in CROSS_MODELS and (settings.arrangement == "cross-only" or not settings.tower):
        return {"cross": _cross(settings, width)}, width
    if not settings.tower:
        raise InputError(f"--model {settings.model} needs a --tower, such as 256,128.")
    top = settings.tower[-1]
    if settings.model == "mlp":
        return {"tower": tower()}, top
    if settings.model == "deepfm":
        return {"linear": nn.Identity(), "tower": tower()}, width + top
    if settings.arrangement == "cross-first":
        return {"stack": nn.Sequential(_cross(settings, width), tower())}, top
    if settings.arrangement == "tower-first":
        return {"stack": nn.Sequential(tower(), _cross(settings, top))}, top
    return {"cross": _cross(settings, width), "tower": tower()}, width + top


def _cross(settings: Settings, width: int) -> nn.Module:
    if settings.model == "vector":
        return VectorCrossNet(width, settings.cross_layers, settings.init_scale)
    norm: Any = None if settings.norm == "none" else settings.norm
    rank: Any = None if "full" in (settings.model, settings.rank) else settings.rank
    return CrossNet(
        width,
        settings.cross_layers,
        rank,
        norm,
        batch_norm_after=settings.batch_norm_after,
        dropout=settings.cross_dropout,
        init_scale=settings.init_scale,
    )


def outline_network(settings: Settings, layout: Layout) -> Network:
    """The network with shapes and no memory behind them.

    On this device `randn`, `normal_` and `eye` spend a second on imports, so the modules avoid them.
    """
    with torch.device("meta"):
        return build_network(settings, layout)


def cross_stack(network: Network) -> CrossNet | None:
    """The network's matrix cross stack, if it has one."""
    return next((module for module in network.modules() if isinstance(module, CrossNet)), None)


def count_parameters(network: Network) -> tuple[int, int]:
    """How many weights there are in all, and how many of them are embeddings."""
    total, embeddings = (sum(p.numel() for p in part.parameters()) for part in (network, network.embeddings))
    return total, embeddings
