"""Draws the weights that a network starts from."""

import math

import numpy as np

from lowcross.arrays import Arrays, aligned_zeros
from lowcross.dataset.prepare import Dataset
from lowcross.network.blocks import CrossSpec, TowerSpec, VectorCrossSpec
from lowcross.network.spec import ATTENTION, CURVES, POSITION, POSITION_SCALE, TABLE, WHITENING, NetworkSpec
from lowcross.schema.settings import ResolvedSettings

_SHARPNESS = 5.0  # of attention's softmax over cosines
_WHITENING_ROWS = 20_000


def initial_weights(spec: NetworkSpec, settings: ResolvedSettings, dataset: Dataset) -> Arrays:
    """Linear layers are drawn as PyTorch's are, and cross layers as `CrossNet`'s are."""
    random = np.random.default_rng(settings.seed)
    weights = {name: aligned_zeros(shape) for name, shape in spec.shapes().items()}

    def normal(name: str, deviation: float) -> None:
        random.standard_normal(dtype=np.float32, out=weights[name])
        weights[name] *= deviation

    def linear(prefix: str) -> None:
        bound = 1 / math.sqrt(weights[f"{prefix}.weight"].shape[1])
        for array in (weights[f"{prefix}.weight"], weights[f"{prefix}.bias"]):
            array[:] = random.uniform(-bound, bound, array.shape)

    for name in weights:
        if name.endswith(("norm.weight", "running_var")):
            weights[name][:] = 1
    # Where no weight stands between the embeddings and the logit, they must start small.
    for name in (TABLE, CURVES):
        normal(
            name, min(settings.embedding_init, 0.01) if "linear" in spec.branches else settings.embedding_init
        )
    for prefix, block, _ in spec.operations:
        if isinstance(block, TowerSpec):
            for index in range(len(block.sizes)):
                linear(f"{prefix}.layers.{index}")
        elif isinstance(block, VectorCrossSpec):
            normal(f"{prefix}.weight", block.init_scale * math.sqrt(2 / (block.width + 1)))
        elif isinstance(block, CrossSpec):
            for name, shape in block.shapes(prefix).items():
                if len(shape) == 2:
                    normal(name, block.init_scale * math.sqrt(2 / sum(shape)))
    linear("head")
    if settings.identity_start:
        _start_as_identity(spec, weights)
    rates = np.array(dataset.base_rates)
    weights["head.bias"][:] = np.log(rates / (1 - rates))
    if settings.model == "lr":  # Each embedding is a coefficient, so the head starts by adding them up.
        weights["head.weight"][:, spec.layout.dense :] = 1
    if "pairwise" in weights:
        weights["pairwise"][:] = 0.5
    if ATTENTION in weights:
        normal(ATTENTION, 0.3)
        weights[ATTENTION][:, 0] = _SHARPNESS
    if positions := dataset.labels.positions:
        weights[POSITION][:, 0] = np.divide(positions.terms, POSITION_SCALE)
    if whitened := spec.embeddings.whitened:
        sample = dataset.train.take("values", dataset.train.spaced(_WHITENING_ROWS))
        weights[WHITENING][:] = _whitening(sample[:, :whitened], settings.whiten)
    return weights


def _start_as_identity(spec: NetworkSpec, weights: Arrays) -> None:
    """Random crosses are noise that a small table never unlearns. So the stack begins by adding nothing."""
    prefix, stack = spec.cross_stack()
    if isinstance(stack, CrossSpec) and not stack.batch_norm:  # BatchNorm would blow the first step up again.
        for layer in range(stack.layers):
            weights[f"{prefix}.layers.{layer}.{'up' if stack.rank else 'weight'}"][:] = 0
    if "cross" in spec.branches:
        weights["head.weight"][:, : spec.width] = 0


def _whitening(numbers: np.ndarray, ridge: float) -> np.ndarray:
    """ZCA. Of all ways to decorrelate some numbers, it leaves each most like itself."""
    centred = numbers - numbers.mean(axis=0, dtype=np.float64)
    variances, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    return np.asarray(axes / np.sqrt(variances.clip(min=0) + ridge) @ axes.T)
