"""Vectors of `LANES` floats for numba.

They are LLVM's portable vector type, which LLVM spreads over the registers that the CPU has: two of AVX-512, four of
AVX2, eight of SSE or NEON. So speed never hangs on whether a loop was auto-vectorised, and no fast-math flag, which
would lose NaN and the infinities, is needed. Wherever a function takes a vector, a number stands for one full of it.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 32

_FLOATS_IN_CACHE_LINE = 16
_INT32 = ir.IntType(32)
_FLOATS = ir.VectorType(ir.FloatType(), LANES)
_DOUBLES = ir.VectorType(ir.DoubleType(), LANES)
_INTEGERS = ir.VectorType(_INT32, LANES)


class VectorType(types.Type):  # type: ignore[misc]
    def __init__(self, bits: int) -> None:
        super().__init__(f"torchrelay.float{bits}x{LANES}")
        self.bits = bits


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS if numba_type.bits == 32 else _DOUBLES)


_vector, _wide_vector = VectorType(32), VectorType(64)
_pointer = types.CPointer(types.float32)
_integer = types.int64


def _instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Make `emit(builder, *values)`, which writes LLVM IR, a function that compiled code calls without the builder."""

    def define(emit: Callable[..., Any]) -> Any:
        def convert(context: Any, builder: Any, value: Any, given: Any, wanted: Any) -> Any:
            if wanted == _vector and given != _vector:
                return _broadcast(builder, context.cast(builder, value, given, types.float32))
            return context.cast(builder, value, given, wanted)

        def generate(context: Any, builder: Any, signature: Any, packed: Any) -> Any:
            arguments = zip(cgutils.unpack_tuple(builder, packed[0]), signature.args[0], parameters, strict=True)
            value = emit(builder, *(convert(context, builder, *argument) for argument in arguments))
            return context.get_dummy_value() if result == types.void else value

        def typed(_context: Any, *given: Any) -> Any:
            return result(types.StarArgTuple.from_types(given)), generate

        typed.__name__ = emit.__name__
        return intrinsic(typed)

    return define


def _shuffle(builder: Any, value: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(value, value, ir.Constant(ir.VectorType(_INT32, len(lanes)), list(lanes)))


def _broadcast(builder: Any, scalar: Any) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(scalar.type, 1), None), scalar, _INT32(0))
    return _shuffle(builder, single, [0] * LANES)


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    function_type = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, function_type, name), arguments)


def _address(builder: Any, pointer: Any, index: Any, vector_type: Any = _FLOATS) -> Any:
    return builder.bitcast(builder.gep(pointer, [index]), vector_type.as_pointer())


def _first_lanes(builder: Any, count: Any, width: int = LANES) -> Any:
    places = _INTEGERS([lane % width for lane in range(LANES)])
    return builder.icmp_signed("<", places, _broadcast(builder, builder.trunc(count, _INT32)))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", a, b), b, a)


