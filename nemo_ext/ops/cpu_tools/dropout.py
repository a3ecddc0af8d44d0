"""`ops.dropout`'s masks, a vector at a time."""

from typing import Any

from nemo_ext.ops.cpu_tools.simd import inlined, lane_numbers, signed_to_floats, splat, where_below
from nemo_ext.ops.dropout import BITS, FIRST_FACTOR, SECOND_FACTOR, STRIDE


@inlined
def dropout_factors(key: int, column: int, threshold: float, scale: float) -> Any:
    """0 or `scale` for each cell from `column` on, in the line that has `key`."""
    bits = (lane_numbers() + column) * STRIDE + key
    bits = (bits ^ (bits >> 16)) * FIRST_FACTOR
    bits = (bits ^ (bits >> 15)) * SECOND_FACTOR
    drawn = signed_to_floats((bits ^ (bits >> 15)) >> (32 - BITS))
    return where_below(drawn, splat(threshold), splat(0.0), splat(scale))
