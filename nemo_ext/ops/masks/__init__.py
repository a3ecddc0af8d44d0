"""Applying masks to features. Drawing them is `sampler`'s job, so that every way of drawing shares one kernel."""

from typing import Any

import torch
from torch import Tensor

from nemo_ext.ops.backend import KERNEL_DTYPES, implementation, is_exporting
from nemo_ext.ops.masks import reference
from nemo_ext.ops.masks.boxes import Masks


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
    if is_exporting():
        return reference.apply_masks(features.detach(), lengths, masks, fill, False)
    needs_gradient = features.requires_grad and torch.is_grad_enabled()
    if not needs_gradient and not torch.compiler.is_compiling():
        return _run(features, lengths, masks, fill, inplace, backend)
    fills, constant = (fill, 0.0) if isinstance(fill, Tensor) else (None, fill)
    result = _operator(features, lengths, *masks, fills, constant, backend)
    return features.copy_(result) if inplace and not needs_gradient else result


def _run(features: Tensor, lengths: Tensor, masks: Masks, fill: float | Tensor, inplace: bool, backend: str) -> Tensor:
    source = features.detach().contiguous()
    if source.numel() == 0:
        return features if inplace else source.clone()
    lacks = "" if source.dtype in KERNEL_DTYPES else str(source.dtype)
    kernels = implementation("masks", backend, source.device, (source.dtype, isinstance(fill, Tensor), inplace), lacks)
    result = kernels.apply_masks(source, lengths, masks, fill, inplace)
    if not inplace:
        return result
    if not features.is_contiguous():
        return features.copy_(result)
    torch.autograd.graph.increment_version(features)  # autograd cannot see a kernel's writes
    return features


@torch.library.custom_op("nemo_ext::apply_masks", mutates_args=())
def _operator(
    features: Tensor,
    lengths: Tensor,
    boxes: Tensor,
    time_masks: int,
    freq_masks: int,
    fills: Tensor | None,
    fill: float,
    backend: str,
) -> Tensor:
    return _run(
        features, lengths, Masks(boxes, time_masks, freq_masks), fill if fills is None else fills, False, backend
    )


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, lengths, boxes, *ctx.counts, _, _, ctx.backend = inputs
    ctx.save_for_backward(lengths, boxes)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    return _operator(gradient, *ctx.saved_tensors, *ctx.counts, None, 0.0, ctx.backend), *[None] * 7


_operator.register_fake(lambda features, *_: features.new_empty(features.shape))
_operator.register_autograd(_backward, setup_context=_remember)
