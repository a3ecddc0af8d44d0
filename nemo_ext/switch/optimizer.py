"""Torch's fused update for a stock Adam or AdamW.

`fused` is set only during each update, so schedulers, clipping, `GradScaler` and checkpoints see stock's optimizer.
An optimizer that is built with `fused=True` unscales its own gradients, and Lightning then refuses to clip them.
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


def unfused_reason(optimizer: Optimizer) -> str | None:
    """None if torch's fused kernel serves at least one parameter group."""
    if type(optimizer) not in (Adam, AdamW):
        return f"the optimizer is a {full_name(type(optimizer))}, not torch's Adam or AdamW"
    reasons = [
        _group_reason(group) or _weights_reason([weight for weight in group["params"] if weight.requires_grad])
        for group in optimizer.param_groups
    ]
    return reasons[0] if all(reasons) else None


@contextmanager
def fused_updates(optimizer: Optimizer) -> Iterator[None]:
    """Within the block, torch's fused kernel updates each parameter group that it serves."""
    unfuse = ExitStack()

    def before_step(_: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        closure: Callable[[], Any] | None = args[1] if len(args) > 1 else kwargs.get("closure")

        def closure_then_fuse() -> Any:
            loss = closure() if closure else None  # Lightning's runs the whole step, and may save a checkpoint.
            unfuse.close()  # An update that raised has skipped its post hook.
            for group in optimizer.param_groups:
                if not _group_reason(group) and _prepare_update(optimizer, group):
                    unfuse.callback(group.update, fused=None)
                    group["fused"] = True
            return loss

        return args[:1], {"closure": closure_then_fuse}

    def restore_stock_state(*_: Any) -> None:
        unfuse.close()
        for group in optimizer.param_groups:
            if not _group_reason(group):
                _move_step_counts_to_cpu(optimizer, group)

    with (
        optimizer.register_step_pre_hook(before_step),
        optimizer.register_step_post_hook(lambda *_: unfuse.close()),
        optimizer.register_state_dict_pre_hook(restore_stock_state),
    ):
        try:
            yield
        finally:
            restore_stock_state()


def _group_reason(group: dict[str, Any]) -> str | None:
    for name in ("fused", "foreach"):
        if group[name] is not None:
            return f"the recipe sets {name}={group[name]} itself"
    if group["capturable"] or group["differentiable"]:
        return "the optimizer is capturable or differentiable"
    return None


def _weights_reason(weights: list[Tensor]) -> str | None:
    for kind, dtype, is_served_device in {(type(each), each.dtype, each.is_cuda or each.is_cpu) for each in weights}:
        # In 16 bits the fused kernel rounds once, where stock's update rounds after each operation.
        if kind not in _PLAIN_TENSORS or dtype not in (torch.float32, torch.float64):
            return f"a weight is a {kind.__name__} of {dtype}"
        if not is_served_device:
            return "a weight is neither on a CPU nor on CUDA"
    return None if all(map(Tensor.is_contiguous, weights)) else "a weight is not contiguous"


def _prepare_update(optimizer: Optimizer, group: dict[str, Any]) -> bool:
    """Whether this update can be fused. If so the step counts move to the weights' device, and if not to the CPU."""
    weights = [weight for weight in group["params"] if weight.grad is not None]
    gradients: list[Any] = [weight.grad for weight in weights]
    states = list(filter(None, map(optimizer.state.get, weights)))
    # The kernel ignores strides. The moments of one weight share a layout, so the first stands for all.
    tensors = chain(gradients, (state["exp_avg"] for state in states))
    if _weights_reason(weights) or not all(map(Tensor.is_contiguous, tensors)):
        _move_step_counts_to_cpu(optimizer, group)
        return False
    for state in states:
        if state["step"].is_cpu and not state["exp_avg"].is_cpu:
            state["step"] = state["step"].to(state["exp_avg"].device, torch.float32)
    return True


def _move_step_counts_to_cpu(optimizer: Optimizer, group: dict[str, Any]) -> None:
    for state in filter(None, map(optimizer.state.get, group["params"])):
        state["step"] = state["step"].cpu()
