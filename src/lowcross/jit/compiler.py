"""Compiles and calls the kernels, and holds the scalar operations that they share."""

import os
import re
import threading
import zlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numba
from llvmlite import ir
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic

# A thread takes this many rows at a time. Sums are kept by block, so they do not depend on the thread count.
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
    """A checksum of a file of kernels, and of every such file that it imports."""
    source = path.read_bytes()
    imported = re.findall(rb"(?m)^from lowcross\.jit\.(\w+) import", source)
    return zlib.crc32(source, sum(_source_checksum(path.with_stem(name.decode())) for name in imported))


def _compile(function: Callable[..., Any], parallel: bool) -> Any:
    # Numba's cache tells functions apart by name, and watches their own file but not their callees' files.
    checksum = _source_checksum(Path(function.__code__.co_filename))
    function = FunctionType(function.__code__, function.__globals__)
    function.__qualname__ += f"_{'parallel' if parallel else 'serial'}_{checksum:08x}"
    # Reordered sums let loops vectorise. The flags that assume finite numbers stay off.
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "fastmath": {"reassoc", "contract"}}
    if parallel:  # explicit `prange` loops only: each loop made parallel costs a second to compile
        automatic = ["comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil", "fusion"]
        options["parallel"] = dict.fromkeys(automatic, False)
    try:
        return numba.njit(function, cache=True, **options)
    except RuntimeError:  # neither the package's folder nor the user's cache can be written
        return numba.njit(function, **options)


def serial(function: Callable[..., Any]) -> Any:
    """Compile a function on arrays that runs on the calling thread, without the GIL."""
    return _compile(function, parallel=False)


class Threaded:
    """A function with `prange` loops, compiled twice: for several threads, and as `serial` for one."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.serial, self._parallel = serial(function), _compile(function, parallel=True)

    def run(self, threads: int, *arguments: Any) -> None:
        """Call the function on this many threads."""
        if is_forked():
            self.serial(*arguments)
            return
        with _pool:
            numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
            self._parallel(*arguments)


@intrinsic
def load(_context: Any, element: Any) -> Any:
    """An element of a float32 or bfloat16 array, as float32."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if element == numba.float32:
            return arguments[0]
        word = ir.IntType(32)
        return builder.bitcast(builder.shl(builder.zext(arguments[0], word), word(16)), ir.FloatType())

    return numba.float32(element), generate


@intrinsic
def store(_context: Any, array: Any, _value: Any) -> Any:
    """A float32 as an element of `array`: itself, or rounded to the nearest even bfloat16."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        if array.dtype == numba.float32:
            return arguments[1]
        word = ir.IntType(32)
        bits = builder.bitcast(arguments[1], word)
        odd = builder.and_(builder.lshr(bits, word(16)), word(1))
        rounded = builder.add(builder.add(bits, word(0x7FFF)), odd)
        return builder.trunc(builder.lshr(rounded, word(16)), ir.IntType(16))

    return array.dtype(array, numba.float32), generate


@intrinsic
def prefetch(_context: Any, array: Any, _row: Any) -> Any:
    """Start fetching the first cache line of `array[row]`, so that a later random access does not wait."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        fields = context.make_array(array)(context, builder, arguments[0])
        offset = builder.mul(arguments[1], builder.extract_value(fields.strides, 0))
        byte, word = ir.IntType(8).as_pointer(), ir.IntType(32)
        address = builder.gep(builder.bitcast(fields.data, byte), [offset])
        signature = ir.FunctionType(ir.VoidType(), [byte, word, word, word])
        hint = builder.module.declare_intrinsic("llvm.prefetch", [byte], signature)
        builder.call(hint, [address, word(0), word(3), word(1)])  # for reading, into every level, data

    return numba.void(array, numba.int64), generate
