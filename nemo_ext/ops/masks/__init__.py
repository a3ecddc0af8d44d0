"""Applying SpecAugment's masks and time warp. `sampler` draws them, and every way of drawing shares one kernel."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_ext.ops.backend import KERNEL_DTYPES, KernelSet, expect_close, noise
from nemo_ext.ops.custom_op import Autograd, CustomOp, is_exporting, is_recorded, needs_gradient
from nemo_ext.ops.masks import reference
from nemo_ext.ops.masks.reference import AdjustingDraws, BalancedDraws, Kernels, Masks, SpanDraws
from nemo_ext.ops.masks.settings import MaskSettings

_BINS, _FRAMES = 20, 70  # of the probe's features


class Placing(NamedTuple):
    width_is_share: bool


class Applying(NamedTuple):
    dtype: torch.dtype
    fills_by_row: bool
    inplace: bool


# Dataclasses, because named tuples of different classes would be equal as cache keys.
@dataclass(frozen=True)
class Balancing:
    time_share: float | None
    cap: float


@dataclass(frozen=True)
class Adjusting:
    narrows: bool
    has_rate: bool
    warps: bool
    wraps: bool


@dataclass(frozen=True)
class Warping:
    dtype: torch.dtype


@dataclass(frozen=True)
class Averaging:
    dtype: torch.dtype


Variant = Placing | Balancing | Adjusting | Warping | Averaging | Applying


def apply_masks(
    features: Tensor,
    lengths: Tensor,
    masks: Masks,
    *,
    fill: float | Tensor = 0.0,
    inplace: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Overwrite the masked cells of each utterance, leaving its padding alone. Gradients pass through the rest.

    Args:
        features: `[batch, bins, frames]`.
        lengths: valid frames of each row, int64 `[batch]`.
        fill: one value, or one for each row.
        inplace: write into `features`, unless autograd needs them.
    """
    if inplace and not is_recorded(features):
        return _mask(features, lengths, masks, fill, backend, inplace=True)
    fills, constant = (fill, 0.0) if isinstance(fill, Tensor) else (None, fill)
    result = _custom_op(features, lengths, *masks, fills, constant, backend)
    return features.copy_(result) if inplace and not (needs_gradient(features) or is_exporting()) else result


def warp(features: Tensor, lengths: Tensor, warps: Tensor, backend: str = "auto") -> Tensor:
    """A copy of `features`, stretched in time by the sampler's `warps`. Autograd and graphs use plain torch."""
    kernels = reference if is_recorded(features) else _kernels_for(features, Warping(features.dtype), backend)
    return kernels.warp(features, lengths, warps)


def row_means(features: Tensor, lengths: Tensor, backend: str = "auto") -> Tensor:
    """The mean of each row's valid cells, as float32 `[batch]` with no gradient."""
    kernels = reference if is_recorded() else _kernels_for(features, Averaging(features.dtype), backend)
    return kernels.row_means(features.detach(), lengths)


def _kernels_for(features: Tensor, variant: Variant, backend: str) -> Kernels:
    unsupported_option = "" if features.dtype in KERNEL_DTYPES else str(features.dtype)
    return KERNEL_SET.kernels(backend, features.device, variant, unsupported_option)


def _mask(features: Tensor, lengths: Tensor, masks: Masks, fill: float | Tensor, backend: str, inplace: bool) -> Tensor:
    source = features.detach().contiguous()
    if source.numel() == 0:
        return features if inplace else source.clone()
    variant = Applying(source.dtype, fills_by_row=isinstance(fill, Tensor), inplace=inplace)
    result = _kernels_for(source, variant, backend).apply_masks(source, lengths, masks, fill, inplace)
    if not inplace:
        return result
    if not features.is_contiguous():
        return features.copy_(result)
    torch.autograd.graph.increment_version(features)  # autograd cannot see a kernel's writes
    return features


def _run(
    features: Tensor,
    lengths: Tensor,
    boxes: Tensor,
    time_masks: int,
    freq_masks: int,
    fills: Tensor | None,
    fill: float,
    backend: str,
) -> Tensor:
    masks = Masks(boxes, time_masks, freq_masks)
    return _mask(features, lengths, masks, fill if fills is None else fills, backend, inplace=False)


def _run_reference(features: Tensor, lengths: Tensor, *rest: Any) -> Tensor:
    boxes, time_masks, freq_masks, fills, fill, _ = rest
    masks = Masks(boxes, time_masks, freq_masks)
    return reference.apply_masks(features.detach(), lengths, masks, fill if fills is None else fills, False)


def _setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, lengths, boxes, *ctx.counts, _, _, ctx.backend = inputs
    ctx.save_for_backward(lengths, boxes)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (lengths, boxes), (time_masks, freq_masks) = ctx.saved_tensors, ctx.counts
    return _custom_op(gradient, lengths, boxes, time_masks, freq_masks, None, 0.0, ctx.backend), *[None] * 7


def probe(kernels: Kernels, device: torch.device, variant: Variant) -> None:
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
            # Values of one sign and size, because in half precision torch also rounds the interpolation weights.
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
    float32_counts, float64_counts = AdjustingDraws.counts(settings, strength)
    draws = AdjustingDraws(
        *_draws(float32_counts, torch.float32, device), *_draws(float64_counts, torch.float64, device)
    )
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


def load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.masks import cpu

        return cpu
    from nemo_ext.ops.masks import cuda

    return cuda


KERNEL_SET = KernelSet[Kernels, Variant](
    "masks",
    reference=reference,
    load=load,
    probe=probe,
    typical_variants=[Placing(width_is_share=True), Applying(torch.float32, fills_by_row=False, inplace=False)],
)
_custom_op: CustomOp[[Tensor, Tensor, Tensor, int, int, Tensor | None, float, str], Tensor] = CustomOp(
    "apply_masks",
    run=_run,
    reference=_run_reference,
    fake=lambda features, *_: features.new_empty(features.shape),
    autograd=Autograd(_setup_context, _backward),
)
