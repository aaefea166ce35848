"""A matrix product for tiles so small that they stay in the first-level cache, callable from a kernel.

BLAS cannot be told to fuse anything around a product, and on thin ones it spends half its time on memory.
"""

from typing import Any

import numba
from llvmlite import binding, ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray

from lowcross.kernels.cpu.jit import serial

# A patch of the result is ROWS by LANES: half of the vector registers, two for each row.
ROWS, LANES = (8, 32) if binding.get_host_cpu_features().get("avx512f") else (4, 16)


@intrinsic
def _patch(_context: Any, left: Any, right: Any, out: Any, _row: Any, _column: Any, _add: Any) -> Any:
    """The patch of `product` whose corner is out[row, column], summed in registers."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, index = ir.VectorType(ir.FloatType(), LANES), ir.IntType(64)
        (row, column, add), zeros = arguments[3:], vector(None)
        arrays = [context.make_array(signature.args[n])(context, builder, arguments[n]) for n in range(3)]

        def address(n: int, i: Any, j: Any, kind: Any = vector) -> Any:
            pointer = cgutils.get_item_pointer(context, builder, signature.args[n], arrays[n], [i, j])
            return builder.bitcast(pointer, kind.as_pointer())

        rows = [builder.add(row, index(offset)) for offset in range(ROWS)]
        sums = [cgutils.alloca_once_value(builder, zeros) for _ in rows]
        with cgutils.for_range(builder, builder.extract_value(arrays[1].shape, 0)) as loop:
            lanes = builder.load(address(1, loop.index, column), align=4)
            for i, total in zip(rows, sums, strict=True):
                factor = builder.load(address(0, i, loop.index, ir.FloatType()))
                first = builder.insert_element(zeros, factor, index(0))
                repeated = builder.shuffle_vector(first, zeros, ir.VectorType(ir.IntType(32), LANES)(None))
                term = builder.fmul(repeated, lanes, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), term, flags=["contract"]), total)
        for i, total in zip(rows, sums, strict=True):
            place, value = address(2, i, column), builder.load(total)
            added = builder.fadd(builder.load(place, align=4), value)
            builder.store(builder.select(add, added, value), place, align=4)

    return numba.void(left, right, out, numba.int64, numba.int64, numba.boolean), generate


@serial
def product(left: ndarray, right: ndarray, out: ndarray, add: bool) -> None:
    """out = left·right, or with `add` out += left·right.

    All are float32, `right` and `out` are contiguous, and `out`'s sides are multiples of LANES.
    """
    for row in range(0, out.shape[0], ROWS):
        for column in range(0, out.shape[1], LANES):
            _patch(left, right, out, row, column, add)
