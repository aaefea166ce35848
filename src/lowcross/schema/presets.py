"""Named sets of defaults, for `--preset`."""

from typing import Any

_DCN42 = {
    "cross_layers": 3,
    "norm": "batch",
    "embedding_size": 16,
    "tower": (256, 128, 64),
    "dropout": 0.3,
    "numbers": "scaled",
    "scaling": "minmax",
    "counters": False,
    "max_missing": 0.3,
    "min_count": 1,
    "identity_start": False,
    "embedding_init": 1.0,
    "whiten": 0.0,
    "optimiser": "dense",
    "learning_rate": 3e-4,
    "weight_decay": 1e-5,
    "batch_size": 1024,
    "epochs": 20,
    "monitor": "auc",
    "patience": 3.0,
    "validations": 1,
    "id_dropout": 0.0,
    "average": 0.0,
    "warmup": 0,
    "clip": 0.0,
    "precision": "fp32",
}
PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "dcn42": _DCN42,
    "dcn42-prose": _DCN42 | {"input_norm": True, "norm": "both"},
}
