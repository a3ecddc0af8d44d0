"""GLU and the depthwise convolution, with batch norm's partial moments forward and its gradient backward.

For batch norm, the result has `LEFT` more slots for each row after all the frames. They hold the row's tail: the
padded frames that still see its end. The padded frames beyond equal the bias, so they are only counted.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.packed.cuda.common import (
    column_tile,
    load,
    power_of_two,
    round_to,
    store,
    sums_shape,
    tile_position,
)
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.operands import Affine, BatchNormGradient
from nemo_ext.ops.triton_tools import AnyAddress, blocks, kernel, launch

_UNITS = 64


@triton.jit
def _value_and_gate(x: tl.tensor, frame: tl.tensor, unit: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr) -> tuple:
    cell = x + frame * (2 * WIDTH) + unit
    return load(cell, mask), 1 / (1 + tl.exp(-load(cell + WIDTH, mask)))


@kernel
def _gated_depthwise(
    conv_out: tl.tensor,
    moments: AnyAddress,
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    starts: AnyAddress,
    rows: AnyAddress,
    frames: tl.int64,
    slots: tl.int64,
    padded_length: tl.int64,
    bias_frames: tl.float32,
    eps: tl.float32,
    TAPS: tl.constexpr,
    LEFT: tl.constexpr,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """With `moments`, one extra tile at the end writes the moments of the `bias_frames`."""
    tile, units = tile_position(WIDTH, UNITS)
    slot, unit = (tile * FRAMES + tl.arange(0, FRAMES))[:, None], units[None, :]
    in_tails, per_row = slot - frames, max(LEFT, 1)
    row = tl.where(slot < frames, tl.load(rows + slot, slot < frames, 0), in_tails // per_row)
    first, end = tl.load(starts + row, slot < slots, 0), tl.load(starts + row + 1, slot < slots, 0)
    centre = tl.where(slot < frames, slot, end + in_tails % per_row)

    shift = tl.full([UNITS], 0, tl.float32)
    if bias is not None:
        shift = load(bias + units, units < WIDTH)
    total = tl.full([FRAMES, UNITS], 0, tl.float32) + shift[None, :]
    for tap in range(TAPS):
        frame = centre + (tap - LEFT)
        value, gate = _value_and_gate(x, frame, unit, (frame >= first) & (frame < end) & (unit < WIDTH), WIDTH)
        total += value * gate * load(weight + unit * TAPS + tap, unit < WIDTH)
    rounded = round_to(total, conv_out.dtype.element_ty)
    tl.store(conv_out + slot * WIDTH + unit, rounded, (slot < slots) & (unit < WIDTH))

    if moments is not None:
        is_counted = (slot < slots) & (centre - first < padded_length)
        count = tl.sum(is_counted.to(tl.float32))
        values = tl.where(is_counted, rounded.to(tl.float32), 0)
        mean = tl.sum(values, 0) / tl.maximum(count, 1)
        centred = tl.where(is_counted, values - mean[None, :], 0)
        mean += tl.sum(centred, 0) / tl.maximum(count, 1)  # what rounding took from the first sum
        variance = tl.sum(centred * centred, 0) / tl.maximum(count, 1)
        is_bias, own = tile * FRAMES >= slots, moments + tile * (2 * WIDTH + 1)
        tl.store(own + units, tl.where(is_bias, shift, mean), units < WIDTH)
        tl.store(own + WIDTH + units, 1 / tl.sqrt(variance + eps), units < WIDTH)
        tl.store(own + 2 * WIDTH + units, tl.where(is_bias, bias_frames, count), units == 0)


@kernel
def _gated_depthwise_backward(
    grad_x: tl.tensor,
    weight_sums: AnyAddress,
    bias_sums: AnyAddress,
    x_bias_sums: AnyAddress,
    grad: tl.tensor,
    x: tl.tensor,
    weight: tl.tensor,
    conv_out: tl.tensor,
    statistics: tl.tensor,
    norm_weight: tl.tensor,
    totals: tl.tensor,
    starts: AnyAddress,
    rows: AnyAddress,
    frames: tl.int64,
    padded_length: tl.int64,
    parts: tl.int64,
    pitch: tl.int64,
    TAPS: tl.constexpr,
    TAP_BLOCK: tl.constexpr,
    LEFT: tl.constexpr,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """The gradient of the convolution's result is `gain * (grad + offset + slope * (conv_out - mean))`."""
    part, units = tile_position(WIDTH, UNITS)
    unit, taps = units[None, :], tl.arange(0, TAP_BLOCK)[:, None]
    is_unit, gain = unit < WIDTH, tl.full([1, UNITS], 1, tl.float32)
    if statistics is not None:
        inverse_deviation = load(statistics + WIDTH + unit, is_unit)
        gain = inverse_deviation * load(norm_weight + unit, is_unit)
    if totals is not None:
        mean, count = load(statistics + unit, is_unit), tl.load(statistics + 2 * WIDTH)
        offset = -load(totals + unit, is_unit) / count
        slope = -load(totals + WIDTH + unit, is_unit) / count * inverse_deviation * inverse_deviation

    weight_total, bias_total = tl.full([TAP_BLOCK, UNITS], 0, tl.float32), tl.full([UNITS], 0, tl.float32)
    value_total, gate_total = bias_total, bias_total
    for start in range(part * FRAMES, frames, parts * FRAMES):
        frame = (start + tl.arange(0, FRAMES).to(tl.int64))[:, None]
        row, mask = tl.load(rows + frame, frame < frames, 0), (frame < frames) & is_unit
        first, end = tl.load(starts + row), tl.load(starts + row + 1)
        value, gate = _value_and_gate(x, frame, unit, mask, WIDTH)
        grad_gated = tl.full([FRAMES, UNITS], 0, tl.float32)
        for tap in range(TAPS):
            centre = frame + (LEFT - tap)
            grad_out = load(grad + centre * WIDTH + unit, mask & (centre >= first) & (centre < end))
            if totals is not None:
                slot = tl.where(centre < end, centre, frames + row * LEFT + centre - end)
                is_counted = mask & (centre >= first) & (centre - first < padded_length)
                centred = load(conv_out + slot * WIDTH + unit, is_counted) - mean
                grad_out += tl.where(is_counted, offset + slope * centred, 0)
            grad_out *= gain
            grad_gated += grad_out * load(weight + unit * TAPS + tap, is_unit)
            weight_total += tl.where(taps == tap, tl.sum(grad_out * value * gate, 0)[None, :], 0)
        grad_value, grad_gate = grad_gated * gate, grad_gated * value * gate * (1 - gate)
        store(grad_x + frame * (2 * WIDTH) + unit, grad_value, mask)
        store(grad_x + frame * (2 * WIDTH) + WIDTH + unit, grad_gate, mask)
        value_total += tl.sum(grad_value, 0)
        gate_total += tl.sum(grad_gate, 0)
        if totals is None:
            bias_total += tl.sum(load(grad + frame * WIDTH + unit, mask) * gain, 0)

    tl.store(weight_sums + part * pitch + unit * TAPS + taps, weight_total, is_unit & (taps < TAPS))
    if bias_sums is not None:
        tl.store(bias_sums + part * pitch + units, bias_total, units < WIDTH)
    if x_bias_sums is not None:
        tl.store(x_bias_sums + part * pitch + units, value_total, units < WIDTH)
        tl.store(x_bias_sums + part * pitch + WIDTH + units, gate_total, units < WIDTH)