def _fold(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
    while (half := value.type.count // 2) > 0:
        value = combine(_shuffle(builder, value, range(half)), _shuffle(builder, value, range(half, 2 * half)))
    return builder.extract_element(value, _INT32(0))


def _overload_operator(function: Any, name: str) -> None:
    apply = _instruction(_vector, _vector, _vector)(lambda builder, a, b: getattr(builder, name)(a, b))
    overload(function)(lambda a, b: (lambda a, b: apply(a, b)) if _vector in (a, b) else None)


_overload_operator(operator.add, "fadd")
_overload_operator(operator.sub, "fsub")
_overload_operator(operator.mul, "fmul")
_overload_operator(operator.truediv, "fdiv")


@_instruction(_vector, _vector)
def splat(builder: Any, value: Any) -> Any:
    return value


@_instruction(_vector, _vector, _vector, _vector)
def multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, rounded once or twice as the CPU allows."""
    return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, a, b, c)


@_instruction(_vector, _vector, _vector)
def maximum(builder: Any, a: Any, b: Any) -> Any:
    """The larger in each lane, or `a` if either is NaN."""
    return _larger(builder, a, b)


@_instruction(_vector, _vector, _vector)
def minimum(builder: Any, a: Any, b: Any) -> Any:
    """The smaller in each lane, or `a` if either is NaN."""
    return builder.select(builder.fcmp_ordered(">", a, b), b, a)


@_instruction(types.float32, _vector)
def lane_sum(builder: Any, value: Any) -> Any:
    return _fold(builder, value, builder.fadd)


@_instruction(_wide_vector, _vector)
def widen(builder: Any, value: Any) -> Any:
    """The same values in float64, to which `wide_add` can add."""
    return builder.fpext(value, _DOUBLES)


@_instruction(_wide_vector, _wide_vector, _vector)
def wide_add(builder: Any, sums: Any, value: Any) -> Any:
    return builder.fadd(sums, builder.fpext(value, _DOUBLES))


@_instruction(types.float64, _wide_vector)
def wide_lane_sum(builder: Any, sums: Any) -> Any:
    return _fold(builder, sums, builder.fadd)


@_instruction(types.float32, _vector)
def lane_maximum(builder: Any, value: Any) -> Any:
    return _fold(builder, value, lambda a, b: _larger(builder, a, b))


@_instruction(_vector, _vector, _integer, _vector)
def first_lanes(builder: Any, value: Any, count: Any, fill: Any) -> Any:
    """`value` in the first `count` lanes and `fill` in the others."""
    return builder.select(_first_lanes(builder, count), value, fill)


@_instruction(_vector, _vector)
def low_bits_as_exponent(builder: Any, value: Any) -> Any:
    """The float whose exponent field holds the lowest bits of `value`."""
    return builder.bitcast(builder.shl(builder.bitcast(value, _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS)


@_instruction(_vector, _vector)
def exponent_field(builder: Any, value: Any) -> Any:
    """The biased exponent of a positive number, as a float."""
    return builder.sitofp(builder.lshr(builder.bitcast(value, _INTEGERS), _INTEGERS([23] * LANES)), _FLOATS)


@_instruction(_vector, _pointer, _integer)
def load(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.load(_address(builder, pointer, index), align=4)


@_instruction(types.void, _pointer, _integer, _vector)
def store(builder: Any, pointer: Any, index: Any, value: Any) -> None:
    builder.store(value, _address(builder, pointer, index), align=4)


@_instruction(_vector, _pointer, _integer, _integer)
def load_first(builder: Any, pointer: Any, index: Any, count: Any) -> Any:
    """Read fewer than `LANES` floats, and touch no memory after them. The other lanes are zero."""
    address, mask = _address(builder, pointer, index), _first_lanes(builder, count)
    return _call(builder, f"llvm.masked.load.v{LANES}f32.p0", _FLOATS, address, _INT32(4), mask, _FLOATS(None))


@_instruction(types.void, _pointer, _integer, _vector, _integer)
def store_first(builder: Any, pointer: Any, index: Any, value: Any, count: Any) -> None:
    """Write fewer than `LANES` floats."""
    address, mask = _address(builder, pointer, index), _first_lanes(builder, count)
    _call(builder, f"llvm.masked.store.v{LANES}f32.p0", ir.VoidType(), value, address, _INT32(4), mask)


@_instruction(types.void, _pointer, _integer)
def prefetch(builder: Any, pointer: Any, index: Any) -> None:
    """Start to bring the vector at `index` into the cache. Any address is harmless."""
    for line in range(0, LANES, _FLOATS_IN_CACHE_LINE):
        address = _address(builder, pointer, builder.add(index, index.type(line)), ir.IntType(8))
        for_reading, into_every_level, as_data = _INT32(0), _INT32(3), _INT32(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, into_every_level, as_data)


class PackedRows(NamedTuple):
    """Instructions for a vector that holds several rows, each in as many lanes."""

    load: Any  # (pointer, index, row length)
    store: Any  # (pointer, index, row length, value)
    masked: Any  # (value, row length, fill): `fill` in the lanes beyond each row's length
    maximum: Any  # (value): each row's, in all its lanes
    store_sums: Any  # (pointer, index, value): one float for each row
    load_per_row: Any  # (pointer, index): one float for each row, in all its lanes


def packed_rows(width: int) -> PackedRows:
    count, lanes = LANES // width, range(LANES)
    row_type, sums_type = ir.VectorType(ir.FloatType(), width), ir.VectorType(ir.FloatType(), count)

    def addresses(builder: Any, pointer: Any, index: Any, length: Any) -> list[Any]:
        starts = (builder.add(index, builder.mul(length, length.type(row))) for row in range(count))
        return [_address(builder, pointer, start, row_type) for start in starts]

    def butterfly(builder: Any, value: Any, combine: Callable[[Any, Any], Any]) -> Any:
        for bit in reversed(range(width.bit_length() - 1)):
            value = combine(value, _shuffle(builder, value, [lane ^ 1 << bit for lane in lanes]))
        return value

    @_instruction(_vector, _pointer, _integer, _integer)
    def load_rows(builder: Any, pointer: Any, index: Any, length: Any) -> Any:
        if width == 2:  # Such rows have no padding.
            return builder.load(_address(builder, pointer, index), align=4)
        parts = [builder.load(address, align=4) for address in addresses(builder, pointer, index, length)]
        while len(parts) > 1:
            both = ir.VectorType(_INT32, 2 * parts[0].type.count)(list(range(2 * parts[0].type.count)))
            parts = [builder.shuffle_vector(a, b, both) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    @_instruction(types.void, _pointer, _integer, _integer, _vector)
    def store_rows(builder: Any, pointer: Any, index: Any, length: Any, value: Any) -> None:
        if width == 2:
            builder.store(value, _address(builder, pointer, index), align=4)
            return
        for row, address in enumerate(addresses(builder, pointer, index, length)):
            builder.store(_shuffle(builder, value, range(row * width, (row + 1) * width)), address, align=4)

    @_instruction(_vector, _vector, _integer, _vector)
    def masked(builder: Any, value: Any, length: Any, fill: Any) -> Any:
        return builder.select(_first_lanes(builder, length, width), value, fill)

    @_instruction(_vector, _vector)
    def row_maximum(builder: Any, value: Any) -> Any:
        return butterfly(builder, value, lambda a, b: _larger(builder, a, b))

    @_instruction(types.void, _pointer, _integer, _vector)
    def store_sums(builder: Any, pointer: Any, index: Any, value: Any) -> None:
        sums = _shuffle(builder, butterfly(builder, value, builder.fadd), lanes[::width])
        builder.store(sums, _address(builder, pointer, index, sums_type), align=4)

    @_instruction(_vector, _pointer, _integer)
    def load_per_row(builder: Any, pointer: Any, index: Any) -> Any:
        values = builder.load(_address(builder, pointer, index, sums_type), align=4)
        return _shuffle(builder, values, [lane // width for lane in lanes])

    return PackedRows(load_rows, store_rows, masked, row_maximum, store_sums, load_per_row)


@_instruction(_pointer, _integer)
def floats_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.FloatType().as_pointer())


@_instruction(types.CPointer(_integer), _integer)
def integers_at(builder: Any, address: Any) -> Any:
    return builder.inttoptr(address, ir.IntType(64).as_pointer())


@_instruction(_pointer, _pointer, _integer)
def offset(builder: Any, pointer: Any, index: Any) -> Any:
    return builder.gep(pointer, [index])


@_instruction(_integer, types.CPointer(_integer), _integer)
def take_ticket(builder: Any, counters: Any, index: Any) -> Any:
    """Add one to a counter that threads share, and return what it held before."""
    return builder.atomic_rmw("add", builder.gep(counters, [index]), ir.IntType(64)(1), "monotonic")
