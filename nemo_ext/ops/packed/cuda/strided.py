"""Subsampling's ReLU and the depthwise 3 x 3 convolution of stride 2 after it.

A *pixel* is one band at one time, and has `WIDTH` channels.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.packed.cuda.common import column_tile, load, store, sum_parts, tile_position
from nemo_ext.ops.packed.layout import Gaps
from nemo_ext.ops.packed.operands import Affine, PartialSums
from nemo_ext.ops.triton_tools import AnyAddress, blocks, kernel, launch

_UNITS = 64


@triton.jit
def is_real(is_gap: tl.tensor, time: tl.tensor, band: tl.tensor, times: tl.tensor, BANDS: tl.constexpr) -> tl.tensor:
    """Whether each pixel lies within a row."""
    is_inside = (time >= 0) & (time < times) & (band >= 0) & (band < BANDS)
    return tl.load(is_gap + time, is_inside, 1) == 0


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.where(x < 0, 0, x)  # Unlike a maximum, this keeps NaN.


@kernel
def _relu_conv(
    y: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    is_gap: AnyAddress,
    times: tl.int64,
    BANDS: tl.constexpr,
    PADDING: tl.constexpr,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    OUT_BANDS: tl.constexpr = (BANDS + PADDING) // 2
    tile, units = tile_position(WIDTH, UNITS)
    pixel, unit = (tile * FRAMES + tl.arange(0, FRAMES))[:, None], units[None, :]
    first_time, first_band = pixel // OUT_BANDS * 2 - PADDING, pixel % OUT_BANDS * 2 - PADDING
    total = tl.full([FRAMES, UNITS], 0, tl.float32) + load(bias + unit, unit < WIDTH)
    for tap in range(9):
        time, band = first_time + tap // 3, first_band + tap % 3
        activation = load(
            x + (time * BANDS + band) * WIDTH + unit, is_real(is_gap, time, band, times, BANDS) & (unit < WIDTH)
        )
        total += relu(activation) * load(weight + unit * 9 + tap, unit < WIDTH)
    store(y + pixel * WIDTH + unit, total, (pixel < times // 2 * OUT_BANDS) & (unit < WIDTH))


@kernel
def _relu_conv_backward(
    grad_x: tl.tensor,
    weight_sums: AnyAddress,
    bias_sums: AnyAddress,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    is_gap: AnyAddress,
    times: tl.int64,
    parts: tl.int64,
    pitch: tl.int64,
    BANDS: tl.constexpr,
    PADDING: tl.constexpr,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """It goes over squares of 2 x 2 input pixels. Each corner meets its own taps, and the four meet all nine."""
    OUT_BANDS: tl.constexpr = (BANDS + PADDING) // 2
    part, units = tile_position(WIDTH, UNITS)
    unit, taps = units[None, :], tl.arange(0, 16)[:, None]
    weight_total, bias_total = tl.full([16, UNITS], 0, tl.float32), tl.full([UNITS], 0, tl.float32)
    for start in range(part * FRAMES, (times // 2 + 1) * (OUT_BANDS + 1), parts * FRAMES):
        square = (start + tl.arange(0, FRAMES).to(tl.int64))[:, None]
        square_time, square_band = square // (OUT_BANDS + 1), square % (OUT_BANDS + 1)
        for corner in range(4):
            time, band = 2 * square_time + corner // 2 - PADDING, 2 * square_band + corner % 2 - PADDING
            cell = (time * BANDS + band) * WIDTH + unit
            activation = relu(load(x + cell, is_real(is_gap, time, band, times, BANDS) & (unit < WIDTH)))
            grad_activation = tl.full([FRAMES, UNITS], 0, tl.float32)
            for time_tap in range(corner // 2, 3, 2):
                for band_tap in range(corner % 2, 3, 2):
                    out_time, out_band = square_time - time_tap // 2, square_band - band_tap // 2
                    is_out = (out_time >= 0) & (out_time < times // 2) & (out_band >= 0) & (out_band < OUT_BANDS)
                    grad_out = load(grad + (out_time * OUT_BANDS + out_band) * WIDTH + unit, is_out & (unit < WIDTH))
                    tap = 3 * time_tap + band_tap
                    grad_activation += grad_out * load(weight + unit * 9 + tap, unit < WIDTH)
                    weight_total += tl.where(taps == tap, tl.sum(grad_out * activation, 0)[None, :], 0)
                    if tap == 0:
                        bias_total += tl.sum(grad_out, 0)
            is_inside = (time >= 0) & (time < times) & (band >= 0) & (band < BANDS)
            store(grad_x + cell, tl.where(activation <= 0, 0, grad_activation), is_inside & (unit < WIDTH))
    tl.store(weight_sums + part * pitch + unit * 9 + taps, weight_total, (unit < WIDTH) & (taps < 9))
    tl.store(bias_sums + part * pitch + units, bias_total, units < WIDTH)


def relu_conv(x: Tensor, conv: Affine, gaps: Gaps, padding: int) -> Tensor:
    times, bands, channels = x.shape
    y, (columns, tile) = x.new_empty(times // 2, (bands + padding) // 2, channels), column_tile(channels, _UNITS)
    programs = blocks(y.shape[0] * y.shape[1], tile["FRAMES"]) * columns
    launch(_relu_conv, programs, (y,), x, *conv, gaps.is_gap, times, BANDS=bands, PADDING=padding, **tile)
    return y


def relu_conv_backward(grad: Tensor, x: Tensor, conv: Affine, gaps: Gaps, padding: int) -> tuple[Tensor, Affine]:
    (times, bands, channels), grad_x, parts = x.shape, torch.empty_like(x), sum_parts(len(grad))
    sums, (columns, tile) = PartialSums(conv._asdict(), parts), column_tile(channels, _UNITS)
    inputs = (grad, x, conv.weight, gaps.is_gap, times, parts, sums["bias"].stride(0))
    constants = {"BANDS": bands, "PADDING": padding, "num_warps": 8, **tile}
    launch(_relu_conv_backward, parts * columns, (grad_x, *sums.values()), *inputs, **constants)
    return grad_x, Affine(**sums.totals())
