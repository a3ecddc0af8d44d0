"""The SIMD steps that the transducer adds to `cpu_tools`: selection, a row's last few values, and exp."""

import math
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from nemo_ext.ops.cpu_tools.simd import LANES, at, at_least, floats, inlined, load, reinterpret, splat, store

_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float32's low bits
_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH
_LARGEST_POWER = 87.0


@intrinsic
def if_less(typing: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    """Lane by lane. NaN is less than nothing."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *args[:2]), *args[2:])

    return floats(floats, floats, floats, floats), lower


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
def exp(x: Any) -> Any:
    """As 2ⁿ eʳ with |r| ≤ ½ ln 2. It saturates at e^±87, so it is never subnormal or infinite, and it keeps NaN."""
    x = at_least(if_less(splat(_LARGEST_POWER), x, splat(_LARGEST_POWER), x), splat(-_LARGEST_POWER))
    rounded = x * (1 / math.log(2)) + _ROUNDER
    n = rounded - _ROUNDER
    r = x - n * _LN2_HIGH - n * _LN2_LOW
    series = 1.0 + r * (1.0 + r * (1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720))))))
    return series * reinterpret((reinterpret(rounded) + 127) * 2**23)
