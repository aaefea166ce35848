"""Helpers for NumPy arrays: saving them as a safetensors file, and keeping their memory at hand."""

import errno
import math
import os
import re
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import save_file

Arrays = dict[str, np.ndarray]
_CACHE_LINE = 64  # bytes


def save_arrays(arrays: Mapping[str, np.ndarray], path: Path, metadata: dict[str, str] | None = None) -> None:
    """Write the file. A failed write, as on a full disk, is an `OSError` like any other."""
    try:
        save_file({name: np.asarray(array, order="C") for name, array in arrays.items()}, path, metadata)
    except SafetensorError as error:
        code = re.search(r"\(os error (\d+)\)", str(error)) if os.name == "posix" else None
        number, reason = (int(code[1]), os.strerror(int(code[1]))) if code else (errno.EIO, str(error))
        raise OSError(number, reason, str(path)) from None


def unique(values: np.ndarray) -> np.ndarray:
    """`np.unique` of integers. It sorts them, which is many times quicker than NumPy's own way."""
    ordered = np.sort(values)
    return np.asarray(ordered[np.diff(ordered, prepend=~ordered[:1]) != 0])


@cache
def reuse_freed_memory() -> None:
    """Once it has freed a large block, glibc keeps freed memory for reuse instead of faulting it in anew."""
    np.empty(30 << 20, np.uint8)


def aligned_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """An array of float32 that starts on a cache line, which NumPy does not promise."""
    size = math.prod(shape)
    memory = np.zeros(size + _CACHE_LINE // 4, np.float32)
    start = -memory.ctypes.data % _CACHE_LINE // 4
    return memory[start : start + size].reshape(shape)
