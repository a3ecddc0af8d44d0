"""The start-up check of the mask kernels."""

import torch
from torch import Tensor

from nemo_ext.ops.masks import reference
from nemo_ext.ops.masks.boxes import Masks, SpanDraws
from nemo_ext.ops.masks.draws import AdjustingDraws, BalancedDraws
from nemo_ext.ops.masks.kernels import Adjusting, Applying, Averaging, Balancing, Kernels, Placing, Variant, Warping
from nemo_ext.ops.masks.settings import MaskSettings
from nemo_ext.ops.probe_tools import expect_close, noise

_BINS, _FRAMES = 20, 70


def check(kernels: Kernels, device: torch.device, variant: Variant) -> None:
    lengths, features = torch.tensor([_FRAMES, 41], device=device), noise(2, _BINS, _FRAMES, device=device)
    match variant:
        case Placing(is_share):
            placing = (_span_draws(device), lengths, _BINS, _FRAMES, 0.3 if is_share else 12, 6)
            expect_close(kernels.place_spans(*placing), reference.place_spans(*placing))
        case Balancing():
            _check_balancing(kernels, lengths, variant)
        case Adjusting():
            _check_adjusting(kernels, lengths, variant)
        case Warping(dtype):
            # Values of one sign and size: in a narrow dtype torch rounds the weights too, which must not show.
            features = (1 + features.sigmoid()).to(dtype)
            warps = torch.tensor([[30, 35.5], [20, 13]], dtype=torch.float32, device=device)
            expect_close(kernels.warp(features, lengths, warps), reference.warp(features, lengths, warps))
        case Averaging(dtype):
            features = (features + 3).to(dtype)
            expect_close(kernels.row_means(features, lengths), reference.row_means(features, lengths))
        case Applying(dtype, fills_by_row, inplace):
            masks = Masks(reference.place_spans(_span_draws(device), lengths, _BINS, _FRAMES, 12, 6), 3, 3)
            features, fill = features.to(dtype), noise(2, device=device) if fills_by_row else -9.0
            expected = reference.apply_masks(features, lengths, masks, fill, False)
            expect_close(kernels.apply_masks(features, lengths, masks, fill, inplace), expected)


def _check_balancing(kernels: Kernels, lengths: Tensor, variant: Balancing) -> None:
    width = 40 if variant.time_share is None else variant.time_share
    settings = MaskSettings(
        freq_masks=2, time_masks=3, time_width=width, rect_masks=2, sampling="balanced", max_masked_share=variant.cap
    )
    draws = BalancedDraws(*_draws(BalancedDraws.counts(settings), torch.float64, lengths.device))
    arguments = (settings, draws, lengths, _BINS, _FRAMES)
    expect_close(kernels.place_balanced(*arguments), reference.place_balanced(*arguments))


def _check_adjusting(kernels: Kernels, lengths: Tensor, variant: Adjusting) -> None:
    settings = MaskSettings(
        freq_masks=2,
        time_masks=3,
        rect_masks=1,
        sampling="balanced" if variant.wraps else "stock",
        time_mask_rate=0.04 if variant.has_rate else None,
        time_warp=9 if variant.warps else 0,
    )
    strength, device = 0.7 if variant.narrows else 1.0, lengths.device
    singles, doubles = AdjustingDraws.counts(settings, strength)
    draws = AdjustingDraws(*_draws(singles, torch.float32, device), *_draws(doubles, torch.float64, device))
    boxes = reference.place_spans(_span_draws(device), lengths, _BINS, _FRAMES, 12, 6)
    actual, expected = (
        each.adjust(settings, draws, boxes.clone(), lengths, _BINS, _FRAMES, strength) for each in (kernels, reference)
    )
    for ours, truth in zip(actual, expected, strict=True):
        if ours is not None and truth is not None:
            expect_close(ours, truth)


def _span_draws(device: torch.device) -> SpanDraws:
    return SpanDraws(*_draws((3, 3, 3, 3), torch.float32, device))


def _draws(counts: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> list[Tensor]:
    drawn = noise(2, sum(counts), device=device).to(dtype).sigmoid()
    return [part.contiguous() for part in drawn.split(list(counts), dim=1)]
