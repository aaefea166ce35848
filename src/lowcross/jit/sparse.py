"""Products whose left factor is mostly zeros, as a tower's activations and their gradients are.

ReLU and dropout leave a third of them or fewer. Each row of the left factor has a mask of the others, and
only the rows of the right factor that the mask names are read. The result is that of the dense product.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray, uint64

from lowcross.jit.compiler import inner
from lowcross.jit.intrinsics import matrix
from lowcross.jit.product import LANES, VECTOR, multiply_add, repeated

DEPTH = 64  # the bits of a mask
PANELS = 4  # are summed at once, which keeps the multipliers busy and the right factor in the nearest cache


@intrinsic
def _combine_rows(
    _context: Any,
    factors: Any,
    _mask: Any,
    right: Any,
    _right_apart: Any,
    out: Any,
    _out_apart: Any,
    _panels: Any,
    _add: Any,
) -> Any:
    """out = the sum of factors[k] * right[k] over each bit k of the mask, or with `add` out += that sum.

    A row of `right`, like `out`, is so many panels of LANES, which lie so far apart.
    """

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        _, mask, _, right_apart, _, out_apart, panels, add = arguments
        index, vector = ir.IntType(64), ir.VectorType(ir.FloatType(), VECTOR)

        def element(n: int, *at: Any) -> Any:
            array = context.make_array(signature.args[n])(context, builder, arguments[n])
            return cgutils.get_item_pointer(context, builder, signature.args[n], array, at)

        def vectors(first: Any, apart: Any, count: int) -> list[Any]:
            starts = [builder.gep(first, [builder.mul(apart, index(panel))]) for panel in range(count)]
            return [
                builder.bitcast(builder.gep(start, [index(half)]), vector.as_pointer())
                for start in starts
                for half in (0, VECTOR)
            ]

        def combine(count: int) -> None:
            sums = [cgutils.alloca_once_value(builder, vector(None)) for _ in range(2 * count)]
            left = cgutils.alloca_once_value(builder, mask)
            loop, end = builder.append_basic_block(), builder.append_basic_block()
            builder.cbranch(cgutils.is_not_null(builder, mask), loop, end)
            builder.position_at_end(loop)
            k = builder.cttz(bits := builder.load(left), cgutils.true_bit)
            factor = repeated(builder, builder.load(element(0, k)))
            for total, place in zip(sums, vectors(element(2, k, index(0)), right_apart, count), strict=True):
                lanes = builder.load(place, align=4)
                builder.store(multiply_add(builder, builder.load(total), factor, lanes), total)
            builder.store(bits := builder.and_(bits, builder.sub(bits, index(1))), left)
            builder.cbranch(cgutils.is_not_null(builder, bits), loop, end)
            builder.position_at_end(end)
            for total, place in zip(sums, vectors(element(4, index(0)), out_apart, count), strict=True):
                added = builder.fadd(builder.load(place, align=4), value := builder.load(total))
                builder.store(builder.select(add, added, value), place, align=4)

        for count in range(1, PANELS + 1):  # Registers cannot be counted at run time.
            with builder.if_then(builder.icmp_signed("==", panels, index(count))):
                combine(count)

    index = numba.int64
    return numba.void(factors, numba.uint64, right, index, out, index, index, numba.boolean), generate


@inner
def sparse_product(
    x: ndarray,
    panels: ndarray,
    weight: int,
    inputs: int,
    out: ndarray,
    outputs: int,
    add: int,
    spare: ndarray,
) -> None:
    """out = x·weight, or with `add` out += x·weight. `spare` has room for a mask for each row."""
    masks = spare.view(uint64)
    for start in range(0, inputs, DEPTH):
        block = matrix(x, start, len(x), x.shape[1])
        for i in range(len(x)):
            mask = uint64(0)
            for k in range(min(DEPTH, inputs - start)):
                mask |= uint64(block[i, k] != 0) << uint64(k)
            masks[i] = mask
        for first in range(0, outputs, PANELS * LANES):
            count = min(PANELS, (outputs - first) // LANES)
            panel = matrix(panels, weight + first * inputs + start * LANES, DEPTH, LANES)
            columns = matrix(out, first, len(out), out.shape[1])
            for i in range(len(x)):
                _combine_rows(
                    block[i], masks[i], panel, inputs * LANES, columns[i], LANES, count, add + start > 0
                )


@inner
def sparse_outer(
    x: ndarray, inputs: int, grad: ndarray, outputs: int, sums: ndarray, weight: int, spare: ndarray
) -> None:
    """Add x.T·grad to a weight's sums. x has DEPTH rows, and `spare` has room for as many masks."""
    masks = spare.view(uint64)
    for start in range(0, inputs, DEPTH):
        block, width = matrix(x, start, DEPTH, x.shape[1]), min(DEPTH, inputs - start)
        for j in range(width):
            masks[j] = 0
        for k in range(DEPTH):
            for j in range(width):
                masks[j] |= uint64(block[k, j] != 0) << uint64(k)
        transposed = block.T
        for first in range(0, outputs, PANELS * LANES):
            count = min(PANELS, (outputs - first) // LANES)
            columns = matrix(grad, first, DEPTH, grad.shape[1])
            panel = matrix(sums, weight + first * inputs + start * LANES, width, LANES)
            for j in range(width):
                _combine_rows(transposed[j], masks[j], columns, LANES, panel[j], inputs * LANES, count, True)
