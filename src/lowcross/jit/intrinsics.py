"""Small operations that Numba lacks, written in LLVM's own instructions. Only a kernel can call them."""

import os
import sys
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from lowcross.jit.product import repeated

_INDEX = ir.IntType(64)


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
def noise(_context: Any, _place: Any) -> Any:
    """Random bits that depend on nothing but a number. Numba's own arithmetic would widen them to 64."""

    def generate(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        word = ir.IntType(32)
        bits = builder.mul(arguments[0], word(0x9E3779B1))
        for shift, factor in ((15, 0x85EBCA6B), (13, 0xC2B2AE35)):
            bits = builder.mul(builder.xor(bits, builder.lshr(bits, word(shift))), word(factor))
        return bits

    return numba.uint32(numba.uint32), generate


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


@intrinsic
def eight_bytes(_context: Any, data: Any, _start: Any) -> Any:
    """data[start : start + 8] as one number, with the first byte highest."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        place = builder.gep(context.make_array(data)(context, builder, arguments[0]).data, [arguments[1]])
        word = builder.load(builder.bitcast(place, _INDEX.as_pointer()), align=1)
        return builder.bswap(word) if sys.byteorder == "little" else word

    return numba.uint64(data, numba.int64), generate


def _view(context: Any, builder: Any, kind: Any, data: Any, rows: Any, columns: Any) -> Any:
    view, size = context.make_array(kind)(context, builder), _INDEX(kind.dtype.bitwidth // 8)
    strides = [builder.mul(columns, size), size]
    context.populate_array(
        view, data=data, shape=[rows, columns], strides=strides, itemsize=size, meminfo=None
    )
    return view._getvalue()


@intrinsic
def matrix(_context: Any, memory: Any, _start: Any, _rows: Any, _columns: Any) -> Any:
    """memory[start:] as a (rows, columns) array. Unlike `reshape` it checks nothing, and costs nothing."""
    kind = numba.types.Array(memory.dtype, 2, "C")

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        flat = context.make_array(memory)(context, builder, arguments[0])
        return _view(context, builder, kind, builder.gep(flat.data, [arguments[1]]), *arguments[2:])

    return kind(memory, numba.int64, numba.int64, numba.int64), generate


@intrinsic
def matrix_at(_context: Any, _address: Any, element: Any, _rows: Any, _columns: Any) -> Any:
    """The same for the memory at an address, which holds elements of this type."""
    kind = numba.types.Array(element.dtype, 2, "C")

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        data = builder.inttoptr(arguments[0], context.get_data_type(kind.dtype).as_pointer())
        return _view(context, builder, kind, data, *arguments[2:])

    return kind(numba.int64, element, numba.int64, numba.int64), generate


@intrinsic
def add_scaled(
    _context: Any,
    out: Any,
    _row: Any,
    _column: Any,
    _factor: Any,
    x: Any,
    _x_row: Any,
    _x_column: Any,
    _count: Any,
) -> Any:
    """out[row, column:][:count] += factor * x[x_row, x_column:][:count], in float32.

    An embedding is too short for the loops that LLVM vectorises, so this goes eight at a time by hand.
    """

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        target, source = (
            cgutils.get_item_pointer(
                context, builder, kind, context.make_array(kind)(context, builder, array), at
            )
            for kind, (array, *at) in ((out, arguments[:3]), (x, arguments[4:7]))
        )
        factor, count = arguments[3], arguments[7]
        whole = builder.and_(count, _INDEX(-8))
        for lanes, start, stop in ((8, _INDEX(0), whole), (1, whole, count)):
            vector = ir.VectorType(ir.FloatType(), lanes)
            factors = repeated(builder, factor, lanes)
            with cgutils.for_range_slice(builder, start, stop, _INDEX(lanes)) as (at, _):
                to, of = (
                    builder.bitcast(builder.gep(array, [at]), vector.as_pointer())
                    for array in (target, source)
                )
                scaled = builder.fmul(factors, builder.load(of, align=4), flags=["contract"])
                builder.store(
                    builder.fadd(builder.load(to, align=4), scaled, flags=["contract"]), to, align=4
                )

    index = numba.int64
    return numba.void(out, index, index, numba.float32, x, index, index, index), generate


@intrinsic
def wait_for_all(_context: Any, arrivals: Any, _expected: Any) -> Any:
    """A barrier: add one to arrivals[0], and wait until the other threads have brought it to `expected`."""

    def generate(context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        counter = context.make_array(arrivals)(context, builder, arguments[0]).data
        name = "SwitchToThread" if os.name == "nt" else "sched_yield"
        give_way = cgutils.get_or_insert_function(builder.module, ir.FunctionType(ir.IntType(32), []), name)
        check, wait, done = (builder.append_basic_block() for _ in range(3))
        builder.atomic_rmw("add", counter, _INDEX(1), "acq_rel")
        builder.branch(check)
        builder.position_at_end(check)
        arrived = builder.load_atomic(counter, "acquire", 8, typ=_INDEX)
        builder.cbranch(builder.icmp_signed("<", arrived, arguments[1]), wait, done)
        builder.position_at_end(wait)
        builder.call(give_way, [])
        builder.branch(check)
        builder.position_at_end(done)

    return numba.void(arrivals, numba.int64), generate
