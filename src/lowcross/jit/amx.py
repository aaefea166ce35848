"""Products of bfloat16 pairs on Intel's matrix units, AMX, which multiply 16 by 16 lanes at once."""

import ctypes
import itertools
import struct
import sys
from functools import cache
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from lowcross.jit.compiler import CPU_FEATURES, inner
from lowcross.jit.intrinsics import matrix
from lowcross.jit.product import LANES, VECTOR, transpose_square

HAS_AMX = {"amx-bf16", "avx512f"} <= CPU_FEATURES and sys.platform == "linux"
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18
# Palette 1, in which each of the eight registers has 16 rows of 64 bytes.
_CONFIGURATION = struct.pack("<B15x8H16x8B8x", 1, *[4 * VECTOR] * 8, *[VECTOR] * 8)


@cache
def may_use_amx() -> bool:
    """Ask Linux for the matrix registers. A process that touches them without asking is killed."""
    words = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return HAS_AMX and ctypes.CDLL(None).syscall(*words) == 0


def _issue(builder: Any, name: str, *operands: Any) -> None:
    """Add one instruction. A plain integer names a register."""
    values = [ir.IntType(8)(item) if isinstance(item, int) else item for item in operands]
    signature = ir.FunctionType(ir.VoidType(), [value.type for value in values])
    builder.call(cgutils.get_or_insert_function(builder.module, signature, f"llvm.x86.{name}"), values)


@intrinsic
def _configure(_context: Any) -> Any:
    """Shape this thread's registers. PyTorch may have shaped them otherwise since the last time."""

    def generate(context: Any, builder: Any, _signature: Any, _arguments: Any) -> Any:
        _issue(builder, "ldtilecfg", context.insert_const_bytes(builder.module, _CONFIGURATION))

    return numba.void(), generate


@intrinsic
def _release(_context: Any) -> Any:
    """Give the registers up, so that the system need not save them whenever it switches threads."""
    return numba.void(), lambda _context, builder, *_: _issue(builder, "tilerelease")


@intrinsic
def _multiply_square(_context: Any, left: Any, right: Any, out: Any, _row: Any, _add: Any) -> Any:
    """The square of a product whose corner is out[row, 0], summed in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (row, add), index = arguments[3:], ir.IntType(64)
        arrays = [context.make_array(signature.args[n])(context, builder, arguments[n]) for n in range(3)]

        def move(name: str, register: int, n: int, i: Any, j: Any) -> None:
            corner = cgutils.get_item_pointer(context, builder, signature.args[n], arrays[n], [i, j])
            stride = builder.extract_value(arrays[n].strides, 0)
            _issue(builder, name, register, builder.bitcast(corner, cgutils.voidptr_t), stride)

        # Registers 0 to 3 hold the square's quarters, 4 and 5 the left factor, and 6 and 7 the right.
        rows, columns = [row, builder.add(row, index(VECTOR))], [index(0), index(VECTOR)]
        quarters = list(enumerate(itertools.product(rows, columns)))
        with builder.if_else(add) as (adding, starting):
            with adding:
                for quarter, corner in quarters:
                    move("tileloadd64", quarter, 2, *corner)
            with starting:
                for quarter, _ in quarters:
                    _issue(builder, "tilezero", quarter)
        depth = builder.extract_value(arrays[1].shape, 0)
        with cgutils.for_range_slice(builder, index(0), depth, index(VECTOR)) as (at, _):
            for half in range(2):
                move("tileloadd64", 4 + half, 0, rows[half], at)
                move("tileloadd64", 6 + half, 1, at, columns[half])
            for quarter, _ in quarters:
                _issue(builder, "tdpbf16ps", quarter, 4 + quarter // 2, 6 + quarter % 2)
        for quarter, corner in quarters:
            move("tilestored64", quarter, 2, *corner)

    return numba.void(left, right, out, numba.int64, numba.boolean), generate


@inner
def amx_product(
    x: ndarray, panels: ndarray, weight: int, inputs: int, out: ndarray, outputs: int, add: int
) -> None:
    """out = x·weight, or with `add` out += x·weight."""
    _configure()
    for first in range(0, outputs, LANES):
        panel = matrix(panels, weight + first * inputs, inputs, LANES)
        columns = matrix(out, first, len(out), out.shape[1])
        for row in range(0, len(out), LANES):
            _multiply_square(x, panel, columns, row, add > 0)
    _release()


@inner
def amx_outer(
    x: ndarray, inputs: int, grad: ndarray, outputs: int, sums: ndarray, weight: int, spare: ndarray
) -> None:
    """Add x.T·grad to a weight's sums. x has LANES rows of pairs, and `spare` has room for a square."""
    _configure()
    transposed = matrix(spare, 0, LANES, LANES)
    for row in range(0, inputs, LANES):
        transpose_square(x, row, x.shape[1], spare, 0)
        for first in range(0, outputs, LANES):
            square = matrix(sums, weight + first * inputs + row * LANES, LANES, LANES)
            _multiply_square(transposed, matrix(grad, first, LANES, grad.shape[1]), square, 0, True)
    _release()
