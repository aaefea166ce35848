"""The public functions and `Model`, which tie the parts together. Import them from `lowcross` itself."""

from lowcross.api.model import Model, load
from lowcross.api.runs import compare, plan, train, tune

__all__ = ["Model", "compare", "load", "plan", "train", "tune"]
