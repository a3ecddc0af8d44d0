"""Normalization in plain torch: the definition, and the path for autograd and export."""

from typing import Protocol

import torch
from torch import Tensor

from nemo_ext.ops.normalize.options import ALL_FEATURES, EPSILON, FIXED


class Kernels(Protocol):
    def normalize(
        self, features: Tensor, lengths: Tensor, kind: int, fixed: Tensor | None, pad_value: float | None
    ) -> tuple[Tensor, Tensor]: ...


def normalize(
    features: Tensor, lengths: Tensor, kind: int, fixed: Tensor | None, pad_value: float | None
) -> tuple[Tensor, Tensor]:
    values = features.to(torch.promote_types(features.dtype, torch.float32))
    batch, count, frames = values.shape
    is_padding = torch.arange(frames, device=values.device) >= lengths.view(-1, 1, 1)

    if kind == FIXED:
        assert fixed is not None
        mean, deviation = fixed.view(2, -1, count, 1).unbind()
        centred = values - mean
    else:
        whole = kind == ALL_FEATURES
        cells = (~is_padding).sum(2, keepdim=True).to(values.dtype) * (count if whole else 1)
        # Centring on the first cell before summing makes a constant exactly 0.
        origin = (values[:, :1, :1] if whole else values[:, :, :1]).masked_fill(is_padding[:, :, :1], 0)
        centred = (values - origin).masked_fill_(is_padding, 0)
        shift = centred.sum((1, 2) if whole else 2, keepdim=True) / cells.clamp(min=1)
        norm = torch.linalg.vector_norm(centred.sub_(shift).masked_fill_(is_padding, 0), dim=2, keepdim=True)
        if whole:
            norm = torch.linalg.vector_norm(norm, dim=1, keepdim=True)
        mean, deviation = origin + shift, norm / (cells - 1).clamp(min=1).sqrt() + EPSILON
        if pad_value is None:
            centred = (values - origin).sub_(shift)

    result = centred / deviation if centred.requires_grad else centred.div_(deviation)
    if pad_value is not None:
        result = result.masked_fill_(is_padding, pad_value)
    return result.to(features.dtype), torch.stack([mean, deviation]).squeeze(3).expand(2, batch, count).contiguous()
