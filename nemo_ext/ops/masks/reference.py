"""Placing and applying masks in plain torch: the definition, and the fallback. It never syncs.

Uniform numbers are drawn first, and every backend turns the same ones into the same boxes. Each field of a `*Draws`
tuple is `[batch, count]`.
"""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_ext.ops.masks.settings import MaskSettings

FIRST_BIN, END_BIN, FIRST_FRAME, END_FRAME = range(4)


class Masks(NamedTuple):
    """Half-open boxes, which may overlap or reach outside the row.

    Attributes:
        boxes: int32 `[batch, masks, 4]`, in the order `FIRST_BIN`, `END_BIN`, `FIRST_FRAME`, `END_FRAME`.
        time_masks: the first this many cover every bin.
        freq_masks: the next this many cover every frame. The rest are cutout rectangles.
    """

    boxes: Tensor
    time_masks: int
    freq_masks: int


class SpanDraws(NamedTuple):
    """Stock's four uniform draws, in the order in which it makes them; each is float32 `[batch, masks]`."""

    time_widths: Tensor
    time_starts: Tensor
    freq_widths: Tensor
    freq_starts: Tensor

    @classmethod
    def draw(cls, batch: int, time_masks: int, freq_masks: int, device: torch.device) -> "SpanDraws":
        counts = (time_masks, time_masks, freq_masks, freq_masks)
        # float32 whatever the features' dtype: bfloat16 cannot represent 257.
        return cls(*(torch.rand((batch, count), dtype=torch.float32, device=device) for count in counts))


