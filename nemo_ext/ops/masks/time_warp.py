"""SpecAugment's time warp, kept inside each row's length."""

import torch
from torch import Tensor

from nemo_ext.ops.masks.draws import AdjustingDraws, below


def place_warps(draws: AdjustingDraws, lengths: Tensor, limit: int, strengths: Tensor) -> Tensor:
    """A frame of each row and where it moves to, as float32 `[batch, 2]`.

    It moves by up to `limit` frames (W in Park et al., 2019), less in a row too short for that, times the row's
    strength. `lengths` and `strengths` are `[batch, 1]`.
    """
    reach = ((lengths - 3) // 2).clamp(0, limit)
    anchors = reach + 1 + below(draws.anchors, (lengths - 2 * reach - 2).clamp(min=1))
    shifts = (below(draws.shifts, 2 * reach + 1) - reach) * strengths
    return torch.cat([anchors, anchors + shifts], dim=1).float()


def warp(features: Tensor, lengths: Tensor, warps: Tensor) -> Tensor:
    """Stretch one side of each anchor and squeeze the other, linearly. The ends and the padding stay as they are."""
    frame = torch.arange(features.shape[2], dtype=torch.float32, device=features.device)
    last = lengths.clamp(1, features.shape[2]).unsqueeze(1) - 1
    anchor, target = warps[:, :1], warps[:, 1:]
    before, after = frame * anchor / target, last - (last - frame) * (last - anchor) / (last - target).clamp(min=1)
    source = torch.where((frame >= last) | (anchor == target), frame, torch.where(frame <= target, before, after))
    left, right = (features.gather(2, side.long().unsqueeze(1).expand_as(features)) for side in (source, source.ceil()))
    weight = source.frac().unsqueeze(1).to(features.dtype)
    return torch.where(weight == 0, left, torch.lerp(left, right, weight))