def gated_depthwise(
    x: Tensor, conv: Affine, left: int, layout: Layout, eps: float | None
) -> tuple[Tensor, Tensor | None]:
    (width, _, taps), frames = conv.weight.shape, layout.frames
    columns, tile = column_tile(width, _UNITS)
    slots = frames if eps is None else layout.frames_with_tails(left)
    tiles, moments, bias_frames = blocks(slots, tile["FRAMES"]), None, 0
    if eps is not None:
        tiles += 1
        moments = x.new_empty(tiles, 2 * width + 1, dtype=torch.float32)
        bias_frames = layout.bias_frames(left)
    conv_out = x.new_empty(slots, width)
    inputs = (
        x,
        *conv,
        layout.starts,
        layout.rows,
        frames,
        slots,
        layout.padded_length,
        float(bias_frames),
        eps or 0.0,
    )
    launch(_gated_depthwise, tiles * columns, (conv_out, moments), *inputs, TAPS=taps, LEFT=left, **tile)
    return conv_out, moments


def gated_depthwise_backward(
    grad: Tensor,
    x: Tensor,
    conv: Affine,
    left: int,
    layout: Layout,
    batch_norm: BatchNormGradient | None,
    conv_sums: Affine,
    bias_sums: Tensor | None,
) -> Tensor:
    (width, _, taps), (parts, pitch), grad_x = conv.weight.shape, sums_shape(conv_sums.weight), torch.empty_like(x)
    columns, tile = column_tile(width, _UNITS)
    inputs = (grad, x, conv.weight, *(batch_norm or [None] * 4), layout.starts, layout.rows)
    sizes = (layout.frames, layout.padded_length, parts, pitch)
    constants = {"TAPS": taps, "TAP_BLOCK": power_of_two(taps), "LEFT": left, "num_warps": 8, **tile}
    launch(_gated_depthwise_backward, parts * columns, (grad_x, *conv_sums, bias_sums), *inputs, *sizes, **constants)
    return grad_x
