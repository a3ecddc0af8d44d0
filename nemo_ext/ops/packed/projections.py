"""The matrix products that open and close each block of a layer. Each keeps its input alone, and rebuilds the rest."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from nemo_ext.ops.packed.kernels import Affine, Kernels, kept_scale
from nemo_ext.ops.packed.layout import joined


class Closing(NamedTuple):
    """What surrounds a block's last product.

    Attributes:
        swish: whether Swish comes first.
        inner_dropout: the rate after Swish.
        dropout: the rate after the product.
        factor: scales what is added to the residual.
    """

    swish: bool
    inner_dropout: float
    dropout: float
    factor: float = 1.0


def normalize_and_project(x: Tensor, norm: Affine, eps: float, linears: Sequence[Affine]) -> Tensor:
    """Layer norm, then every one of `linears` in a single product, in their dtype."""
    bias = None if linears[0].bias is None else joined([bias for _, bias in linears if bias is not None])
    return _NormalizeAndProject.apply(x, *norm, eps, bias, *(linear.weight for linear in linears))


def project_and_add(residual: Tensor, x: Tensor, linear: Affine, closing: Closing, kernels: Kernels) -> Tensor:
    """`residual + factor * dropout(linear(dropout(swish(x))))`. Inner dropout overwrites cells of `x`."""
    return _ProjectAndAdd.apply(residual, x, *linear, closing, kernels)


class _NormalizeAndProject(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, shift: Tensor, eps: float, bias: Tensor, *weights: Tensor) -> Tensor:
        ctx.eps = eps
        ctx.save_for_backward(x, gain, shift, *weights)
        normalized = F.layer_norm(x, gain.shape, gain, shift, eps)
        return F.linear(normalized.to(weights[0].dtype), joined(weights), bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, shift, *weights = ctx.saved_tensors
        norm_needs, needs_bias, weights_need = (
            ctx.needs_input_grad[:3],
            ctx.needs_input_grad[4],
            ctx.needs_input_grad[5:],
        )
        normalized, mean, inverse_deviation = torch.native_layer_norm(x, gain.shape, gain, shift, ctx.eps)
        of_norm: Sequence[Tensor | None] = [None] * 3
        of_weights: Sequence[Tensor | None] = [None] * len(weights)
        if any(weights_need):
            of_weights = (gradient.T @ normalized.to(gradient.dtype)).split([len(weight) for weight in weights])
        if any(norm_needs):
            of_normalized = (gradient @ joined(weights)).to(x.dtype)
            of_norm = torch.ops.aten.native_layer_norm_backward(
                of_normalized, x, gain.shape, mean, inverse_deviation, gain, shift, norm_needs
            )
        return *of_norm, None, gradient.sum(0) if needs_bias else None, *of_weights


class _ProjectAndAdd(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, x: Tensor, weight: Tensor, bias: Tensor | None, closing: Closing, kernels: Kernels
    ) -> Tensor:
        hidden = kernels.swish(x, closing.inner_dropout) if closing.swish else x
        y = _product(hidden, weight.T, kept_scale(closing.inner_dropout), bias)
        record = kernels.draw(y, closing.dropout) if closing.dropout else None
        ctx.closing, ctx.kernels = closing, kernels
        ctx.save_for_backward(x, weight, record)
        if record is None:
            return torch.add(residual, y, alpha=closing.factor)
        return kernels.add_dropped(residual, y, record, closing.dropout, closing.factor * kept_scale(closing.dropout))

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, record), closing, kernels = ctx.saved_tensors, ctx.closing, ctx.kernels
        _, needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        of_y, factor = gradient.to(x.dtype), closing.factor * kept_scale(closing.dropout)
        if record is not None:
            of_y = kernels.drop(of_y, record, closing.dropout, factor)
        elif factor != 1:
            of_y = of_y * factor
        inner_scale = kept_scale(closing.inner_dropout)
        hidden, of_x = x, _product(of_y, weight, inner_scale) if needs_x or closing.swish else None
        if closing.swish:
            hidden, of_x = kernels.swish_backward(x, of_x)
        of_weight = _product(of_y.T, hidden, inner_scale) if needs_weight else None
        return gradient, of_x, of_weight, of_y.sum(0) if needs_bias else None, None, None


def _product(left: Tensor, right: Tensor, scale: float, bias: Tensor | None = None) -> Tensor:
    """`scale * left @ right + bias`, in one launch."""
    if bias is not None:
        return torch.addmm(bias, left, right, alpha=scale)
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)
