"""Torch modules. They know sizes and nothing of data or optimisers, and importing them loads only PyTorch."""

from lowcross.errors import needs_extra

with needs_extra("torch", "lowcross.nn"):
    from lowcross.nn.cross import CrossNet

__all__ = ["CrossNet"]
