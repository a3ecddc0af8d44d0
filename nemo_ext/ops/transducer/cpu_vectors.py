"""The SIMD steps that the transducer adds to `cpu_tools`: a row's last few values, and an exp that saturates."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nemo_ext.ops.cpu_tools.simd import LANES, at, at_least, floats, inlined, load, splat, store, where_below
from nemo_ext.ops.cpu_tools.vector_math import exp

_LARGEST_POWER = 87.0


@intrinsic
def _lanes(typing: Any, value: Any) -> Any:
    """A pointer to a copy of the vector on the stack."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.bitcast(cgutils.alloca_once_value(builder, args[0]), ir.FloatType().as_pointer())

    return types.CPointer(types.float32)(floats), lower


@inlined
def largest(value: Any) -> Any:
    lanes = _lanes(value)
    result = lanes[0]
    for lane in range(1, LANES):
        result = max(result, lanes[lane])
    return result


@inlined
def load_within(line: Any, start: int, end: int, fill: float) -> Any:
    """The vector at `start`, with `fill` in the lanes from `end` on, whose memory is not touched."""
    if start + LANES <= end:
        return load(line, start)
    lanes = _lanes(splat(fill))
    for lane in range(end - start):
        lanes[lane] = line[start + lane]
    return load(lanes, 0)


@inlined
def store_within(line: Any, start: int, end: int, value: Any) -> None:
    if start + LANES <= end:
        store(line, start, value)
    else:
        lanes, target = _lanes(value), at(line, start)
        for lane in range(end - start):
            target[lane] = lanes[lane]


@inlined
def saturating_exp(x: Any) -> Any:
    """It saturates at e^±87, so it is never subnormal or infinite, and it keeps NaN."""
    return exp(at_least(where_below(splat(_LARGEST_POWER), x, splat(_LARGEST_POWER), x), splat(-_LARGEST_POWER)))
