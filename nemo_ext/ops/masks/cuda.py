"""The mask kernels in Triton; `reference` defines each. Those that place or adjust boxes run one program a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.masks.reference import AdjustingDraws, BalancedDraws, Masks, SpanDraws
from nemo_ext.ops.masks.settings import MaskSettings
from nemo_ext.ops.triton_tools import AnyAddress, blocks, kernel, launch

_MASKS = 32


_BINS, _FRAMES = 16, 128

_FRAMES_SUMMED = 256


@triton.jit
def _randint(draws: tl.tensor, is_drawn: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return (tl.load(draws, is_drawn, 0) * limit.to(tl.float64)).to(tl.int64)


@triton.jit
def _store_box(
    box: tl.tensor, low: tl.tensor, high: tl.tensor, onset: tl.tensor, end: tl.tensor, is_box: tl.tensor
) -> None:
    tl.store(box, low, is_box)
    tl.store(box + 1, high, is_box)
    tl.store(box + 2, onset, is_box)
    tl.store(box + 3, end, is_box)


@triton.jit
def _scale_within_cap(time: tl.tensor, freq: tl.tensor, cutout: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    cap, linear = tl.full([], CAP, tl.float64), time + freq + cutout
    root = 2 * cap / tl.maximum(linear + tl.sqrt(tl.maximum(linear * linear - 4 * time * freq * cap, 0)), 1e-12)
    return tl.minimum(root, 1)


@kernel
def _place_balanced(
    boxes: tl.tensor,
    durations: tl.tensor,
    heights: tl.tensor,
    rect_durations: tl.tensor,
    rect_heights: tl.tensor,
    onsets: tl.tensor,
    lows: tl.tensor,
    rect_lows: tl.tensor,
    rect_onsets: tl.tensor,
    lengths: tl.tensor,
    time_masks: tl.int64,
    freq_masks: tl.int64,
    rect_masks: tl.int64,
    bins: tl.int64,
    frames: tl.int64,
    time_width: tl.int64,
    freq_width: tl.int64,
    rect_time: tl.int64,
    rect_freq: tl.int64,
    TIME_SHARE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`TIME_SHARE` and `CAP` are compiled in, which keeps all their digits: a float argument would be float32."""
    row = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + row), 0), frames)
    longest = time_width.to(tl.int64)
    if TIME_SHARE > 0:
        longest = tl.maximum((length.to(tl.float64) * tl.full([], TIME_SHARE, tl.float64)).to(tl.int64), 1)
    duration_limit, height_limit = tl.minimum(length, longest) + 1, tl.minimum(bins, freq_width) + 1
    rect_duration_limit, rect_height_limit = tl.minimum(length, rect_time) + 1, tl.minimum(bins, rect_freq) + 1
    most = tl.maximum(tl.maximum(time_masks, freq_masks), rect_masks)

    scale = tl.full([], 1, tl.float64)
    if CAP < 1:
        frame_sums, bin_sums = tl.zeros([BLOCK], tl.int64), tl.zeros([BLOCK], tl.int64)
        cell_sums = tl.zeros([BLOCK], tl.int64)
        for start in range(0, most, BLOCK):
            mask = start + tl.arange(0, BLOCK)
            frame_sums += _randint(durations + row * time_masks + mask, mask < time_masks, duration_limit)
            bin_sums += _randint(heights + row * freq_masks + mask, mask < freq_masks, height_limit)
            rect, is_rect = row * rect_masks + mask, mask < rect_masks
            duration = _randint(rect_durations + rect, is_rect, rect_duration_limit)
            cell_sums += duration * _randint(rect_heights + rect, is_rect, rect_height_limit)
        row_frames, row_bins = tl.maximum(length, 1).to(tl.float64), bins.to(tl.float64)
        scale = _scale_within_cap(
            tl.sum(frame_sums).to(tl.float64) / row_frames,
            tl.sum(bin_sums).to(tl.float64) / row_bins,
            tl.sum(cell_sums).to(tl.float64) / (row_frames * row_bins),
            CAP,
        )

    for start in range(0, most, BLOCK):
        mask = start + tl.arange(0, BLOCK)
        box = boxes + (row * (time_masks + freq_masks + rect_masks) + mask) * 4

        time, is_time = row * time_masks + mask, mask < time_masks
        duration = (_randint(durations + time, is_time, duration_limit).to(tl.float64) * scale).to(tl.int64)
        onset = _randint(onsets + time, is_time, length)
        _store_box(box, 0, bins, onset, onset + duration, is_time)

        freq, is_freq = row * freq_masks + mask, mask < freq_masks
        height = (_randint(heights + freq, is_freq, height_limit).to(tl.float64) * scale).to(tl.int64)
        low = _randint(lows + freq, is_freq, bins)
        _store_box(box + time_masks * 4, low, low + height, 0, length, is_freq)

        rect, is_rect = row * rect_masks + mask, mask < rect_masks
        duration = (_randint(rect_durations + rect, is_rect, rect_duration_limit).to(tl.float64) * scale).to(tl.int64)
        height = _randint(rect_heights + rect, is_rect, rect_height_limit)
        low, onset = _randint(rect_lows + rect, is_rect, bins), _randint(rect_onsets + rect, is_rect, length)
        _store_box(box + (time_masks + freq_masks) * 4, low, low + height, onset, onset + duration, is_rect)


