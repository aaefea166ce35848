"""Click prediction with low-rank Deep & Cross Networks."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from lowcross.errors import InputError, JobError

if TYPE_CHECKING:
    from lowcross import nn as nn  # It needs an extra, so `import *` leaves it out.
    from lowcross.api.model import Model, load
    from lowcross.api.runs import compare, plan, train, tune

__version__ = "0.3.0"
__all__ = ["InputError", "JobError", "Model", "compare", "load", "plan", "train", "tune"]


def __getattr__(name: str) -> Any:
    # Each part is loaded on first use, so that scoring does not wait for PyTorch, nor the layer for Arrow.
    if name in ("nn", "sklearn"):
        return import_module(f"lowcross.{name}")
    if name in __all__:
        return getattr(
            import_module("lowcross.api.model" if name in ("Model", "load") else "lowcross.api.runs"), name
        )
    raise AttributeError(f"module 'lowcross' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
