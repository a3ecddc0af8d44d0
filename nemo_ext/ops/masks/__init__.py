"""Applying masks to features. Drawing them is `sampler`'s job, so that every way of drawing shares one kernel."""

from typing import Any

import torch
from torch import Tensor

from nemo_ext.ops.backend import KERNEL_DTYPES
from nemo_ext.ops.masks import probe, reference
from nemo_ext.ops.masks.boxes import Masks
from nemo_ext.ops.masks.kernels import Applying, Averaging, Kernels, Placing, Variant, Warping, load
from nemo_ext.ops.op import Op
from nemo_ext.ops.operator import Backward, Operator, is_exporting, is_recorded, needs_gradient

OP = Op[Kernels, Variant](
    "masks",
    reference=reference,
    load=load,
    probe=probe.check,
    typical_variants=[Placing(width_is_share=True), Applying(torch.float32, fills_by_row=False, inplace=False)],
)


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
    result = _operator(features, lengths, *masks, fills, constant, backend)
    return features.copy_(result) if inplace and not (needs_gradient(features) or is_exporting()) else result


def warp(features: Tensor, lengths: Tensor, warps: Tensor, backend: str = "auto") -> Tensor:
    """A copy of `features`, stretched in time by the sampler's `warps`. Autograd and graphs get the reference."""
    kernels = reference if is_recorded(features) else _kernels_for(features, Warping(features.dtype), backend)
    return kernels.warp(features, lengths, warps)


def row_means(features: Tensor, lengths: Tensor, backend: str = "auto") -> Tensor:
    """The mean of each row's valid cells, as float32 `[batch]` with no gradient."""
    kernels = reference if is_recorded() else _kernels_for(features, Averaging(features.dtype), backend)
    return kernels.row_means(features.detach(), lengths)


def _kernels_for(features: Tensor, variant: Variant, backend: str) -> Kernels:
    unsupported_option = "" if features.dtype in KERNEL_DTYPES else str(features.dtype)
    return OP.kernels(backend, features.device, variant, unsupported_option)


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


def _plain(features: Tensor, lengths: Tensor, *rest: Any) -> Tensor:
    boxes, time_masks, freq_masks, fills, fill, _ = rest
    masks = Masks(boxes, time_masks, freq_masks)
    return reference.apply_masks(features.detach(), lengths, masks, fill if fills is None else fills, False)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, lengths, boxes, *ctx.counts, _, _, ctx.backend = inputs
    ctx.save_for_backward(lengths, boxes)


def _gradients(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    (lengths, boxes), (time_masks, freq_masks) = ctx.saved_tensors, ctx.counts
    return _operator(gradient, lengths, boxes, time_masks, freq_masks, None, 0.0, ctx.backend), *[None] * 7


_operator: Operator[[Tensor, Tensor, Tensor, int, int, Tensor | None, float, str], Tensor] = Operator(
    "apply_masks",
    run=_run,
    plain=_plain,
    allocate=lambda features, *_: features.new_empty(features.shape),
    backward=Backward(_remember, _gradients),
)
