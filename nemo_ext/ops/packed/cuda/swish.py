"""Swish and dropout, in one pass."""

import torch
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.packed.cuda.common import (
    column_tile,
    drop,
    load,
    store,
    sums_shape,
    swish_and_slope,
    tile_position,
)
from nemo_ext.ops.packed.operands import Dropout
from nemo_ext.ops.triton_tools import AnyAddress, blocks, kernel, launch


@kernel
def _swish(
    hidden: tl.tensor,
    x: tl.tensor,
    seeds: AnyAddress,
    site: tl.int32,
    threshold: tl.int32,
    scale: tl.float32,
    frames: tl.int64,
    DROPOUT_ONLY: tl.constexpr,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    tile, units = tile_position(WIDTH, UNITS)
    frame, unit = (tile * FRAMES + tl.arange(0, FRAMES))[:, None], units[None, :]
    cell, mask = frame * WIDTH + unit, (frame < frames) & (unit < WIDTH)
    value = load(x + cell, mask)
    if not DROPOUT_ONLY:
        value, _ = swish_and_slope(value)
    store(hidden + cell, drop(value, seeds, site, threshold, scale, frame, unit), mask)


@kernel
def _swish_backward(
    grad_x: tl.tensor,
    hidden: tl.tensor,
    bias_sums: AnyAddress,
    grad: tl.tensor,
    x: tl.tensor,
    seeds: AnyAddress,
    site: tl.int32,
    threshold: tl.int32,
    scale: tl.float32,
    frames: tl.int64,
    parts: tl.int64,
    pitch: tl.int64,
    WIDTH: tl.constexpr,
    FRAMES: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    part, units = tile_position(WIDTH, UNITS)
    unit, total = units[None, :], tl.full([FRAMES, UNITS], 0, tl.float32)
    for start in range(part * FRAMES, frames, parts * FRAMES):
        frame = (start + tl.arange(0, FRAMES).to(tl.int64))[:, None]
        cell, mask = frame * WIDTH + unit, (frame < frames) & (unit < WIDTH)
        value, slope = swish_and_slope(load(x + cell, mask))
        factors = drop(tl.full([FRAMES, UNITS], 1, tl.float32), seeds, site, threshold, scale, frame, unit)
        gradient = load(grad + cell, mask) * factors * slope
        store(hidden + cell, value * factors, mask)
        store(grad_x + cell, gradient, mask)
        total += gradient
    if bias_sums is not None:
        tl.store(bias_sums + part * pitch + units, tl.sum(total, 0), units < WIDTH)


def _forward(x: Tensor, dropout: Dropout, dropout_only: bool) -> Tensor:
    (frames, width), hidden = x.shape, torch.empty_like(x)
    columns, tile = column_tile(width)
    launch(
        _swish,
        blocks(frames, tile["FRAMES"]) * columns,
        (hidden,),
        x,
        *dropout,
        frames,
        DROPOUT_ONLY=dropout_only,
        **tile,
    )
    return hidden


def drop_frames(x: Tensor, dropout: Dropout, factor: float = 1.0) -> Tensor:
    return _forward(x, dropout._replace(scale=factor * dropout.scale), True)


def swish(x: Tensor, dropout: Dropout) -> Tensor:
    return _forward(x, dropout, False)


def swish_backward(grad: Tensor, x: Tensor, dropout: Dropout, bias_sums: Tensor | None) -> tuple[Tensor, Tensor]:
    (frames, width), grad_x, hidden = x.shape, torch.empty_like(x), torch.empty_like(x)
    columns, tile = column_tile(width)
    parts, pitch = (blocks(frames, tile["FRAMES"]), 0) if bias_sums is None else sums_shape(bias_sums)
    inputs = (grad, x, *dropout, frames, parts, pitch)
    launch(_swish_backward, parts * columns, (grad_x, hidden, bias_sums), *inputs, **tile)
    return grad_x, hidden
