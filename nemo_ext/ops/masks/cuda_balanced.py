"""`balanced.place_balanced` as one Triton kernel, a program a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.masks.draws import BalancedDraws
from nemo_ext.ops.masks.settings import MaskSettings
from nemo_ext.ops.triton_tools import kernel, launch

_MASKS = 32


@triton.jit
def below(draws: tl.tensor, is_drawn: tl.tensor, limit: tl.tensor) -> tl.tensor:
    return (tl.load(draws, is_drawn, 0) * limit.to(tl.float64)).to(tl.int64)


@triton.jit
def store_box(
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
            frame_sums += below(durations + row * time_masks + mask, mask < time_masks, duration_limit)
            bin_sums += below(heights + row * freq_masks + mask, mask < freq_masks, height_limit)
            rect, is_rect = row * rect_masks + mask, mask < rect_masks
            duration = below(rect_durations + rect, is_rect, rect_duration_limit)
            cell_sums += duration * below(rect_heights + rect, is_rect, rect_height_limit)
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
        duration = (below(durations + time, is_time, duration_limit).to(tl.float64) * scale).to(tl.int64)
        onset = below(onsets + time, is_time, length)
        store_box(box, 0, bins, onset, onset + duration, is_time)

        freq, is_freq = row * freq_masks + mask, mask < freq_masks
        height = (below(heights + freq, is_freq, height_limit).to(tl.float64) * scale).to(tl.int64)
        low = below(lows + freq, is_freq, bins)
        store_box(box + time_masks * 4, low, low + height, 0, length, is_freq)

        rect, is_rect = row * rect_masks + mask, mask < rect_masks
        duration = (below(rect_durations + rect, is_rect, rect_duration_limit).to(tl.float64) * scale).to(tl.int64)
        height = below(rect_heights + rect, is_rect, rect_height_limit)
        low, onset = below(rect_lows + rect, is_rect, bins), below(rect_onsets + rect, is_rect, length)
        store_box(box + (time_masks + freq_masks) * 4, low, low + height, onset, onset + duration, is_rect)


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
