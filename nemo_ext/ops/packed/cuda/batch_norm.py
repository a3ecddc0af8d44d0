"""Batch norm's statistics, and the norm with the Swish after it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.packed.cuda.common import column_tile, load, store, sums_shape, swish_and_slope, tile_position
from nemo_ext.ops.packed.operands import Affine, Norm, RunningStatistics
from nemo_ext.ops.triton_tools import AnyAddress, blocks, kernel, launch

_MERGED_UNITS, _MERGED_CELLS = 16, 1024  # Small blocks, since each block of channels gets just one program.


@triton.jit
def _moments_of_parts(
    moments: tl.tensor, start: tl.tensor, parts: tl.tensor, unit: tl.tensor, WIDTH: tl.constexpr, PARTS: tl.constexpr
) -> tuple:
    """The count, the mean, and the variance plus eps. All are 0 for an empty part."""
    part = (start + tl.arange(0, PARTS).to(tl.int64))[:, None]
    own = moments + part * (2 * WIDTH + 1)
    count = tl.load(own + 2 * WIDTH, part < parts, 0).to(tl.float64)
    mask = (count > 0) & (unit < WIDTH)
    inverse_deviation = tl.load(own + WIDTH + unit, mask, 1).to(tl.float64)
    return (
        count,
        tl.load(own + unit, mask, 0).to(tl.float64),
        tl.where(mask, 1 / (inverse_deviation * inverse_deviation), 0),
    )


@kernel
def _merge_moments(
    merged: tl.tensor,
    running_mean: AnyAddress,
    running_variance: AnyAddress,
    batches: AnyAddress,
    moments: AnyAddress,
    parts: tl.int64,
    eps: tl.float32,
    momentum: tl.float32,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Two passes in float64. There are few parts, and an error here would shift every frame alike."""
    _, units = tile_position(WIDTH, UNITS)
    unit, is_unit = units[None, :], units < WIDTH
    counts, sums = tl.full([FRAMES, 1], 0, tl.float64), tl.full([FRAMES, UNITS], 0, tl.float64)
    for start in range(0, parts, FRAMES):
        own_count, own_mean, own_spread = _moments_of_parts(moments, start, parts, unit, WIDTH, FRAMES)
        counts += own_count
        sums += own_count * own_mean
    count = tl.sum(counts)
    mean, sums = tl.sum(sums, 0) / count, tl.full([FRAMES, UNITS], 0, tl.float64)
    for start in range(0, parts, FRAMES):
        own_count, own_mean, own_spread = _moments_of_parts(moments, start, parts, unit, WIDTH, FRAMES)
        sums += own_count * (own_spread + (own_mean - mean[None, :]) * (own_mean - mean[None, :]))
    spread = tl.where(is_unit, tl.sum(sums, 0) / count, 1)
    tl.store(merged + WIDTH + units, (1 / tl.sqrt(spread)).to(tl.float32), is_unit)
    mean, spread, count = mean.to(tl.float32), spread.to(tl.float32), count.to(tl.float32)
    tl.store(merged + units, mean, is_unit)
    tl.store(merged + 2 * WIDTH + units, count, units == 0)
    if running_mean is not None:
        variance = tl.where(spread < eps, 0, spread - eps) * count / tl.maximum(count - 1, 1)
        old_mean, old_variance = load(running_mean + units, is_unit), load(running_variance + units, is_unit)
        store(running_mean + units, old_mean + momentum * (mean - old_mean), is_unit)
        store(running_variance + units, old_variance + momentum * (variance - old_variance), is_unit)
        tl.store(batches + units, tl.load(batches + units, units == 0, 0) + 1, units == 0)


@triton.jit
def _norm_terms(
    statistics: tl.tensor, weight: tl.tensor, bias: tl.tensor, unit: tl.tensor, WIDTH: tl.constexpr
) -> tuple:
    """The norm is `(x - mean) * gain + shift`."""
    gain = load(statistics + WIDTH + unit, unit < WIDTH) * load(weight + unit, unit < WIDTH)
    return load(statistics + unit, unit < WIDTH), gain, load(bias + unit, unit < WIDTH)


