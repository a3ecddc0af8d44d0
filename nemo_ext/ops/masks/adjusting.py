"""What happens to drawn masks before they are applied, in plain torch: narrowing, wrapping, and placing the warps."""

import torch
from torch import Tensor

from nemo_ext.ops.masks.balanced import wrap
from nemo_ext.ops.masks.boxes import END_BIN, END_FRAME, FIRST_BIN, FIRST_FRAME
from nemo_ext.ops.masks.draws import AdjustingDraws
from nemo_ext.ops.masks.settings import MaskSettings
from nemo_ext.ops.masks.time_warp import place_warps


def adjust(
    settings: MaskSettings,
    draws: AdjustingDraws,
    boxes: Tensor,
    lengths: Tensor,
    bins: int,
    frames: int,
    strength: float,
) -> tuple[Tensor, Tensor | None]:
    """The final boxes, and the warps if `time_warp` is set. `boxes` may be overwritten."""
    lengths, warps = lengths.clamp(0, frames).unsqueeze(1), None
    if settings.narrows(strength) or settings.time_warp:
        strengths = (draws.choices < settings.probability).float() * strength
        if settings.narrows(strength):
            _narrow(settings, draws, boxes, lengths, strengths)
        if settings.time_warp:
            warps = place_warps(draws, lengths, settings.time_warp, strengths)
    return wrap(settings, boxes, lengths, bins) if settings.sampling == "balanced" else boxes, warps


def _narrow(settings: MaskSettings, draws: AdjustingDraws, boxes: Tensor, lengths: Tensor, strengths: Tensor) -> None:
    """Scale each mask's width by its row's strength, and drop the time masks that the row is too short for."""
    mask = torch.arange(boxes.shape[1], device=boxes.device)
    is_time = mask < settings.time_masks
    is_freq = ~is_time & (mask < settings.time_masks + settings.freq_masks)
    if settings.time_mask_rate is not None:
        kept = _rounded_at_random(lengths.float() * settings.time_mask_rate, draws.count_roundings)
        strengths = strengths * (~is_time | (mask < kept))
    for first, end, applies, roundings in (
        (FIRST_BIN, END_BIN, is_freq, draws.height_roundings),
        (FIRST_FRAME, END_FRAME, ~is_freq, draws.duration_roundings),
    ):
        widths = (boxes[..., end] - boxes[..., first]).float()
        scaled = torch.where(applies, widths * strengths, widths)
        boxes[..., end] = boxes[..., first] + _rounded_at_random(scaled, roundings)


def _rounded_at_random(values: Tensor, draws: Tensor) -> Tensor:
    """Up or down so that the mean is kept, which matters for values of a frame or two."""
    return values.int() + (draws < values.frac())
