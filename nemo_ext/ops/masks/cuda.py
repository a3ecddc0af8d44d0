"""Masking in Triton: one kernel turns stock's draws into boxes, and one applies any boxes in a single pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.masks.boxes import Masks, SpanDraws
from nemo_ext.ops.masks.cuda_adjusting import adjust
from nemo_ext.ops.masks.cuda_balanced import place_balanced, store_box
from nemo_ext.ops.masks.cuda_rows import row_means, warp
from nemo_ext.ops.triton_tools import AnyAddress, blocks, kernel, launch

__all__ = ["adjust", "apply_masks", "place_balanced", "place_spans", "row_means", "warp"]

_MASKS = 32
_BINS, _FRAMES = 16, 128


@triton.jit
def _span(widths: tl.tensor, starts: tl.tensor, is_mask: tl.tensor, limit: tl.tensor, size: tl.tensor) -> tuple:
    width = (tl.load(widths, is_mask, 0) * limit).to(tl.int32)
    start = (tl.load(starts, is_mask, 0) * (size - width).to(tl.float32)).to(tl.int32)
    return start, start + width


@kernel
def _place_spans(
    boxes: tl.tensor,
    time_widths: AnyAddress,
    time_starts: AnyAddress,
    freq_widths: AnyAddress,
    freq_starts: AnyAddress,
    lengths: tl.tensor,
    time_masks: tl.int64,
    freq_masks: tl.int64,
    bins: tl.int64,
    frames: tl.int64,
    time_width: tl.float32,
    freq_width: tl.float32,
    WIDTH_IS_SHARE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + row), 0), frames)
    time_limit = length.to(tl.float32) * time_width if WIDTH_IS_SHARE else time_width
    count = time_masks + freq_masks
    for start in range(0, count, BLOCK):
        mask = start + tl.arange(0, BLOCK)
        is_time, is_freq = mask < time_masks, (mask >= time_masks) & (mask < count)
        time, freq = row * time_masks + mask, row * freq_masks + mask - time_masks
        first_frame, end_frame = _span(time_widths + time, time_starts + time, is_time, time_limit, length)
        first_bin, end_bin = _span(freq_widths + freq, freq_starts + freq, is_freq, freq_width, bins)
        end_bin, end_frame = tl.where(is_time, bins, end_bin), tl.where(is_time, end_frame, frames)
        store_box(boxes + (row * count + mask) * 4, first_bin, end_bin, first_frame, end_frame, mask < count)


@kernel
def _apply_masks(
    result: tl.tensor,
    features: tl.tensor,
    lengths: tl.tensor,
    boxes: tl.tensor,
    fills: tl.tensor,
    count: tl.int64,
    bins: tl.int64,
    frames: tl.int64,
    fill: tl.float32,
    FILLS_BY_ROW: tl.constexpr,
    INPLACE: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    BLOCK_FRAMES: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    bin_blocks, frame_blocks = tl.cdiv(bins, BLOCK_BINS), tl.cdiv(frames, BLOCK_FRAMES)
    row, start = program // frame_blocks // bin_blocks, program % frame_blocks * BLOCK_FRAMES
    index = (program // frame_blocks % bin_blocks).to(tl.int32) * BLOCK_BINS + tl.arange(0, BLOCK_BINS)[:, None]
    frame = start.to(tl.int32) + tl.arange(0, BLOCK_FRAMES)[None, :]
    length = tl.load(lengths + row)

    is_masked = tl.zeros([BLOCK_BINS, BLOCK_FRAMES], tl.int1)
    for mask in range(0, tl.where(start < length, count, 0)):
        box = boxes + (row * count + mask) * 4
        in_bins = (index >= tl.load(box)) & (index < tl.load(box + 1))
        is_masked |= in_bins & (frame >= tl.load(box + 2)) & (frame < tl.load(box + 3))
    is_masked &= frame < length

    cell, is_cell = (row * bins + index) * frames + frame, (index < bins) & (frame < frames)
    value = tl.cast(tl.load(fills + row) if FILLS_BY_ROW else fill, result.dtype.element_ty)
    if INPLACE:
        tl.store(result + cell, value, is_cell & is_masked)
    else:
        tl.store(result + cell, tl.where(is_masked, value, tl.load(features + cell, is_cell & ~is_masked)), is_cell)


def place_spans(
    draws: SpanDraws, lengths: Tensor, bins: int, frames: int, time_width: int | float, freq_width: int
) -> Tensor:
    time_masks, freq_masks = draws.time_widths.shape[1], draws.freq_widths.shape[1]
    boxes = lengths.new_empty((len(lengths), time_masks + freq_masks, 4), dtype=torch.int32)
    launch(
        _place_spans,
        len(lengths),
        (boxes,),
        *(*draws, lengths, time_masks, freq_masks, bins, frames, float(time_width), float(freq_width)),
        WIDTH_IS_SHARE=isinstance(time_width, float),
        BLOCK=_MASKS,
        num_warps=1,
    )
    return boxes


def apply_masks(features: Tensor, lengths: Tensor, masks: Masks, fill: float | Tensor, inplace: bool) -> Tensor:
    batch, bins, frames = features.shape
    result = features if inplace else torch.empty_like(features)
    fills, constant = (fill.float(), 0.0) if isinstance(fill, Tensor) else (features, fill)
    launch(
        _apply_masks,
        batch * blocks(bins, _BINS) * blocks(frames, _FRAMES),
        (result,),
        *(features, lengths, masks.boxes, fills, masks.boxes.shape[1], bins, frames, constant),
        FILLS_BY_ROW=isinstance(fill, Tensor),
        INPLACE=inplace,
        BLOCK_BINS=_BINS,
        BLOCK_FRAMES=_FRAMES,
    )
    return result
