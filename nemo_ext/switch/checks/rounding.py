"""Telling a wrong result from a rounded one."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.backend import noise
from nemo_ext.switch.guard import Module, isolated_copy

_GRADIENT = "the gradient of "
_FOR_COMPARING = {
    "p": 0.0,
    "dropout_rate": 0.0,
    "_disable_adapters": False,  # Peft would take a merged adapter out of the weights, which are shared.
}


def has_coarse_products(device: torch.device) -> bool:
    """Whether float32 products may be rounded to TF32 or bfloat16 here, as cuDNN's are by default."""
    x = noise(64, 64, 3, 3, device=device).detach()

    def is_coarse(product: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> bool:
        exact = product(*[x.cpu().double()] * 2)
        return bool((product(x, x).cpu() - exact).norm() > 1e-5 * exact.norm())

    return device.type == "cuda" or is_coarse(F.conv2d, x) or is_coarse(F.linear, x.flatten(1))


def gradients(loss: Tensor, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradients of `leaves`, named for `expect_same`. Empty while gradients are off."""
    if not (loss.requires_grad and leaves):
        return {}
    values = torch.autograd.grad(loss, list(leaves.values()), materialize_grads=True)
    return {_GRADIENT + name: value for name, value in zip(leaves, values, strict=True)}


def expect_same(
    actual: Mapping[str, Tensor],
    expected: Mapping[str, Tensor],
    *,
    is_coarse: bool,
    coarse_share: float = 0.03,
    before_relu: tuple[str, ...] = (),
) -> None:
    """Raise AssertionError unless each tensor is near stock's, as a share of its norm.

    Args:
        before_relu: prefixes of the names whose gradients pass through a ReLU. Coarse rounding flips the sign of a few
            of its inputs, and each flip changes a whole element of the gradient.
    """
    # Some gradients are zero but for rounding, so each is also allowed a share of the largest.
    floor = 0.05 * max((float(value.norm()) for name, value in expected.items() if _GRADIENT in name), default=0)
    for name, value in expected.items():
        share = coarse_share if is_coarse else 5e-3 if _GRADIENT in name else 5e-4
        if is_coarse and _GRADIENT in name and name.removeprefix(_GRADIENT).startswith(before_relu):
            share = 0.3
        size = float(value.norm()) + (floor if _GRADIENT in name else 1e-3)
        if actual[name].shape != value.shape or not (actual[name] - value).norm() <= share * size:
            raise AssertionError(f"{name} is not stock's")


def copy_for_comparing(module: Module) -> Module:
    """An isolated copy in at least float32, with no dropout, whose weights all take gradients."""
    new = isolated_copy(module, torch.float32).requires_grad_()
    for attributes in map(vars, new.modules()):
        attributes.update({name: value for name, value in _FOR_COMPARING.items() if name in attributes})
        if hasattr(strategy := attributes.get("adapter_strategy"), "stochastic_depth"):
            attributes["adapter_strategy"] = type(strategy)()
    return new
