"""Dropout whose masks are a hash, so that none is stored and every backend draws the same.

Each line of a tensor has a 32-bit key. A cell's random bits are `hash32(key + column * STRIDE)`.
"""

from typing import TypeVar

import numpy as np
from torch import Tensor

STRIDE, FIRST_FACTOR, SECOND_FACTOR = 0x61C88647, 0x21F0AAAD, 0x735A2D97
BITS = 24  # random bits for each cell: as many as a float32 holds exactly

Integers = TypeVar("Integers", Tensor, np.ndarray)


def hash32(bits: Integers) -> Integers:
    """A 32-bit hash of the low 32 bits of each int64."""
    bits = bits & 0xFFFFFFFF
    for shift, factor in ((16, FIRST_FACTOR), (15, SECOND_FACTOR)):
        bits ^= bits >> shift
        bits *= factor
        bits &= 0xFFFFFFFF
    bits ^= bits >> 15
    return bits


def line_keys(seed: Tensor | int, lines: Integers) -> Integers:
    """The keys that a 64-bit seed gives to the lines with these numbers."""
    return hash32(hash32(lines + seed) ^ (seed >> 32))


def keep_mask(keys: Tensor, columns: Tensor, threshold: int) -> Tensor:
    """`[*keys.shape, len(columns)]`, true where a cell's random bits are at least `threshold`."""
    bits = hash32(keys[..., None] + columns * STRIDE)
    return bits >> (32 - BITS) >= threshold
