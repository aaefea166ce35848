"""Other libraries' cross weights, renamed and transposed to `CrossNet`'s."""

import re
from collections.abc import Callable, Mapping

from torch import Tensor

# A pattern for a peer's key, which captures the layer's number; our name; and the change of shape.
_KEYS: list[tuple[str, str, Callable[[Tensor], Tensor]]] = [
    (r"V_kernels\.(\d+)", "down", Tensor.t),  # TorchRec's LowRankCrossNet
    (r"W_kernels\.(\d+)", "up", Tensor.t),
    (r"kernels\.(\d+)", "weight", Tensor.t),  # TorchRec's CrossNet, and DeepCTR-Torch's once unstacked
    (r"bias\.(\d+)", "bias", Tensor.flatten),
    (r"cross_layers\.(\d+)\.weight", "weight", Tensor.t),  # FuxiCTR's CrossNetV2
    (r"cross_layers\.(\d+)\.bias", "bias", Tensor.flatten),
]
_KNOWN = "TorchRec's LowRankCrossNet and CrossNet, FuxiCTR's CrossNetV2, DeepCTR-Torch's CrossNet and its own"


def as_crossnet(state: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The state dict of a `CrossNet` that computes the same function."""
    if "layers.0.bias" in state:
        return dict(state)
    if "w.0.weight" in state and "b.0" in state:
        raise ValueError("torch-rechub's layer adds its bias outside the product, so it has no exact import")
    if state.keys() == {"kernels", "bias"}:
        state = {
            f"{name}.{index}": layer for name, stacked in state.items() for index, layer in enumerate(stacked)
        }
    renamed = {}
    for key, tensor in state.items():
        matches = [
            (match[1], name, turn) for pattern, name, turn in _KEYS if (match := re.fullmatch(pattern, key))
        ]
        if not matches or tensor.dim() > 2:
            raise ValueError(
                f"{key!r} is in no known layout. Give the state dict of the cross module alone;"
                f" CrossNet reads {_KNOWN}"
            )
        index, name, turn = matches[0]
        renamed[f"layers.{index}.{name}"] = turn(tensor)
    return renamed
