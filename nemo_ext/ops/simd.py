"""Explicit SIMD vectors for numba, so that speed does not depend on what LLVM's loop vectoriser can prove.

A vector holds `LANES` float32 or uint32 values and takes the usual operators; a scalar operand is broadcast.
Memory is reached through raw pointers (`at`), which cost no reference counting and no index wrap-around.
"""

import math
import operator
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from nemo_ext.ops.dropout import BITS, FIRST_FACTOR, SECOND_FACTOR, STRIDE
from nemo_ext.ops.numba_tools import inlined

_FEATURES = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8

_INDEX = ir.IntType(32)
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INDEX, LANES)

_MASK = ir.VectorType(ir.IntType(1), LANES)
_POINTER = types.CPointer(types.float32)

# Past this the sigmoid is 0 or 1. Tiny results would turn subnormal, which slows the next matrix product.
_SATURATED = 40.0

_LARGEST_POWER = 87.0

_ONE, _SQRT_HALF, _MANTISSA = 0x3F800000, 0x3F3504F3, 0x007FFFFF
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float32's low bits
_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH


class Vector(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(name=f"{element}x{LANES}")


floats, words = Vector(types.float32), Vector(types.uint32)


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, _FLOATS if vector == floats else _WORDS)


def _shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(_WORDS, lanes))


def _broadcast(context: Any, builder: Any, value: Any, source: Any, vector: Vector) -> Any:
    if source == vector:
        return value
    undefined = ir.Constant(context.get_value_type(vector), ir.Undefined)
    single = builder.insert_element(undefined, context.cast(builder, value, source, vector.element), _INDEX(0))
    return _shuffle(builder, single, undefined, [0] * LANES)


def _define(operation: Any, on_floats: str = "", on_words: str = "") -> None:
    def result_type(left: Any, right: Any) -> Vector | None:
        vectors = {operand for operand in (left, right) if isinstance(operand, Vector)}
        return vectors.pop() if len(vectors) == 1 else None

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector = signature.return_type
        operands = [_broadcast(context, builder, *pair, vector) for pair in zip(args, signature.args, strict=True)]
        if vector == words:
            return getattr(builder, on_words)(*operands)
        # Fused multiply-add only: reassociation would make a row's result depend on its neighbours.
        return getattr(builder, on_floats)(*operands, flags=("contract",))

    type_callable(operation)(lambda context: result_type)
    for operands in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(operation, *operands)(lower)


_define(operator.add, "fadd", "add")
_define(operator.sub, "fsub", "sub")
_define(operator.mul, "fmul", "mul")
_define(operator.truediv, "fdiv")
_define(operator.and_, on_words="and_")
_define(operator.xor, on_words="xor")
_define(operator.rshift, on_words="lshr")


def _vector_address(builder: Any, pointer: Any, offset: Any) -> Any:
    return builder.bitcast(builder.gep(pointer, [offset]), _FLOATS.as_pointer())


@intrinsic
def at(typing: Any, memory: Any, offset: Any) -> Any:
    """A pointer `offset` elements into a contiguous array or past a pointer. It does not keep the array alive."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        base = (
            context.make_array(memory)(context, builder, args[0]).data if isinstance(memory, types.Array) else args[0]
        )
        return builder.gep(base, [args[1]])

    return types.CPointer(memory.dtype)(memory, types.intp), lower


@intrinsic
def aligned(typing: Any, pointer: Any) -> Any:
    """The first address from `pointer` on at which no vector straddles two cache lines."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.ptrtoint(args[0], cgutils.intp_t)
        rounded = builder.and_(builder.add(address, address.type(4 * LANES - 1)), address.type(-4 * LANES))
        return builder.inttoptr(rounded, args[0].type)

    return pointer(pointer), lower


@intrinsic
def load(typing: Any, pointer: Any, offset: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_vector_address(builder, *args), align=4, typ=_FLOATS)

    return floats(_POINTER, types.intp), lower


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _vector_address(builder, *args[:2]), align=4)

    return types.void(_POINTER, types.intp, floats), lower


