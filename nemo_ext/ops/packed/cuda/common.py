"""What the encoder's Triton kernels share.

Arithmetic is float32, and offsets are 64-bit. A model's sizes are compile-time constants, and a batch's never are.

A backward kernel has `parts` programs for each block of columns. Each takes every `parts`-th tile of frames and writes
one line of the partial sums, whose lines are `pitch` apart. So there are no atomics, and results are reproducible.
"""

import functools
import os

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.triton_tools import blocks, dropout_bits, hash32

# The interpreter multiplies bfloat16 as integers, and truncates to it where a GPU rounds.
_IS_INTERPRETED = tl.constexpr(os.environ.get("TRITON_INTERPRET") == "1")
_MOST_PARTS, _FRAMES_PER_PART = 256, 16  # Two programs for each multiprocessor of an H100.


def sum_parts(frames: int) -> int:
    return min(blocks(frames, _FRAMES_PER_PART), _MOST_PARTS) or 1


def sums_shape(sums: Tensor) -> tuple[int, int]:
    """The `parts` and `pitch` arguments."""
    return sums.shape[0], sums.stride(0)


def has_tensor_cores(device: torch.device) -> bool:
    """Whether Triton uses them. Before Ampere its products are plain arithmetic, which takes many more registers."""
    return device.type != "cuda" or torch.cuda.get_device_capability(device) >= (8, 0)


def power_of_two(size: int) -> int:
    """The smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


@functools.cache
def column_tile(width: int, most_units: int = 256, cells: int = 2048) -> tuple[int, dict[str, int]]:
    """For a kernel that splits frames into blocks of columns: their count, and `WIDTH`, `FRAMES` and `UNITS`."""
    units = min(max(power_of_two(width), 16), most_units)
    return blocks(width, units), {"WIDTH": width, "FRAMES": cells // units, "UNITS": units}


@triton.jit
def tile_position(WIDTH: tl.constexpr, UNITS: tl.constexpr) -> tuple:
    """This program's tile of frames, or its part; and its columns."""
    program, columns = tl.program_id(0), (WIDTH + UNITS - 1) // UNITS
    return (program // columns).to(tl.int64), program % columns * UNITS + tl.arange(0, UNITS)


@triton.jit
def drop(
    x: tl.tensor,
    seeds: tl.tensor,
    site: tl.tensor,
    threshold: tl.tensor,
    scale: tl.tensor,
    line: tl.tensor,
    column: tl.tensor,
) -> tl.tensor:
    """`x` times `scale`, or times 0 where `ops.dropout` says so."""
    if seeds is not None:
        seed = tl.load(seeds + site)
        key = hash32(hash32((line + seed).to(tl.uint32)) ^ (seed >> 32).to(tl.uint32))
        x = x * tl.where(dropout_bits(key, column) < threshold, 0.0, scale)
    else:
        x = x * scale
    return x


@triton.jit
def load(pointer: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointer, mask, 0).to(tl.float32)


@triton.jit
def round_to(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Round float32 to `DTYPE`."""
    if _IS_INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        x = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)).to(tl.float32, bitcast=True), x)
    return x.to(DTYPE)


@triton.jit
def store(pointer: tl.tensor, x: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointer, round_to(x, pointer.dtype.element_ty), mask)


@triton.jit
def dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """In float32 it is three TF32 products, since one would break parity."""
    if _IS_INTERPRETED:
        left, right = left.to(tl.float32), right.to(tl.float32)
    return tl.dot(left, right, input_precision="tf32x3") if left.dtype == tl.float32 else tl.dot(left, right)


@triton.jit
def swish_and_slope(x: tl.tensor) -> tuple:
    gate = 1 / (1 + tl.exp(-x))
    return x * gate, gate * (1 + x * (1 - gate))
