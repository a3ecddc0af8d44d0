"""The uniform numbers that masks are made of. Each field is `[batch, count]`, and every backend reads the same ones."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from nemo_ext.ops.masks.settings import MaskSettings


def uniforms(batch: int, counts: Sequence[int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """A tensor for each count, from one launch. On a CPU they equal those of one `torch.rand` after another."""
    if not any(counts):
        return [torch.empty((batch, 0), dtype=dtype, device=device)] * len(counts)
    sizes = [batch * count for count in counts]
    parts = torch.rand(sum(sizes), dtype=dtype, device=device).split_with_sizes(sizes)
    return [part.view(batch, count) for part, count in zip(parts, counts, strict=True)]


def below(draws: Tensor, limits: Tensor) -> Tensor:
    """Float64 draws as whole numbers from 0 up to, but not including, each of the `[batch, 1]` limits."""
    return (draws * limits).long()


class BalancedDraws(NamedTuple):
    """Float64: the sizes of balanced masks, then their starts."""

    durations: Tensor
    heights: Tensor
    rect_durations: Tensor
    rect_heights: Tensor
    onsets: Tensor
    lows: Tensor
    rect_lows: Tensor
    rect_onsets: Tensor

    @staticmethod
    def counts(settings: MaskSettings) -> tuple[int, ...]:
        return 2 * (settings.time_masks, settings.freq_masks, settings.rect_masks, settings.rect_masks)


class AdjustingDraws(NamedTuple):
    """What `probability`, `time_mask_rate`, the strength and `time_warp` draw. A field that is not needed is empty.

    Attributes:
        choices: float32, whether a row is augmented.
        count_roundings: float32, whether a row's number of time masks rounds up. The next two do so for each mask.
        anchors: float64, the frame that time warp moves, and `shifts` how far.
    """

    choices: Tensor
    count_roundings: Tensor
    height_roundings: Tensor
    duration_roundings: Tensor
    anchors: Tensor
    shifts: Tensor

    @staticmethod
    def counts(settings: MaskSettings, strength: float) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the float32 fields, and of the float64 ones."""
        narrows, warps = settings.narrows(strength), settings.time_warp > 0
        masks = settings.time_masks + settings.freq_masks + settings.rect_masks if narrows else 0
        return (int(narrows or warps), int(settings.time_mask_rate is not None), masks, masks), (int(warps),) * 2
