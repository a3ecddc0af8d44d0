"""Second derivatives of the fused loss, which come from stock's code."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor


def with_stocks_second_derivative(
    loss: Tensor, stock_loss: Callable[..., Tensor], inputs: Sequence[Tensor], weights: Iterable[Tensor]
) -> Tensor:
    """Returns `loss`. A backward pass with `create_graph=True` differentiates `stock_loss(*inputs)` instead."""
    if not loss.requires_grad:
        return loss
    return _OursOrStock.apply(stock_loss, len(inputs), loss, *inputs, *(each for each in weights if each.requires_grad))


class _OursOrStock(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, stock_loss: Callable[..., Tensor], input_count: int, loss: Tensor, *sources: Tensor
    ) -> Tensor:
        device = sources[0].device.type
        is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        ctx.autocast = device, torch.get_autocast_dtype(device) if is_cast else None, is_cast
        ctx.stock_loss, ctx.input_count = stock_loss, input_count
        ctx.save_for_backward(*sources)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad[3:]
        if not torch.is_grad_enabled():
            return None, None, grad_loss, *[None] * len(needed)
        sources = ctx.saved_tensors
        # Views stop autograd here, even if the encoder's output is also an ancestor of the decoder's.
        inputs = [each.view_as(each) for each in sources[: ctx.input_count]]
        with torch.autocast(*ctx.autocast):
            loss = ctx.stock_loss(*inputs)
        wanted = [each for each, is_needed in zip([*inputs, *sources[len(inputs) :]], needed, strict=True) if is_needed]
        gradients = iter(torch.autograd.grad(loss, wanted, grad_loss.to(loss), create_graph=True, allow_unused=True))
        return None, None, None, *(next(gradients) if is_needed else None for is_needed in needed)