def place_balanced(settings: MaskSettings, draws: BalancedDraws, lengths: Tensor, bins: int, frames: int) -> Tensor:
    counts = (settings.time_masks, settings.freq_masks, settings.rect_masks)
    boxes = lengths.new_empty((len(lengths), sum(counts), 4), dtype=torch.int32)
    is_share = isinstance(settings.time_width, float)
    launch(
        _place_balanced,
        len(lengths),
        (boxes,),
        *(*draws, lengths, *counts, bins, frames),
        *(0 if is_share else settings.time_width, settings.freq_width, settings.rect_time, settings.rect_freq),
        TIME_SHARE=settings.time_width if is_share else 0.0,
        CAP=settings.cap,
        BLOCK=_MASKS,
        num_warps=1,
        enable_fp_fusion=False,  # so that sizes round down as the reference's do
    )
    return boxes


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
        anchor = reach + 1 + _randint(anchors + row, True, tl.maximum(length - 2 * reach - 2, 1))
        shift = (_randint(shifts + row, True, 2 * reach + 1) - reach).to(tl.float32) * row_strength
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
            # Each kind's boxes are followed by their copies, in the order of `reference._wrap`.
            earlier_copies = tl.where(is_time, 0, tl.where(is_freq, time_masks, spans))
            box = result + (row * (2 * spans + 4 * rect_masks) + mask + earlier_copies) * 4
            next_copy = 4 * tl.where(is_time, time_masks, tl.where(is_freq, freq_masks, rect_masks))
            up, along = tl.where(is_freq, bins, 0), tl.where(is_freq, 0, length)
            _store_box(box, low, high, onset, end, is_mask)
            _store_box(box + next_copy, low - up, high - up, onset - along, end - along, is_mask)
            _store_box(box + 2 * next_copy, low - bins, high - bins, onset, end, is_rect)
            _store_box(box + 3 * next_copy, low - bins, high - bins, onset - length, end - length, is_rect)
        else:
            _store_box(result + index * 4, low, high, onset, end, is_mask)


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
        _store_box(boxes + (row * count + mask) * 4, first_bin, end_bin, first_frame, end_frame, mask < count)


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


@kernel
def _warp(
    result: tl.tensor,
    features: tl.tensor,
    lengths: tl.tensor,
    warps: tl.tensor,
    bins: tl.int64,
    frames: tl.int64,
    BLOCK_BINS: tl.constexpr,
    BLOCK_FRAMES: tl.constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    bin_blocks, frame_blocks = tl.cdiv(bins, BLOCK_BINS), tl.cdiv(frames, BLOCK_FRAMES)
    row = program // frame_blocks // bin_blocks
    index = program // frame_blocks % bin_blocks * BLOCK_BINS + tl.arange(0, BLOCK_BINS)[:, None]
    frame = program % frame_blocks * BLOCK_FRAMES + tl.arange(0, BLOCK_FRAMES)[None, :]

    last = (tl.minimum(tl.maximum(tl.load(lengths + row), 1), frames) - 1).to(tl.float32)
    anchor, target, time = tl.load(warps + 2 * row), tl.load(warps + 2 * row + 1), frame.to(tl.float32)
    before = tl.div_rn(time * anchor, target)
    after = last - tl.div_rn((last - time) * (last - anchor), tl.maximum(last - target, 1.0))
    source = tl.where(time <= target, before, after)
    stays = time >= tl.where(anchor == target, 0.0, last)
    whole, weight = tl.where(stays, frame, source.to(tl.int64)), tl.where(stays, 0.0, source - tl.floor(source))

    line, is_cell = (row * bins + index) * frames, (index < bins) & (frame < frames)
    left = tl.load(features + line + whole, is_cell, 0).to(tl.float32)
    right = tl.load(features + line + whole + 1, is_cell & (weight > 0), 0).to(tl.float32)
    tl.store(result + line + frame, tl.where(weight > 0, left + weight * (right - left), left), is_cell)


@kernel
def _row_means(
    means: tl.tensor,
    features: tl.tensor,
    lengths: tl.tensor,
    bins: tl.int64,
    frames: tl.int64,
    BLOCK_BINS: tl.constexpr,
    BLOCK_FRAMES: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.maximum(tl.load(lengths + row), 0), frames)
    sums = tl.zeros([BLOCK_BINS, BLOCK_FRAMES], tl.float32)
    for first_bin in range(0, bins, BLOCK_BINS):
        index = first_bin + tl.arange(0, BLOCK_BINS)[:, None]
        for first_frame in range(0, length, BLOCK_FRAMES):
            frame = first_frame + tl.arange(0, BLOCK_FRAMES)[None, :]
            cell = (row * bins + index) * frames + frame
            sums += tl.load(features + cell, (index < bins) & (frame < length), 0).to(tl.float32)
    tl.store(means + row, tl.sum(sums) / (tl.maximum(length, 1) * bins).to(tl.float32))


def warp(features: Tensor, lengths: Tensor, warps: Tensor) -> Tensor:
    (batch, bins, frames), features = features.shape, features.contiguous()
    result = torch.empty_like(features)
    programs = batch * blocks(bins, _BINS) * blocks(frames, _FRAMES)
    launch(_warp, programs, (result,), features, lengths, warps, bins, frames, BLOCK_BINS=_BINS, BLOCK_FRAMES=_FRAMES)
    return result


def row_means(features: Tensor, lengths: Tensor) -> Tensor:
    batch, bins, frames = features.shape
    means = features.new_empty(batch, dtype=torch.float32)
    launch(
        _row_means,
        batch,
        (means,),
        *(features.contiguous(), lengths, bins, frames),
        BLOCK_BINS=_BINS,
        BLOCK_FRAMES=_FRAMES_SUMMED,
        num_warps=8,
    )
    return means
