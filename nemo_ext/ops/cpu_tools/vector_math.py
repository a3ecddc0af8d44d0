"""The logarithm, the exponential and Gaussian noise on SIMD vectors; libm would take them one lane at a time."""

import math
from typing import Any

from nemo_ext.ops.cpu_tools.simd import inlined, lane_numbers, reinterpret, signed_to_floats, sqrt

_ONE, _SQRT_HALF, _MANTISSA = 0x3F800000, 0x3F3504F3, 0x007FFFFF
_ROUNDER = 1.5 * 2**23  # adding it leaves the nearest whole number in a float32's low bits
_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_LN2_LOW = math.log(2) - _LN2_HIGH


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
