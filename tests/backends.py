"""Steers the choice between the kernels and their plain twins."""

from contextlib import contextmanager
from inspect import signature
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from lowcross import kernels
from lowcross.kernels import checked, reference


def use_kernels(enabled):
    """Take the kernels for tensors of every size, or of none."""
    return patch.object(kernels, "SMALLEST_COMPILED", 1 if enabled else float("inf"))


@contextmanager
def meta_as_gpu():
    """Give the meta device, whose tensors cannot reach NumPy, a GPU's kernels. Yields those launched."""
    gpu, launched = pytest.importorskip("lowcross.kernels.gpu", exc_type=ImportError), set()

    def bind(kernel, _grid, *arguments, **sizes):
        signature(kernel.fn).bind(*arguments, **sizes)
        assert all(item.is_meta and item.is_contiguous() for item in arguments if torch.is_tensor(item))
        launched.add(kernel.fn.__name__)

    kernels_by_name = {name: getattr(gpu, name) for name in checked.examples(torch.float32)}
    backend = SimpleNamespace(**vars(reference) | kernels_by_name)
    backends = {(torch.device("meta"), dtype): backend for dtype in (torch.float32, torch.bfloat16)}
    with patch.object(gpu, "_launch", bind), patch.object(checked, "_backends", backends):
        yield launched
