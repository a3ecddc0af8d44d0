"""What these kernels need beyond `cpu_tools`: ragged ends and the sigmoid."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nemo_ext.ops.cpu_tools.simd import (
    LANES,
    at_least,
    floats,
    inlined,
    load,
    splat,
    store,
    where_below,
)
from nemo_ext.ops.cpu_tools.vector_math import exp

_WORD = ir.IntType(32)
_VECTOR, _MASK = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(ir.IntType(1), LANES)
_POINTER = types.CPointer(types.float32)

# Past this the sigmoid is 0 or 1. Tiny results would turn subnormal, which slows the next matrix product.
_SATURATED = 40.0


def _first_lanes(builder: Any, pointer: Any, offset: Any, count: Any) -> tuple[Any, Any]:
    """The address and the mask of a partial access."""
    mask = ir.Constant(_MASK, None)
    for lane in range(LANES):
        mask = builder.insert_element(mask, builder.icmp_signed(">", count, count.type(lane)), _WORD(lane))
    return builder.bitcast(builder.gep(pointer, [offset]), _VECTOR.as_pointer()), mask


def _call_masked(builder: Any, access: str, result: Any, operands: list[Any]) -> Any:
    shape = ir.FunctionType(result, [operand.type for operand in operands])
    name = f"llvm.masked.{access}.v{LANES}f32.p0"
    return builder.call(cgutils.get_or_insert_function(builder.module, shape, name), operands)


@intrinsic
def _load_first(typing: Any, pointer: Any, offset: Any, count: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, mask = _first_lanes(builder, *args)
        return _call_masked(builder, "load", _VECTOR, [address, _WORD(4), mask, ir.Constant(_VECTOR, None)])

    return floats(_POINTER, types.intp, types.intp), lower


@intrinsic
def _store_first(typing: Any, pointer: Any, offset: Any, count: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, mask = _first_lanes(builder, *args[:3])
        _call_masked(builder, "store", ir.VoidType(), [args[3], address, _WORD(4), mask])

    return types.void(_POINTER, types.intp, types.intp, floats), lower


@inlined
def load_before(pointer: Any, offset: int, end: int) -> Any:
    """A vector from `offset`, with zeros from `end` on, where nothing is read."""
    return load(pointer, offset) if offset + LANES <= end else _load_first(pointer, offset, end - offset)


@inlined
def store_before(pointer: Any, offset: int, end: int, value: Any) -> None:
    if offset + LANES <= end:
        store(pointer, offset, value)
    else:
        _store_first(pointer, offset, end - offset, value)


@inlined
def sigmoid(x: Any) -> Any:
    floor = splat(-_SATURATED)
    return where_below(x, floor, splat(0.0), 1.0 / (1.0 + exp(at_least(0.0 - at_least(x, floor), floor))))
