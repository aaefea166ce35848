"""The rules that fill in settings left at auto. They see only the shape of the training rows."""

from dataclasses import replace
from typing import Any

from lowcross.data.encoder import Encoder
from lowcross.settings import AUTO, Settings
from lowcross.training.hardware import choose_device, choose_precision


def adapt(settings: Settings, encoder: Encoder, rows: int, warm: bool = False) -> Settings:
    """Settings with every choice of training made."""
    large = rows >= 50_000
    device = choose_device(settings.device)
    chosen: dict[str, Any] = {
        "embedding_size": 16 if large else 8,
        "tower": (256, 128) if large else (128, 64),
        "dropout": 0.15,
        "epochs": 40,
        "batch_size": 1024 if large else 256,
        "learning_rate": 0.003,
        "weight_decay": 0.01,
        "embedding_rate": 0.03,
        "embedding_decay": 0.0 if warm else 2.0,
        "id_dropout": 10.0,
        "average": 1.0,
        "warmup": 20,
        "patience": 2.0 if large else 5.0,
        "validations": 2 if large else 1,
    }
    chosen = {name: value for name, value in chosen.items() if getattr(settings, name) == AUTO}
    return replace(
        settings, **chosen, device=str(device), precision=choose_precision(settings.precision, device)
    )