@intrinsic
def prefetch(typing: Any, pointer: Any, offset: Any) -> Any:
    """Ask for a cache line that is about to be written. Any address is safe."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
        builder.call(function, [address, _INDEX(1), _INDEX(2), _INDEX(1)])

    return types.void(pointer, types.intp), lower


@intrinsic
def splat(typing: Any, value: Any) -> Any:
    return floats(value), lambda context, builder, _, args: _broadcast(context, builder, args[0], value, floats)


@intrinsic
def lane_numbers(typing: Any) -> Any:
    return words(), lambda *_: ir.Constant(_WORDS, list(range(LANES)))


@intrinsic
def reinterpret(typing: Any, value: Any) -> Any:
    """The same bits as the other kind of vector."""
    result = words if value == floats else floats
    return result(value), lambda context, builder, _, args: builder.bitcast(args[0], context.get_value_type(result))


@intrinsic
def signed_to_floats(typing: Any, value: Any) -> Any:
    return floats(words), lambda context, builder, _, args: builder.sitofp(args[0], _FLOATS)


@intrinsic
def sqrt(typing: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        shape = ir.FunctionType(_FLOATS, [_FLOATS])
        return builder.call(cgutils.get_or_insert_function(builder.module, shape, f"llvm.sqrt.v{LANES}f32"), args)

    return floats(floats), lower


@intrinsic
def clamp_min(typing: Any, value: Any, floor: Any) -> Any:
    """Raise each lane to `floor`, keeping NaN as `torch.clamp` does."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args), args[1], args[0])

    return floats(floats, floats), lower


@intrinsic
def where_below(typing: Any, value: Any, bound: Any, then: Any, otherwise: Any) -> Any:
    """`then` in the lanes where `value < bound`; NaN takes `otherwise`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args[:2]), *args[2:])

    return floats(floats, floats, floats, floats), lower


@intrinsic
def reduce_sum(typing: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        for bit in range(LANES.bit_length() - 1):
            sums = builder.fadd(sums, _shuffle(builder, sums, sums, [lane ^ (1 << bit) for lane in range(LANES)]))
        return builder.extract_element(sums, _INDEX(0))

    return types.float32(floats), lower


@intrinsic
def store_transposed(typing: Any, target: Any, source: Any, stride: Any, scale: Any) -> Any:
    """Read `LANES` vectors `stride` apart, multiply each by `scale`, and store the transpose at `target`."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        target, source, stride, scale = args
        addresses = [_vector_address(builder, source, builder.mul(stride, stride.type(row))) for row in range(LANES)]
        rows = [builder.fmul(builder.load(address, align=4, typ=_FLOATS), scale) for address in addresses]
        # Swap the off-diagonal blocks of every size.
        for size in (1 << bit for bit in range(LANES.bit_length() - 1)):
            upper = [lane - size + LANES if lane & size else lane for lane in range(LANES)]
            lower = [lane + LANES if lane & size else lane + size for lane in range(LANES)]
            rows = [
                _shuffle(builder, rows[row & ~size], rows[row | size], lower if row & size else upper)
                for row in range(LANES)
            ]
        for row, values in enumerate(rows):
            builder.store(values, _vector_address(builder, target, stride.type(row * LANES)), align=4)

    return types.void(_POINTER, _POINTER, types.intp, floats), lower


def _first_lanes(builder: Any, pointer: Any, offset: Any, count: Any) -> tuple[Any, Any]:
    """The address and the mask of a partial access."""
    mask = ir.Constant(_MASK, None)
    for lane in range(LANES):
        mask = builder.insert_element(mask, builder.icmp_signed(">", count, count.type(lane)), _INDEX(lane))
    return _vector_address(builder, pointer, offset), mask


def _call_masked(builder: Any, access: str, result: Any, operands: list[Any]) -> Any:
    shape = ir.FunctionType(result, [operand.type for operand in operands])
    name = f"llvm.masked.{access}.v{LANES}f32.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), operands)


