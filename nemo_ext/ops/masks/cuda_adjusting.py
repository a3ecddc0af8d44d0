"""`adjusting.adjust` as one Triton kernel, a program a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.masks.cuda_balanced import below, store_box
from nemo_ext.ops.masks.draws import AdjustingDraws
from nemo_ext.ops.masks.settings import MaskSettings
from nemo_ext.ops.triton_tools import AnyAddress, kernel, launch

_MASKS = 32


@triton.jit
def _rounded_at_random(value: tl.tensor, draw: tl.tensor) -> tl.tensor:
    whole = value.to(tl.int32)
    return whole + (draw < value - whole.to(tl.float32)).to(tl.int32)


@kernel
def _adjust(
    result: tl.tensor,
    warps: tl.tensor,
    choices: AnyAddress,
    count_roundings: AnyAddress,
    height_roundings: AnyAddress,
    duration_roundings: AnyAddress,
    anchors: AnyAddress,
    shifts: AnyAddress,
    boxes: tl.tensor,
    lengths: tl.tensor,
    time_masks: tl.int64,
    freq_masks: tl.int64,
    rect_masks: tl.int64,
    bins: tl.int64,
    frames: tl.int64,
    time_warp: tl.int64,
    probability: tl.float32,
    time_mask_rate: tl.float32,
    strength: tl.float32,
    NARROWS: tl.constexpr,
    HAS_RATE: tl.constexpr,
    WARPS: tl.constexpr,
    WRAPS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + row), 0), frames)
    if NARROWS or WARPS:
        row_strength = tl.where(tl.load(choices + row) < probability, strength, 0.0)
    kept_time_masks = time_masks
    if HAS_RATE:
        kept_time_masks = _rounded_at_random(length.to(tl.float32) * time_mask_rate, tl.load(count_roundings + row))
    if WARPS:
        reach = tl.minimum(tl.maximum(length - 3, 0) // 2, time_warp)
        anchor = reach + 1 + below(anchors + row, True, tl.maximum(length - 2 * reach - 2, 1))
        shift = (below(shifts + row, True, 2 * reach + 1) - reach).to(tl.float32) * row_strength
        tl.store(warps + 2 * row, anchor.to(tl.float32))
        tl.store(warps + 2 * row + 1, anchor.to(tl.float32) + shift)

    spans = time_masks + freq_masks
    count = spans + rect_masks
    for start in range(0, count, BLOCK):
        mask = start + tl.arange(0, BLOCK)
        is_mask, is_time, is_rect = mask < count, mask < time_masks, (mask >= spans) & (mask < count)
        is_freq, index = (mask >= time_masks) & (mask < spans), row * count + mask
        low, high = tl.load(boxes + index * 4, is_mask, 0), tl.load(boxes + index * 4 + 1, is_mask, 0)
        onset, end = tl.load(boxes + index * 4 + 2, is_mask, 0), tl.load(boxes + index * 4 + 3, is_mask, 0)
        if NARROWS:
            scale = tl.where(is_time & (mask >= kept_time_masks), 0.0, row_strength)
            height = (high - low).to(tl.float32) * tl.where(is_freq, scale, 1.0)
            duration = (end - onset).to(tl.float32) * tl.where(is_freq, 1.0, scale)
            high = low + _rounded_at_random(height, tl.load(height_roundings + index, is_mask, 0))
            end = onset + _rounded_at_random(duration, tl.load(duration_roundings + index, is_mask, 0))
        if WRAPS:
            # Each kind's boxes are followed by their copies, in the order of `balanced.wrap`.
            earlier_copies = tl.where(is_time, 0, tl.where(is_freq, time_masks, spans))
            box = result + (row * (2 * spans + 4 * rect_masks) + mask + earlier_copies) * 4
            next_copy = 4 * tl.where(is_time, time_masks, tl.where(is_freq, freq_masks, rect_masks))
            up, along = tl.where(is_freq, bins, 0), tl.where(is_freq, 0, length)
            store_box(box, low, high, onset, end, is_mask)
            store_box(box + next_copy, low - up, high - up, onset - along, end - along, is_mask)
            store_box(box + 2 * next_copy, low - bins, high - bins, onset, end, is_rect)
            store_box(box + 3 * next_copy, low - bins, high - bins, onset - length, end - length, is_rect)
        else:
            store_box(result + index * 4, low, high, onset, end, is_mask)


def adjust(
    settings: MaskSettings,
    draws: AdjustingDraws,
    boxes: Tensor,
    lengths: Tensor,
    bins: int,
    frames: int,
    strength: float,
) -> tuple[Tensor, Tensor | None]:
    batch = len(lengths)
    result = boxes.new_empty((batch, sum(settings.box_counts), 4))
    warps = boxes.new_empty((batch, 2), dtype=torch.float32)
    launch(
        _adjust,
        batch,
        (result, warps),
        *(*draws, boxes, lengths, settings.time_masks, settings.freq_masks, settings.rect_masks, bins, frames),
        *(settings.time_warp, float(settings.probability), float(settings.time_mask_rate or 0), float(strength)),
        NARROWS=settings.narrows(strength),
        HAS_RATE=settings.time_mask_rate is not None,
        WARPS=settings.time_warp > 0,
        WRAPS=settings.sampling == "balanced",
        BLOCK=_MASKS,
        num_warps=1,
        enable_fp_fusion=False,  # so that widths round as the reference's do
    )
    return result, warps if settings.time_warp else None
