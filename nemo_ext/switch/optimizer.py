"""Torch's fused update for a stock Adam or AdamW.

The optimizer is fused only for the length of each update. So schedulers, clipping, float16's scaler and checkpoints
all see stock's: one that is built fused unscales its own gradients, and Lightning then refuses to clip them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from nemo_ext.switch.watch import full_name

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def why_not_fused(optimizer: Optimizer) -> str | None:
    if type(optimizer) not in (Adam, AdamW):
        return f"the optimizer is a {full_name(type(optimizer))}, not torch's Adam or AdamW"
    reasons = [_group_reason(group) or _weights_reason(group["params"]) for group in optimizer.param_groups]
    return reasons[0] if all(reasons) else None


@contextmanager
def fused_updates(optimizer: Optimizer) -> Iterator[None]:
    """Within the block, each group of weights that torch's fused kernel serves is updated by it."""
    update = ExitStack()

    def fuse() -> None:
        for group in optimizer.param_groups:
            if not _group_reason(group) and _prepare(optimizer, group):
                update.callback(group.update, fused=None)
                group["fused"] = True

    def before_step(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

        def closure_then_fuse() -> Any:
            loss = closure() if closure else None  # Lightning's runs the whole step, and may save a checkpoint.
            fuse()
            return loss

        return args[:1], {"closure": closure_then_fuse}

    def as_stock_saves_it(_: Optimizer, saved: dict[str, Any]) -> None:
        for group in saved["param_groups"]:
            for index in group["params"] if not _group_reason(group) else ():
                if state := saved["state"].get(index):
                    saved["state"][index] = state | {"step": state["step"].cpu()}

    with (
        optimizer.register_step_pre_hook(before_step),
        optimizer.register_step_post_hook(lambda *_: update.close()),
        optimizer.register_state_dict_post_hook(as_stock_saves_it),
    ):
        try:
            yield
        finally:
            update.close()
            for group in optimizer.param_groups:
                if not _group_reason(group):
                    _counts_to_the_host(optimizer, group)


def _group_reason(group: dict[str, Any]) -> str | None:
    for name in ("fused", "foreach"):
        if group[name] is not None:
            return f"the recipe sets {name}={group[name]} itself"
    if group["capturable"] or group["differentiable"]:
        return "the optimizer is capturable or differentiable"
    return None


def _weights_reason(weights: list[Tensor]) -> str | None:
    """In 16 bits the fused kernel rounds once where stock's update rounds at each operation."""
    for weight in weights:
        is_served = type(weight) in _PLAIN_TENSORS and (weight.is_cuda or weight.is_cpu)
        if weight.requires_grad and not (is_served and weight.dtype in (torch.float32, torch.float64)):
            return f"a weight is a {type(weight).__name__} of {weight.dtype} on {weight.device.type}"
    return None


def _prepare(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether this update can be fused. The counts of steps go where the update that will run expects them."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    states = [optimizer.state.get(weight) or {} for weight in weights]
    if _weights_reason(weights) or not all(map(_has_one_layout, weights, states)):
        _counts_to_the_host(optimizer, group)
        return False
    for weight, state in zip(weights, states, strict=True):
        if state and state["step"].device != weight.device:
            state["step"] = state["step"].to(weight.device, torch.float32)
    return True


def _has_one_layout(weight: Any, state: dict[str, Tensor]) -> bool:
    """The kernel walks the memory of each tensor, whatever its strides."""
    tensors = [weight, weight.grad, *(state[name] for name in _MOMENTS if name in state)]
    return weight.grad.layout == torch.strided and all(map(Tensor.is_contiguous, tensors))


def _counts_to_the_host(optimizer: Optimizer, group: dict[str, Any]) -> None:
    for state in filter(None, map(optimizer.state.get, group["params"])):
        state["step"] = state["step"].cpu()
