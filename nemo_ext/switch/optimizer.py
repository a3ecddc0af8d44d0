"""Torch's fused update for a stock Adam or AdamW.

The optimizer is fused only for the length of each update. So schedulers, clipping, float16's scaler and checkpoints
all see stock's: one that is built fused unscales its own gradients, and Lightning then refuses to clip them.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import Adam, AdamW, Optimizer

from nemo_ext.switch.watch import full_name

_PLAIN_TENSORS = (Tensor, torch.nn.Parameter)


def why_not_fused(optimizer: Optimizer) -> str | None:
    if type(optimizer) not in (Adam, AdamW):
        return f"the optimizer is a {full_name(type(optimizer))}, not torch's Adam or AdamW"
    reasons = [
        _group_reason(group) or _weights_reason([weight for weight in group["params"] if weight.requires_grad])
        for group in optimizer.param_groups
    ]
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
    for kind, dtype, is_served_device in {(type(each), each.dtype, each.is_cuda or each.is_cpu) for each in weights}:
        if kind not in _PLAIN_TENSORS or dtype not in (torch.float32, torch.float64):
            return f"a weight is a {kind.__name__} of {dtype}"
        if not is_served_device:
            return "a weight is neither on a CPU nor on CUDA"
    return None


def _prepare(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether this update can be fused. The counts of steps go where the update that will run expects them."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    gradients: list[Any] = [weight.grad for weight in weights]
    states = list(filter(None, map(optimizer.state.get, weights)))
    # The kernel walks each tensor's memory, whatever its strides. A state's moments are all laid out alike.
    tensors = chain(weights, gradients, (state["exp_avg"] for state in states))
    if _weights_reason(weights) or not all(map(Tensor.is_contiguous, tensors)):
        _counts_to_the_host(optimizer, group)
        return False
    for state in states:
        if state["step"].is_cpu and not state["exp_avg"].is_cpu:
            state["step"] = state["step"].to(state["exp_avg"].device, torch.float32)
    return True


def _counts_to_the_host(optimizer: Optimizer, group: dict[str, Any]) -> None:
    for state in filter(None, map(optimizer.state.get, group["params"])):
        state["step"] = state["step"].cpu()