@kernel
def _norm_swish(
    hidden: tl.tensor,
    conv_out: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    frames: tl.int64,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    tile, units = tile_position(WIDTH, UNITS)
    frame, unit = (tile * FRAMES + tl.arange(0, FRAMES))[:, None], units[None, :]
    cell, mask = frame * WIDTH + unit, (frame < frames) & (unit < WIDTH)
    mean, gain, shift = _norm_terms(statistics, weight, bias, unit, WIDTH)
    value, _ = swish_and_slope((load(conv_out + cell, mask) - mean) * gain + shift)
    store(hidden + cell, value, mask)


@kernel
def _norm_swish_backward(
    grad_normed: tl.tensor,
    hidden: tl.tensor,
    totals: tl.tensor,
    weight_sums: AnyAddress,
    bias_sums: AnyAddress,
    grad: tl.tensor,
    conv_out: tl.tensor,
    statistics: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    frames: tl.int64,
    parts: tl.int64,
    pitch: tl.int64,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    part, units = tile_position(WIDTH, UNITS)
    unit, is_unit = units[None, :], units < WIDTH
    mean, gain, shift = _norm_terms(statistics, weight, bias, unit, WIDTH)
    sum_dy = tl.full([FRAMES, UNITS], 0, tl.float32)
    sum_dy_xmu = sum_dy
    for start in range(part * FRAMES, frames, parts * FRAMES):
        frame = (start + tl.arange(0, FRAMES).to(tl.int64))[:, None]
        cell, mask = frame * WIDTH + unit, (frame < frames) & (unit < WIDTH)
        centred = load(conv_out + cell, mask) - mean
        value, slope = swish_and_slope(centred * gain + shift)
        gradient = load(grad + cell, mask) * slope
        store(hidden + cell, value, mask)
        store(grad_normed + cell, gradient, mask)
        sum_dy += gradient
        sum_dy_xmu += gradient * centred
    total_dy, total_dy_xmu = tl.sum(sum_dy, 0), tl.sum(sum_dy_xmu, 0)
    tl.store(totals + part * (2 * WIDTH) + units, total_dy, is_unit)
    tl.store(totals + part * (2 * WIDTH) + WIDTH + units, total_dy_xmu, is_unit)
    tl.store(bias_sums + part * pitch + units, total_dy, is_unit)
    tl.store(weight_sums + part * pitch + units, total_dy_xmu * load(statistics + WIDTH + units, is_unit), is_unit)


def merge_moments(parts: Tensor, eps: float, running: RunningStatistics | None) -> Tensor:
    count, size = parts.shape
    merged, (columns, tile) = parts.new_empty(size), column_tile(size // 2, _MERGED_UNITS, _MERGED_CELLS)
    *buffers, momentum = running or (None, None, None, 0.0)
    launch(_merge_moments, columns, (merged, *buffers), parts, count, eps, momentum, **tile)
    return merged


def norm_swish(conv_out: Tensor, frames: int, statistics: Tensor, norm: Norm) -> Tensor:
    hidden, (columns, tile) = conv_out.new_empty(frames, conv_out.shape[1]), column_tile(conv_out.shape[1])
    inputs = (conv_out, statistics, norm.weight, norm.bias, frames)
    launch(_norm_swish, blocks(frames, tile["FRAMES"]) * columns, (hidden,), *inputs, **tile)
    return hidden


def norm_swish_backward(
    grad: Tensor, conv_out: Tensor, statistics: Tensor, norm: Norm, norm_sums: Affine
) -> tuple[Tensor, Tensor, Tensor]:
    (frames, width), (parts, pitch) = grad.shape, sums_shape(norm_sums.weight)
    grad_normed, hidden, totals = torch.empty_like(grad), torch.empty_like(grad), statistics.new_empty(parts, 2 * width)
    columns, tile = column_tile(width)
    inputs = (grad, conv_out, statistics, norm.weight, norm.bias, frames, parts, pitch)
    launch(_norm_swish_backward, parts * columns, (grad_normed, hidden, totals, *norm_sums), *inputs, **tile)
    return grad_normed, hidden, totals.sum(0)
