"""The first two convolutions of `dw_striding` and the ReLU between them, whose result never leaves the registers.

For each of the second convolution's nine taps, the first convolution is a product of *patches*, `[pixels, 16]`, with
its weights. A patch is the nine features under the first kernel, and a 1 for the bias.
"""

import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.packed.cuda.common import column_tile, dot, load, round_to, store, sum_parts, tile_position
from nemo_ext.ops.packed.cuda.strided import is_real, relu
from nemo_ext.ops.packed.layout import Gaps
from nemo_ext.ops.packed.operands import Affine, PartialSums
from nemo_ext.ops.triton_tools import AnyAddress, blocks, kernel, launch

_UNITS, _TILE_CELLS = 64, 4096


@triton.jit
def _first_weights(weight: tl.tensor, bias: tl.tensor, unit: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """`[16, channels]`, to match a patch."""
    taps = tl.arange(0, 16)[:, None]
    return tl.where(
        taps == 9, load(bias + unit, unit < WIDTH), load(weight + unit * 9 + taps, (unit < WIDTH) & (taps < 9))
    )


@triton.jit
def _patches(
    x: tl.tensor,
    is_gap: tl.tensor,
    pixel: tl.tensor,
    tap: tl.tensor,
    times: tl.tensor,
    MELS: tl.constexpr,
    PADDING: tl.constexpr,
) -> tl.tensor:
    """What each output pixel sees through `tap`. It is all zeros where the first convolution's result is padding."""
    BANDS: tl.constexpr = (MELS + PADDING) // 2
    OUT_BANDS: tl.constexpr = (BANDS + PADDING) // 2
    time, band = pixel // OUT_BANDS * 2 + tap // 3 - PADDING, (pixel % OUT_BANDS).to(tl.int32) * 2 + tap % 3 - PADDING
    live, column = is_real(is_gap, time, band, times // 2, BANDS), tl.arange(0, 16)[None, :]
    frame, mel = 2 * time + column // 3 - PADDING, 2 * band + column % 3 - PADDING
    is_feature = live & (column < 9) & (frame >= 0) & (frame < times) & (mel >= 0) & (mel < MELS)
    return tl.where(live & (column == 9), 1, load(x + frame * MELS + mel, is_feature)).to(x.dtype.element_ty)


@kernel
def _stem(
    y: tl.tensor,
    x: tl.tensor,
    first_weight: tl.tensor,
    first_bias: tl.tensor,
    second_weight: tl.tensor,
    second_bias: tl.tensor,
    is_gap: AnyAddress,
    times: tl.int64,
    pixels: tl.int64,
    MELS: tl.constexpr,
    PADDING: tl.constexpr,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    tile, units = tile_position(WIDTH, UNITS)
    pixel, unit = (tile * FRAMES + tl.arange(0, FRAMES))[:, None], units[None, :]
    first = round_to(_first_weights(first_weight, first_bias, unit, WIDTH), x.dtype.element_ty)
    total = tl.full([FRAMES, UNITS], 0, tl.float32) + load(second_bias + unit, unit < WIDTH)
    for tap in range(9):
        activation = relu(dot(_patches(x, is_gap, pixel, tap, times, MELS, PADDING), first))
        total += activation * load(second_weight + unit * 9 + tap, unit < WIDTH)
    store(y + pixel * WIDTH + unit, total, (pixel < pixels) & (unit < WIDTH))


@kernel
def _stem_backward(
    first_weight_sums: AnyAddress,
    first_bias_sums: AnyAddress,
    second_weight_sums: AnyAddress,
    second_bias_sums: AnyAddress,
    grad: tl.tensor,
    x: tl.tensor,
    first_weight: tl.tensor,
    first_bias: tl.tensor,
    second_weight: tl.tensor,
    is_gap: AnyAddress,
    times: tl.int64,
    pixels: tl.int64,
    parts: tl.int64,
    pitch: tl.int64,
    MELS: tl.constexpr,
    PADDING: tl.constexpr,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Where the ReLU is active, a tap's term is linear in each weight, so one product with the patches serves both."""
    part, units = tile_position(WIDTH, UNITS)
    unit, taps = units[None, :], tl.arange(0, 16)[:, None]
    first = round_to(_first_weights(first_weight, first_bias, unit, WIDTH), x.dtype.element_ty)
    first_total = tl.full([16, UNITS], 0, tl.float32)
    second_total, bias_total = first_total, tl.full([UNITS], 0, tl.float32)
    for start in range(part * FRAMES, pixels, parts * FRAMES):
        pixel = (start + tl.arange(0, FRAMES).to(tl.int64))[:, None]
        grad_y = load(grad + pixel * WIDTH + unit, (pixel < pixels) & (unit < WIDTH))
        bias_total += tl.sum(grad_y, 0)
        for tap in range(9):
            patches = _patches(x, is_gap, pixel, tap, times, MELS, PADDING)
            through_relu = tl.where(dot(patches, first) <= 0, 0, grad_y).to(patches.dtype)
            by_patch = dot(tl.trans(patches), through_relu)
            first_total += by_patch * load(second_weight + unit * 9 + tap, unit < WIDTH)
            second_total += tl.where(taps == tap, tl.sum(by_patch * first.to(tl.float32), 0)[None, :], 0)
    own, is_weight = part * pitch + unit * 9 + taps, (unit < WIDTH) & (taps < 9)
    tl.store(first_weight_sums + own, first_total, is_weight)
    tl.store(second_weight_sums + own, second_total, is_weight)
    tl.store(first_bias_sums + part * pitch + units, tl.sum(tl.where(taps == 9, first_total, 0), 0), units < WIDTH)
    tl.store(second_bias_sums + part * pitch + units, bias_total, units < WIDTH)


def stem(x: Tensor, first: Affine, second: Affine, gaps: Gaps, padding: int) -> Tensor:
    (times, mels), channels = x.shape, len(first.weight)
    y = x.new_empty(times // 4, ((mels + padding) // 2 + padding) // 2, channels)
    pixels, (columns, tile) = y.shape[0] * y.shape[1], column_tile(channels, _UNITS, _TILE_CELLS)
    inputs = (x, *first, *second, gaps.is_gap, times, pixels)
    launch(_stem, blocks(pixels, tile["FRAMES"]) * columns, (y,), *inputs, MELS=mels, PADDING=padding, **tile)
    return y


def stem_backward(
    grad: Tensor, x: Tensor, first: Affine, second: Affine, gaps: Gaps, padding: int
) -> tuple[Affine, Affine]:
    (times, mels), (out_times, bands, channels), parts = x.shape, grad.shape, sum_parts(len(grad))
    sums = PartialSums({str(index): each for index, each in enumerate((*first, *second)) if each is not None}, parts)
    columns, tile = column_tile(channels, _UNITS, _TILE_CELLS)
    inputs = (grad, x, *first, second.weight, gaps.is_gap, times, out_times * bands, parts, sums["0"].stride(0))
    launch(_stem_backward, parts * columns, tuple(sums.values()), *inputs, MELS=mels, PADDING=padding, **tile)
    first_weight, first_bias, second_weight, second_bias = sums.totals().values()
    return Affine(first_weight, first_bias), Affine(second_weight, second_bias)
