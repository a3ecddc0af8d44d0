"""Explicit SIMD vectors for numba, so that speed does not hang on what LLVM's loop vectoriser can prove.

A vector holds `LANES` float32 or uint32 values and takes the usual operators; a scalar operand is broadcast.
Memory is reached through raw pointers (`at`), which cost no reference counting and no index wrap-around.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.codegen import get_host_cpu_features
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from nemo_ext.ops.cpu_tools.cache import KernelCache

_FEATURES = get_host_cpu_features() if numba.config.CPU_FEATURES is None else numba.config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8

_INDEX = ir.IntType(32)
_FLOATS, _WORDS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INDEX, LANES)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point: serial, free of the GIL, and cached on disk where a folder is writable."""
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError, OSError):  # nowhere to write, or no sources to read
        compiled._cache = KernelCache(function)
    return compiled


# Steps of a kernel are never called from Python, and skipping their wrappers halves the time to compile.
step = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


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
    blank = ir.Constant(context.get_value_type(vector), ir.Undefined)
    single = builder.insert_element(blank, context.cast(builder, value, source, vector.element), _INDEX(0))
    return _shuffle(builder, single, blank, [0] * LANES)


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

    return floats(types.CPointer(types.float32), types.intp), lower


@intrinsic
def store(typing: Any, pointer: Any, offset: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _vector_address(builder, *args[:2]), align=4)

    return types.void(types.CPointer(types.float32), types.intp, floats), lower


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
def at_least(typing: Any, value: Any, floor: Any) -> Any:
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
def total(typing: Any, value: Any) -> Any:
    """The sum of the lanes."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums = args[0]
        for bit in range(LANES.bit_length() - 1):
            sums = builder.fadd(sums, _shuffle(builder, sums, sums, [lane ^ (1 << bit) for lane in range(LANES)]))
        return builder.extract_element(sums, _INDEX(0))

    return types.float32(floats), lower


@intrinsic
def store_transposed(typing: Any, target: Any, source: Any, stride: Any, scale: Any) -> Any:
    """Read `LANES` vectors `stride` apart, multiply each by `scale`, and store the square tile's columns in a row."""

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

    pointer = types.CPointer(types.float32)
    return types.void(pointer, pointer, types.intp, floats), lower


@intrinsic
def fetch_and_increment(typing: Any, counter: Any) -> Any:
    """Atomic, and a fence: a thread that sees the new count also sees what was written before it."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(types.CPointer(types.int64)), lower
