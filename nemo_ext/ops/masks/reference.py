"""Placing and applying masks in plain torch: the definition, and the fallback. It never syncs."""

import torch
from torch import Tensor

from nemo_ext.ops.masks.adjusting import adjust
from nemo_ext.ops.masks.balanced import place_balanced
from nemo_ext.ops.masks.boxes import END_BIN, END_FRAME, FIRST_BIN, FIRST_FRAME, Masks, SpanDraws
from nemo_ext.ops.masks.time_warp import warp

__all__ = ["adjust", "apply_masks", "place_balanced", "place_spans", "row_means", "warp"]


def place_spans(
    draws: SpanDraws, lengths: Tensor, bins: int, frames: int, time_width: int | float, freq_width: int
) -> Tensor:
    """The boxes that stock's default mode makes of these draws. A float `time_width` is a share of the length."""
    lengths = lengths.clamp(0, frames).unsqueeze(1)
    time_limit = lengths.float() * time_width if isinstance(time_width, float) else time_width
    durations, heights = (draws.time_widths * time_limit).long(), (draws.freq_widths * freq_width).long()
    onsets, lows = (draws.time_starts * (lengths - durations)).long(), (draws.freq_starts * (bins - heights)).long()
    time = [torch.zeros_like(onsets), torch.full_like(onsets, bins), onsets, onsets + durations]
    freq = [lows, lows + heights, torch.zeros_like(lows), torch.full_like(lows, frames)]
    return torch.cat([torch.stack(time, dim=2), torch.stack(freq, dim=2)], dim=1).int()


def row_means(features: Tensor, lengths: Tensor) -> Tensor:
    """The mean of each row's valid cells, float32 `[batch]`."""
    is_valid = torch.arange(features.shape[2], device=features.device) < lengths.unsqueeze(1)
    frame_means = features.mean(1, dtype=torch.float32)
    return frame_means.where(is_valid, 0).sum(1) / is_valid.sum(1).clamp(min=1)


def apply_masks(features: Tensor, lengths: Tensor, masks: Masks, fill: float | Tensor, inplace: bool) -> Tensor:
    boxes, spans = masks.boxes.unsqueeze(3), masks.time_masks + masks.freq_masks
    bins, frames = (torch.arange(size, device=features.device) for size in features.shape[1:])
    is_valid = frames < lengths.view(-1, 1, 1)
    in_bins = (bins >= boxes[:, :, FIRST_BIN]) & (bins < boxes[:, :, END_BIN])
    in_frames = (frames >= boxes[:, :, FIRST_FRAME]) & (frames < boxes[:, :, END_FRAME]) & is_valid
    value = fill.to(features.dtype).view(-1, 1, 1) if isinstance(fill, Tensor) else features.new_full((), fill)

    # Span masks are broadcast from one axis; only cutout needs a mask the size of the features.
    result = torch.where(in_bins[:, masks.time_masks : spans].any(1).unsqueeze(2), value, features)
    result = torch.where(is_valid, result, features, out=features if inplace else result)
    torch.where(in_frames[:, : masks.time_masks].any(1, keepdim=True), value, result, out=result)
    if boxes.shape[1] > spans:
        covered = in_bins[:, spans:].transpose(1, 2).float() @ in_frames[:, spans:].float()
        torch.where(covered > 0, value, result, out=result)
    return result
