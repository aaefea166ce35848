"""Compiles and calls the kernels."""

import os
import re
import threading
import zlib
from collections.abc import Callable
from functools import cache
from importlib import import_module
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from numba.core.codegen import get_host_cpu_features

from lowcross.jit.cache import KernelCache

# A `Threaded` kernel keeps its sums by blocks of this many rows, so they do not depend on the thread count.
BLOCK = 64
# The instructions that Numba compiles for: the host's, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES says less.
_features = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
CPU_FEATURES = frozenset(name[1:] for name in _features.split(",") if name.startswith("+"))

_pool = threading.Lock()  # Numba's fallback thread pool aborts the process when two threads enter it at once
_first_process = os.getpid()


def is_forked() -> bool:
    """Whether this is a forked child, where OpenMP's threads are gone and waiting for them would hang."""
    return os.getpid() != _first_process


@cache
def _source_checksum(path: Path) -> int:
    """A checksum of a file of kernels, of every such file that it imports, and of its imported constants."""
    source = path.read_text(encoding="utf-8")
    parts: list[object] = [source]
    for module, names in re.findall(r"(?m)^from (lowcross[\w.]*) import (\([^)]*|.*)", source):
        if module.startswith("lowcross.jit."):
            parts.append(_source_checksum(path.with_stem(module.rpartition(".")[2])))
        else:
            parts += [getattr(import_module(module), name) for name in re.findall(r"\b[A-Z_\d]+\b", names)]
    return zlib.crc32(" ".join(map(str, parts)).encode())


# Reordered sums let loops vectorise. The flags that assume finite numbers stay off.
_OPTIONS = {
    "nogil": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract"},
    "no_cfunc_wrapper": True,
}


def _compile(function: Callable[..., Any], variant: str, **options: Any) -> Any:
    # Numba's cache tells functions apart by name, and watches their own file but not their callees' files.
    checksum = _source_checksum(Path(function.__code__.co_filename))
    function = FunctionType(function.__code__, function.__globals__)
    function.__qualname__ += f"_{variant}_{checksum:08x}"
    kernel = numba.njit(function, **_OPTIONS, **options)
    kernel._cache = KernelCache(function)
    return kernel


def serial(function: Callable[..., Any]) -> Any:
    """Compile a function that runs on the calling thread, without the GIL. It may make new arrays."""
    return _compile(function, "serial")


def in_place(function: Callable[..., Any]) -> Any:
    """The same for a function that only fills the arrays that it is given, which compiles much sooner."""
    return _compile(function, "serial", _nrt=False)


def inner(function: Callable[..., Any]) -> Any:
    """An `in_place` function that only other kernels call."""
    return numba.njit(function, no_cpython_wrapper=True, _nrt=False, **_OPTIONS)


def awaits_caching(kernel: Any) -> bool:
    """Whether a kernel has a cache, and is not in it yet."""
    return kernel._cache.awaits_kernel()


class Threaded:
    """A function with `prange` loops, compiled twice: for several threads, and as `serial` for one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        # Only explicit `prange` loops are parallel, since each such loop takes a second to compile.
        automatic = ["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"]
        self._parallel = _compile(function, "parallel", parallel=dict.fromkeys(automatic, False))
        self.serial = in_place(function)

    def run(self, threads: int, *arguments: Any) -> None:
        """Call the function on this many threads."""
        if is_forked():
            self.serial(*arguments)
            return
        with _pool:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            self._parallel(*arguments)
