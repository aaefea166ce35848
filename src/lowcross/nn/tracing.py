"""Tells whether a compiler, `torch.func` or a hook is watching. This holds the private calls to PyTorch."""

import torch
from torch import nn

_HOOKS = ("_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks")


def being_traced() -> bool:
    """Whether the caller must keep to operations that a tracer can see into."""
    # PyTorch has no public way to ask about `torch.func`. Without the private one, assume the worst.
    transformed = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or transformed()


def has_hooks(module: nn.Module) -> bool:
    """Whether calling the module or one of its children runs a hook, its own or a global one."""
    # These have no public names either, and a missing one counts as a hook.
    if any(getattr(nn.modules.module, f"_global{name}", True) for name in _HOOKS):
        return True
    return any(getattr(part, name, True) for part in (module, *module.children()) for name in _HOOKS)