@intrinsic
def _load_first(typing: Any, pointer: Any, offset: Any, count: Any, fill: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, mask = _first_lanes(builder, *args[:3])
        return _call_masked(builder, "load", _FLOATS, [address, _INDEX(4), mask, args[3]])

    return floats(_POINTER, types.intp, types.intp, floats), lower


@intrinsic
def _store_first(typing: Any, pointer: Any, offset: Any, count: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, mask = _first_lanes(builder, *args[:3])
        _call_masked(builder, "store", ir.VoidType(), [args[3], address, _INDEX(4), mask])

    return types.void(_POINTER, types.intp, types.intp, floats), lower


@inlined
def load_before(pointer: Any, offset: int, end: int, fill: float = 0.0) -> Any:
    """The vector at `offset`. Lanes from `end` on hold `fill`, and their memory is not read."""
    return load(pointer, offset) if offset + LANES <= end else _load_first(pointer, offset, end - offset, splat(fill))


@inlined
def store_before(pointer: Any, offset: int, end: int, value: Any) -> None:
    if offset + LANES <= end:
        store(pointer, offset, value)
    else:
        _store_first(pointer, offset, end - offset, value)


@inlined
def clear(cells: Any, count: int) -> None:
    for cell in range(0, count, LANES):
        store(cells, cell, splat(0.0))


@intrinsic
def _lanes(typing: Any, value: Any) -> Any:
    """A pointer to a copy of the vector on the stack."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, args[0]), ir.FloatType().as_pointer())

    return _POINTER(floats), lower


@inlined
def reduce_max(value: Any) -> Any:
    """The largest lane."""
    lanes = _lanes(value)
    result = lanes[0]
    for lane in range(1, LANES):
        result = max(result, lanes[lane])
    return result


# Elementary functions and random numbers. libm would compute them one lane at a time.


@inlined
def log_of_positive(x: Any) -> Any:
    """ln x for normal positive floats, as e ln 2 + 2 atanh((m - 1) / (m + 1)) with m in [√½, √2)."""
    shifted = reinterpret(x) + (_ONE - _SQRT_HALF)
    exponent = signed_to_floats((shifted >> 23) - 127)
    mantissa = reinterpret((shifted & _MANTISSA) + _SQRT_HALF)
    ratio = (mantissa - 1.0) / (mantissa + 1.0)
    square = ratio * ratio
    series = 2.0 + square * (2 / 3 + square * (2 / 5 + square * (2 / 7 + square * (2 / 9))))
    return exponent * math.log(2.0) + ratio * series


@inlined
def log(x: Any) -> Any:
    # The second term is NaN for NaN, infinite and negative input, which bit arithmetic would hide.
    return log_of_positive(x) + sqrt(x) * 0.0


@inlined
def exp(x: Any) -> Any:
    """For |x| ≤ 87, as 2^n e^r with |r| ≤ ln 2 / 2."""
    shifted = x * (1 / math.log(2.0)) + _ROUNDER
    whole = shifted - _ROUNDER
    r = x - whole * _LN2_HIGH - whole * _LN2_LOW
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * reinterpret((reinterpret(shifted) + 127) * (1 << 23))


@inlined
def gaussian_pair(key: int, counter: int) -> tuple[Any, Any]:
    """Two vectors of unit normal noise that depend only on the 64-bit `key` and on `counter + lane` (Box-Muller)."""
    bits = lane_numbers() + (counter + key)
    bits = (bits ^ (bits >> 16)) * 0x85EBCA6B
    bits = (bits ^ (bits >> 13) ^ (key >> 32)) * 0xC2B2AE35
    bits = bits ^ (bits >> 16)
    radius = sqrt(log_of_positive((signed_to_floats(bits >> 12) + 0.5) * 2.0**-20) * -2.0)
    # Half the angle lies within ±π/2, where short Taylor series are enough.
    half = (signed_to_floats(bits & 0xFFF) - 2047.5) * (math.pi / 4096)
    square = half * half
    sine = half * (1.0 + square * (-1 / 6 + square * (1 / 120 + square * (-1 / 5040))))
    cosine = 1.0 + square * (-1 / 2 + square * (1 / 24 + square * (-1 / 720 + square * (1 / 40320))))
    doubled = radius * sine * 2.0
    return radius - doubled * sine, doubled * cosine


@inlined
def saturating_exp(x: Any) -> Any:
    """`exp`, limited to e^±87 so that it is never subnormal or infinite. NaN stays NaN."""
    return exp(clamp_min(where_below(splat(_LARGEST_POWER), x, splat(_LARGEST_POWER), x), splat(-_LARGEST_POWER)))


@inlined
def sigmoid(x: Any) -> Any:
    floor = splat(-_SATURATED)
    return where_below(x, floor, splat(0.0), 1.0 / (1.0 + exp(clamp_min(0.0 - clamp_min(x, floor), floor))))


@inlined
def dropout_factors(key: int, column: int, threshold: float, scale: float) -> Any:
    """0 or `scale` for each cell from `column` on, in the line that has `key`. See `ops.dropout`."""
    bits = (lane_numbers() + column) * STRIDE + key
    bits = (bits ^ (bits >> 16)) * FIRST_FACTOR
    bits = (bits ^ (bits >> 15)) * SECOND_FACTOR
    drawn = signed_to_floats((bits ^ (bits >> 15)) >> (32 - BITS))
    return where_below(drawn, splat(threshold), splat(0.0), splat(scale))
