"""Tells whether a compiler or `torch.func` is watching. This holds the package's one private PyTorch call."""

import torch


def being_traced() -> bool:
    """Whether the caller must keep to operations that a tracer can see into."""
    # PyTorch has no public way to ask about `torch.func`. Without the private one, assume the worst.
    transformed = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or transformed()
