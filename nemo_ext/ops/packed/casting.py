"""Casting a layer's weights for mixed precision in one launch, where autocast takes one for each."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


def cast_together(weights: Sequence[Tensor], dtype: torch.dtype) -> Sequence[Tensor]:
    if all(weight.dtype == dtype for weight in weights):
        return weights
    return _CastTogether.apply(dtype, *weights)


def _copies(tensors: Sequence[Tensor], dtypes: Sequence[torch.dtype]) -> list[Tensor]:
    copies = [torch.empty_like(tensor, dtype=dtype) for tensor, dtype in zip(tensors, dtypes, strict=True)]
    torch._foreach_copy_(copies, list(tensors))
    return copies


class _CastTogether(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        copies = _copies(weights, [dtype] * len(weights))
        ctx.dtypes = [weight.dtype for weight in weights]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(copy for copy, weight in zip(copies, weights, strict=True) if not weight.requires_grad)
        )
        return tuple(copies)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        given = [index for index, gradient in enumerate(gradients) if gradient is not None]
        copies = _copies([gradients[index] for index in given], [ctx.dtypes[index] for index in given])
        by_index = dict(zip(given, copies, strict=True))
        return None, *(by_index.get(index) for index in range(len(gradients)))
