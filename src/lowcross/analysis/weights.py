"""The weight view: what the cross layers' matrices say, without data and without forming down·up."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from lowcross.model.scorer import Scorer
from lowcross.network.forward import batch_norm
from lowcross.network.spec import CrossSpec
from lowcross.pipeline.pipeline import Pipeline

MOST_COLUMNS = 128
MOST_RANK = 2048  # Past this, a layer's singular values take minutes.

Factors = tuple[np.ndarray, np.ndarray | None]  # a layer's `down` and `up`; at full rank, its matrix and None


def _x0_columns(pipeline: Pipeline, embedding_size: int) -> dict[str, list[int]]:
    """The elements of x0 that come from each raw column. What is counted for a pair belongs to neither."""
    encoder, layout, credited = pipeline.encoder, pipeline.encoder.layout, pipeline.credited_columns()
    columns: dict[str, list[int]] = {name: [] for names in credited.values() for name in names}
    for item in encoder.fields:
        if len(names := credited[item.column]) == 1:
            columns[names[0]] += layout.x0_columns(item, embedding_size)
    counted, each = (encoder.counters.slots, encoder.counters.inputs) if encoder.counters else ((), 0)
    for index, slot in enumerate(counted):
        first = layout.counter_columns.start + each * index
        columns[layout.slot_fields[slot].column] += range(first, first + each)
    return columns


def _factors(scorer: Scorer, with_norms: bool = True) -> Iterator[Factors]:
    """The factors of each cross layer, by default with the scales of the norms folded in."""
    weights, (prefix, stack) = scorer.weights, scorer.spec.cross_stack()
    if not isinstance(stack, CrossSpec):
        vectors = weights[f"{prefix}.weight"] if stack else ()
        yield from ((vector[:, None], np.ones((1, len(vector)), np.float32)) for vector in vectors)
        return
    gain = np.ones((stack.width, 1), np.float32)  # of the LayerNorm that the layer reads from
    for layer in (f"{prefix}.layers.{index}" for index in range(stack.layers)):
        scale = batch_norm(weights, f"{layer}.batch_norm")[0] if with_norms and stack.batch_norm else 1
        if stack.rank:
            yield gain * weights[f"{layer}.down"], weights[f"{layer}.up"] * scale
        else:
            yield gain * weights[f"{layer}.weight"] * scale, None
        if with_norms and stack.layer_norm:
            gain = weights[f"{layer}.layer_norm.weight"][:, None]


def block_norms(
    pipeline: Pipeline, scorer: Scorer, names: list[str] | None = None
) -> dict[tuple[str, str], list[float]]:
    """For each pair of columns and each layer, the Frobenius norm of their two blocks of down·up.

    Without `names`, the columns with the largest weights are taken. A stack behind the tower has no blocks.
    """
    layers, places = list(_factors(scorer)), _x0_columns(pipeline, scorer.spec.embedding_size)
    if not layers or (scorer.settings.arrangement == "tower-first" and scorer.settings.tower):
        return {}
    if names is None:
        sizes = np.sum(
            [(down**2).sum(axis=1) + ((down if up is None else up) ** 2).sum(axis=0) for down, up in layers],
            axis=0,
        )
        names = sorted(places, key=lambda name: -sizes[places[name]].sum())[:MOST_COLUMNS]
    names = sorted(names)
    blocks, by_layer = [places[name] for name in names], []
    for down, up in layers:
        if up is None:
            by_row = np.stack([(down[block] ** 2).sum(axis=0) for block in blocks])
            squares = np.stack([by_row[:, block].sum(axis=1) for block in blocks], axis=1)
        else:  # |down[a]·up[:, b]|² is the dot product of two rank × rank Gram matrices.
            left = np.stack([(down[block].T @ down[block]).ravel() for block in blocks])
            right = np.stack([(up[:, block] @ up[:, block].T).ravel() for block in blocks])
            squares = left @ right.T
        by_layer.append(np.sqrt((squares + squares.T).clip(min=0)))
    norms = np.stack(by_layer, axis=-1).tolist()
    return {(a, b): norms[i][j] for i, a in enumerate(names) for j, b in enumerate(names) if i < j}


def spectra(scorer: Scorer) -> list[dict[str, Any]]:
    """Each matrix layer's singular values, and whether its rank is too small, fits, or is wasted.

    A direction counts as used when it stands out from what chance would give. Random starting weights can
    hide all that was learned, and then the verdict is "unclear".
    """
    stack, layers = scorer.spec.cross_stack()[1], []
    if not isinstance(stack, CrossSpec) or (stack.rank or stack.width) > MOST_RANK:
        return []
    rank, scale = stack.rank or stack.width, stack.init_scale
    ratio = min(rank / stack.width, 1)
    initial = 2 * scale if stack.rank is None else 2 * scale**2 / (1 + ratio) * (1 + 1.5 * ratio**0.5)
    # Where the product started at zero, all of it was learned, and the floor is the noise of the steps.
    from_zero = scorer.settings.identity_start and not stack.batch_norm
    floor, share = (0.05, 0.2) if from_zero else (1.1 * initial, 0.05)
    for normed, bare in zip(_factors(scorer), _factors(scorer, with_norms=False), strict=True):
        values, learned = singular_values(*normed), singular_values(*bare)
        used = int((learned > max(floor, share * learned[0])).sum())
        verdict = _verdict(used, rank) if used or from_zero else "unclear"
        layers.append({"rank": rank, "singular_values": values.tolist(), "used": used, "verdict": verdict})
    return layers


def _verdict(used: int, rank: int) -> str:
    return "too small" if used >= 0.9 * rank else "wasted" if used <= rank / 4 else "fits"


def singular_values(down: np.ndarray, up: np.ndarray | None) -> np.ndarray:
    """The singular values of down·up, layers from the triangular factors of the two."""
    core = down if up is None else np.linalg.qr(down).R @ np.linalg.qr(up.T).R.T
    return np.asarray(np.linalg.svdvals(core))