def uniforms(batch: int, counts: Sequence[int], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    """A tensor for each count, from one launch. On a CPU they equal those of one `torch.rand` after another."""
    if not any(counts):
        return [torch.empty((batch, 0), dtype=dtype, device=device)] * len(counts)
    sizes = [batch * count for count in counts]
    parts = torch.rand(sum(sizes), dtype=dtype, device=device).split_with_sizes(sizes)
    return [part.view(batch, count) for part, count in zip(parts, counts, strict=True)]


def _randint(draws: Tensor, limits: Tensor) -> Tensor:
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
        """The sizes of the float32 fields, and those of the float64 ones."""
        narrows, warps = settings.narrows(strength), settings.time_warp > 0
        masks = settings.time_masks + settings.freq_masks + settings.rect_masks if narrows else 0
        return (int(narrows or warps), int(settings.time_mask_rate is not None), masks, masks), (int(warps),) * 2


class Kernels(Protocol):
    def place_spans(
        self, draws: SpanDraws, lengths: Tensor, bins: int, frames: int, time_width: int | float, freq_width: int
    ) -> Tensor: ...

    def place_balanced(
        self, settings: MaskSettings, draws: BalancedDraws, lengths: Tensor, bins: int, frames: int
    ) -> Tensor: ...

    def adjust(
        self,
        settings: MaskSettings,
        draws: AdjustingDraws,
        boxes: Tensor,
        lengths: Tensor,
        bins: int,
        frames: int,
        strength: float,
    ) -> tuple[Tensor, Tensor | None]: ...

    def warp(self, features: Tensor, lengths: Tensor, warps: Tensor) -> Tensor: ...

    def row_means(self, features: Tensor, lengths: Tensor) -> Tensor: ...

    def apply_masks(
        self, features: Tensor, lengths: Tensor, masks: Masks, fill: float | Tensor, inplace: bool
    ) -> Tensor: ...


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


def place_balanced(settings: MaskSettings, draws: BalancedDraws, lengths: Tensor, bins: int, frames: int) -> Tensor:
    """One box for each mask, without stock's biases.

    Stock's widths stop one short of the limit, and it never masks the last bin or frame. A fractional width under two
    frames masks nothing there, a short row may be erased, and cutout falls anywhere in the padded batch.

    Here a mask starts anywhere in its row and wraps around the edge, which is the only way to give every cell the same
    chance while keeping the drawn width. `adjust` does the wrapping, so these boxes may end past the row.
    """
    lengths = lengths.clamp(0, frames).unsqueeze(1)
    all_bins = torch.full_like(lengths, bins)
    longest: Tensor | int
    if isinstance(settings.time_width, float):
        longest = (lengths.double() * settings.time_width).long().clamp(min=int(settings.time_width > 0))
    else:
        longest = settings.time_width
    durations = _randint(draws.durations, lengths.clamp(max=longest) + 1)
    heights = _randint(draws.heights, all_bins.clamp(max=settings.freq_width) + 1)
    rect_durations = _randint(draws.rect_durations, lengths.clamp(max=settings.rect_time) + 1)
    rect_heights = _randint(draws.rect_heights, all_bins.clamp(max=settings.rect_freq) + 1)

    scale = _scale_within_cap(
        durations.sum(1, keepdim=True).double() / lengths.clamp(min=1),
        heights.sum(1, keepdim=True).double() / bins,
        (rect_durations * rect_heights).sum(1, keepdim=True).double() / (lengths.clamp(min=1) * bins),
        settings.cap,
    )
    durations, heights, rect_durations = ((sizes * scale).long() for sizes in (durations, heights, rect_durations))

    def anywhere(sizes: Tensor, extent: Tensor, drawn: Tensor) -> list[Tensor]:
        starts = _randint(drawn, extent)
        return [starts, starts + sizes]

    def everywhere(sizes: Tensor, extent: Tensor) -> list[Tensor]:
        return [torch.zeros_like(sizes), extent.expand_as(sizes)]

    kinds = [
        everywhere(durations, all_bins) + anywhere(durations, lengths, draws.onsets),
        anywhere(heights, all_bins, draws.lows) + everywhere(heights, lengths),
        anywhere(rect_heights, all_bins, draws.rect_lows) + anywhere(rect_durations, lengths, draws.rect_onsets),
    ]
    return torch.cat([torch.stack(corners, dim=2) for corners in kinds], dim=1).int()


def _wrap(settings: MaskSettings, boxes: Tensor, lengths: Tensor, bins: int) -> Tensor:
    """Add a copy of each box one period back, which covers whatever the original lost over the edge."""
    up, along = torch.zeros_like(boxes[:, :1]), torch.zeros_like(boxes[:, :1])
    up[:, :, FIRST_BIN : END_BIN + 1] = bins
    along[:, :, FIRST_FRAME : END_FRAME + 1] = lengths.view(-1, 1, 1)
    time, freq, rects = boxes.split([settings.time_masks, settings.freq_masks, settings.rect_masks], dim=1)
    return torch.cat([time, time - along, freq, freq - up, rects, rects - along, rects - up, rects - along - up], dim=1)


def _scale_within_cap(time: Tensor, freq: Tensor, cutout: Tensor, cap: float) -> Tensor:
    """The largest s ≤ 1 that keeps the worst-case masked share, 1 - (1 - s·time)(1 - s·freq) + s·cutout, ≤ cap."""
    linear = time + freq + cutout
    root = 2 * cap / (linear + (linear**2 - 4 * time * freq * cap).clamp(min=0).sqrt()).clamp(min=1e-12)
    return root.clamp(max=1) if cap < 1 else torch.ones_like(root)


def adjust(
    settings: MaskSettings,
    draws: AdjustingDraws,
    boxes: Tensor,
    lengths: Tensor,
    bins: int,
    frames: int,
    strength: float,
) -> tuple[Tensor, Tensor | None]:
    """Narrow and wrap the drawn `boxes`, which it may overwrite, and place the warps if `time_warp` is set."""
    lengths, warps = lengths.clamp(0, frames).unsqueeze(1), None
    if settings.narrows(strength) or settings.time_warp:
        strengths = (draws.choices < settings.probability).float() * strength
        if settings.narrows(strength):
            _narrow(settings, draws, boxes, lengths, strengths)
        if settings.time_warp:
            warps = _place_warps(draws, lengths, settings.time_warp, strengths)
    return _wrap(settings, boxes, lengths, bins) if settings.sampling == "balanced" else boxes, warps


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
    """Stochastic rounding. It keeps the mean, which matters for values of a frame or two."""
    return values.int() + (draws < values.frac())


def _place_warps(draws: AdjustingDraws, lengths: Tensor, limit: int, strengths: Tensor) -> Tensor:
    """A frame of each row and where it moves to, as float32 `[batch, 2]`.

    It moves by up to `limit` frames (W in Park et al., 2019), less in a row too short for that, times the row's
    strength. `lengths` and `strengths` are `[batch, 1]`.
    """
    reach = ((lengths - 3) // 2).clamp(0, limit)
    anchors = reach + 1 + _randint(draws.anchors, (lengths - 2 * reach - 2).clamp(min=1))
    shifts = (_randint(draws.shifts, 2 * reach + 1) - reach) * strengths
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
