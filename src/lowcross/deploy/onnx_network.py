"""From x0 to the logit inside an ONNX graph. BatchNorm is folded into the weights beside it."""

from functools import reduce
from typing import Any

import numpy as np
import torch
from torch import nn

from lowcross.deploy.graph import Value, join
from lowcross.nn.cross import CrossNet, VectorCrossNet
from lowcross.nn.network import Network
from lowcross.nn.norm import BatchNorm
from lowcross.nn.tower import Tower


@torch.no_grad()
def logits(x0: Value, network: Network) -> Value:
    """(rows, width) -> (rows)"""
    x0 = _apply(x0, network.input_norm)
    joined = join([_apply(x0, branch) for branch in network.branches.values()])
    found = (joined @ _array(network.head.weight.T) + _array(network.head.bias)).columns(0)
    if network.pairwise is not None and network.embeddings.width > network.embeddings.plain:
        sizes = network.embeddings
        fields = x0.columns(np.arange(sizes.plain, sizes.width).reshape(-1, sizes.size))
        total = fields.sum(1)
        found = found + (total * total - (fields * fields).sum(1)).sum(1) * _array(network.pairwise)
    return found


def _array(tensor: torch.Tensor) -> np.ndarray:
    return tensor.detach().contiguous().numpy()


def _affine(norm: Any) -> tuple[Any, Any]:
    """A BatchNorm, or None, as a scale and a shift."""
    if norm is None:
        return 1.0, 0.0
    return norm.scale(), (norm.bias if norm.affine else 0) - norm.running_mean * norm.scale()


def _apply(x: Value, module: Any) -> Value:
    if isinstance(module, nn.Sequential):
        return reduce(_apply, module, x)
    if isinstance(module, BatchNorm):
        scale, shift = _affine(module)
        return x * _array(scale) + _array(shift)
    if isinstance(module, CrossNet):
        return reduce(lambda out, layer: _cross_layer(x, out, layer), module.layers, x)
    out = x
    if isinstance(module, VectorCrossNet):
        for weight, bias in zip(module.weight, module.bias, strict=True):
            out = x * (out @ _array(weight[:, None])) + _array(bias) + out
    elif isinstance(module, Tower):
        layers: Any = module.layers
        for index, layer in enumerate(layers):
            scale, shift = _affine(module.norms[index] if module.norms else None)
            out = (out @ _array(layer.weight.T * scale) + _array(layer.bias + shift)).op("Relu")
    else:
        assert isinstance(module, nn.Identity), f"no ONNX form for {module}"
    return out


def _cross_layer(x0: Value, x: Value, layer: Any) -> Value:
    scale, shift = _affine(None if layer.norm_after else layer.batch_norm)
    code, last = (x @ _array(layer.down), layer.up) if layer.low_rank else (x, layer.weight)
    x = x0 * (code @ _array(last * scale) + _array(layer.bias * scale + shift)) + x
    if layer.norm_after:
        x = _apply(x, layer.batch_norm)
    if norm := layer.layer_norm:
        x = x.op("LayerNormalization", _array(norm.weight), _array(norm.bias), epsilon=norm.eps)
    return x
