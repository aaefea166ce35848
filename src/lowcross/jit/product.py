"""A matrix product for tiles so small that they stay in the first-level cache, callable from a kernel.

BLAS cannot be told to fuse anything around a product, and on thin ones it spends half its time on memory.
"""

import itertools
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from lowcross.jit.compiler import CPU_FEATURES

# A patch of the result is ROWS by two vectors, which takes half of the registers.
ROWS, VECTOR = (8, 16) if "avx512f" in CPU_FEATURES else (4, 8)
LANES = 2 * VECTOR
# AMD's cores multiply pairs of bfloat16 as fast as single float32. Intel's leave that to their AMX units.
HAS_FAST_PAIRS = "avx512bf16" in CPU_FEATURES and "amx-bf16" not in CPU_FEATURES


def multiply_add(builder: Any, total: Any, left: Any, right: Any) -> Any:
    """total + left * right on vectors. An integer lane is a pair of bfloat16, and both products are added."""
    if left.type == total.type:
        return builder.fadd(total, builder.fmul(left, right, flags=["contract"]), flags=["contract"])
    signature = ir.FunctionType(total.type, [total.type, left.type, right.type])
    dot = cgutils.get_or_insert_function(builder.module, signature, "llvm.x86.avx512bf16.dpbf16ps.512")
    return builder.call(dot, [total, left, right])


def repeated(builder: Any, value: Any, lanes: int = VECTOR) -> Any:
    """A vector with this value in every lane."""
    first = builder.insert_element(ir.VectorType(value.type, lanes)(None), value, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), lanes)(None))


@intrinsic
def multiply_patch(_context: Any, left: Any, right: Any, out: Any, _row: Any, _column: Any, _add: Any) -> Any:
    """The patch of a product whose corner is out[row, column], summed in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (row, column, add), index = arguments[3:], ir.IntType(64)
        arrays = [context.make_array(signature.args[n])(context, builder, arguments[n]) for n in range(3)]

        def element(n: int, i: Any, j: Any) -> Any:
            return cgutils.get_item_pointer(context, builder, signature.args[n], arrays[n], [i, j])

        def vector(n: int, i: Any, j: Any) -> Any:
            kind = ir.VectorType(context.get_data_type(signature.args[n].dtype), VECTOR)
            return builder.bitcast(element(n, i, j), kind.as_pointer())

        rows = [builder.add(row, index(offset)) for offset in range(ROWS)]
        columns = [column, builder.add(column, index(VECTOR))]
        zeros = ir.VectorType(ir.FloatType(), VECTOR)(None)
        sums = {(i, j): cgutils.alloca_once_value(builder, zeros) for i in rows for j in columns}
        with cgutils.for_range(builder, builder.extract_value(arrays[1].shape, 0)) as loop:
            for (i, j), total in sums.items():
                lanes = builder.load(vector(1, loop.index, j), align=4)
                factor = repeated(builder, builder.load(element(0, i, loop.index)))
                builder.store(multiply_add(builder, builder.load(total), factor, lanes), total)
        for (i, j), total in sums.items():
            place, value = vector(2, i, j), builder.load(total)
            added = builder.fadd(builder.load(place, align=4), value)
            builder.store(builder.select(add, added, value), place, align=4)

    return numba.void(left, right, out, numba.int64, numba.int64, numba.boolean), generate


@intrinsic
def pair(_context: Any, matrix: Any, _low: Any, _high: Any, buffer: Any, _to: Any) -> Any:
    """Round two vectors of the matrix to bfloat16, and store them as one of pairs. Offsets are flat."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        words = ir.VectorType(ir.IntType(32), VECTOR)

        def vector(kind: Any, array: Any, offset: Any) -> Any:
            data = context.make_array(kind)(context, builder, array).data
            return builder.bitcast(builder.gep(data, [offset]), words.as_pointer())

        low, high = (builder.load(vector(matrix, arguments[0], at), align=4) for at in arguments[1:3])
        low, high = (builder.add(bits, words(0x8000)) for bits in (low, high))
        pairs = builder.or_(builder.lshr(low, words(16)), builder.and_(high, words(0xFFFF0000)))
        builder.store(pairs, vector(buffer, *arguments[3:]), align=4)

    return numba.void(matrix, numba.int64, numba.int64, buffer, numba.int64), generate


@intrinsic
def transpose_square(_context: Any, source: Any, _start: Any, _stride: Any, target: Any, _to: Any) -> Any:
    """Transpose a square of LANES by LANES words into a contiguous one. Offsets are flat."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        (read, start, apart, written, to), index = arguments, ir.IntType(64)

        def vector(kind: Any, array: Any, offset: Any, stride: Any, row: int, column: int) -> Any:
            data = builder.gep(context.make_array(kind)(context, builder, array).data, [offset])
            place = builder.gep(data, [builder.add(builder.mul(stride, index(row)), index(column))])
            return builder.bitcast(place, ir.VectorType(ir.FloatType(), VECTOR).as_pointer())

        half, lanes = VECTOR // 2, ir.VectorType(ir.IntType(32), VECTOR)
        zips = [
            lanes([first + lane // 2 + lane % 2 * VECTOR for lane in range(VECTOR)]) for first in (0, half)
        ]
        for top, left in itertools.product((0, VECTOR), repeat=2):
            rows = [
                builder.load(vector(source, read, start, apart, top + i, left), align=4)
                for i in range(VECTOR)
            ]
            for _ in range(half.bit_length()):  # So many perfect shuffles make a transposition.
                rows = [
                    builder.shuffle_vector(rows[i], rows[half + i], order)
                    for i in range(half)
                    for order in zips
                ]
            for i, row in enumerate(rows):
                builder.store(row, vector(target, written, to, index(LANES), left + i, top), align=4)

    return numba.void(source, numba.int64, numba.int64, target, numba.int64), generate
