"""Masks without stock's biases, drawn on the device.

A mask starts anywhere in its row and wraps around the edge, the only way to give every cell the same chance while
keeping the drawn width.
"""

import torch
from torch import Tensor

from nemo_ext.ops.masks.boxes import END_BIN, END_FRAME, FIRST_BIN, FIRST_FRAME
from nemo_ext.ops.masks.draws import BalancedDraws, below
from nemo_ext.ops.masks.settings import MaskSettings


def place_balanced(settings: MaskSettings, draws: BalancedDraws, lengths: Tensor, bins: int, frames: int) -> Tensor:
    """One box a mask, not yet wrapped: it may end past the row's last bin or frame."""
    lengths = lengths.clamp(0, frames).unsqueeze(1)
    all_bins = torch.full_like(lengths, bins)
    longest: Tensor | int
    if isinstance(settings.time_width, float):
        longest = (lengths.double() * settings.time_width).long().clamp(min=int(settings.time_width > 0))
    else:
        longest = settings.time_width
    durations = below(draws.durations, lengths.clamp(max=longest) + 1)
    heights = below(draws.heights, all_bins.clamp(max=settings.freq_width) + 1)
    rect_durations = below(draws.rect_durations, lengths.clamp(max=settings.rect_time) + 1)
    rect_heights = below(draws.rect_heights, all_bins.clamp(max=settings.rect_freq) + 1)

    scale = _scale_within_cap(
        durations.sum(1, keepdim=True).double() / lengths.clamp(min=1),
        heights.sum(1, keepdim=True).double() / bins,
        (rect_durations * rect_heights).sum(1, keepdim=True).double() / (lengths.clamp(min=1) * bins),
        settings.cap,
    )
    durations, heights, rect_durations = ((sizes * scale).long() for sizes in (durations, heights, rect_durations))

    def anywhere(sizes: Tensor, extent: Tensor, drawn: Tensor) -> list[Tensor]:
        starts = below(drawn, extent)
        return [starts, starts + sizes]

    def everywhere(sizes: Tensor, extent: Tensor) -> list[Tensor]:
        return [torch.zeros_like(sizes), extent.expand_as(sizes)]

    kinds = [
        everywhere(durations, all_bins) + anywhere(durations, lengths, draws.onsets),
        anywhere(heights, all_bins, draws.lows) + everywhere(heights, lengths),
        anywhere(rect_heights, all_bins, draws.rect_lows) + anywhere(rect_durations, lengths, draws.rect_onsets),
    ]
    return torch.cat([torch.stack(corners, dim=2) for corners in kinds], dim=1).int()


def wrap(settings: MaskSettings, boxes: Tensor, lengths: Tensor, bins: int) -> Tensor:
    """Add a copy of each box one period back, which covers whatever the original lost over the edge."""
    up, along = torch.zeros_like(boxes[:, :1]), torch.zeros_like(boxes[:, :1])
    up[:, :, FIRST_BIN : END_BIN + 1] = bins
    along[:, :, FIRST_FRAME : END_FRAME + 1] = lengths.view(-1, 1, 1)
    time, freq, rects = boxes.split([settings.time_masks, settings.freq_masks, settings.rect_masks], dim=1)
    return torch.cat([time, time - along, freq, freq - up, rects, rects - along, rects - up, rects - along - up], dim=1)


def _scale_within_cap(time: Tensor, freq: Tensor, cutout: Tensor, cap: float) -> Tensor:
    """The largest s up to 1 with 1 - (1 - s·time)(1 - s·freq) + s·cutout ≤ cap: the most that can be masked."""
    linear = time + freq + cutout
    root = 2 * cap / (linear + (linear**2 - 4 * time * freq * cap).clamp(min=0).sqrt()).clamp(min=1e-12)
    return root.clamp(max=1) if cap < 1 else torch.ones_like(root)
