"""Telling a wrong result from a rounded one."""

from collections.abc import Callable, Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nemo_ext.ops.backend import noise
from nemo_ext.switch.guard import Module, shallow_copy

_GRADIENT = "the gradient of "


def has_coarse_products(device: torch.device) -> bool:
    """Whether float32 products may be rounded to TF32 or bfloat16 here, as cuDNN's are by default."""
    x = noise(64, 64, 3, 3, device=device).detach()

    def is_coarse(product: Callable[[Tensor, Tensor], Tensor], x: Tensor) -> bool:
        exact = product(*[x.cpu().double()] * 2)
        return bool((product(x, x).cpu() - exact).norm() > 1e-5 * exact.norm())

    return device.type == "cuda" or is_coarse(F.conv2d, x) or is_coarse(F.linear, x.flatten(1))


def gradients(loss: Tensor, leaves: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Under the names that `expect_same` knows them by. There are none while gradients are off."""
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
        before_relu: how the names start whose gradients pass through a ReLU. Coarse rounding flips a few of its cells,
            and each flip is an error of a whole cell.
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


def copy_for_comparing(module: Module, dtype: torch.dtype = torch.float32) -> Module:
    """In at least `dtype`, with nothing random or recorded. Weights share their memory where they can."""
    new = shallow_copy(module)
    for name, child in module._modules.items():
        new._modules[name] = None if child is None else copy_for_comparing(child, dtype)
    for name, parameter in module._parameters.items():
        new._parameters[name] = None if parameter is None else nn.Parameter(_widened(parameter, dtype, copy=False))
    for name, buffer in module._buffers.items():
        is_statistic = name not in module._non_persistent_buffers_set
        new._buffers[name] = None if buffer is None else _widened(buffer, dtype, copy=is_statistic)
    if isinstance(new, nn.SyncBatchNorm):
        new.__class__ = nn.BatchNorm1d  # type: ignore[assignment]
    # A model with this name has asked for no layer's output.
    vars(new).update(model_guid=__name__, **{name: 0.0 for name in ("p", "dropout_rate") if name in vars(new)})
    if "_disable_adapters" in vars(new):  # Peft would take a merged adapter out of the weights, which are shared.
        vars(new)["_disable_adapters"] = False
    if "fuse_triton" in vars(new):  # A later NeMo's own kernels for subsampling need not take float64.
        vars(new)["fuse_triton"] = False
    if hasattr(strategy := vars(new).get("adapter_strategy"), "stochastic_depth"):
        vars(new)["adapter_strategy"] = type(strategy)()
    return new


def _widened(tensor: Tensor, dtype: torch.dtype, copy: bool) -> Tensor:
    dtype = torch.promote_types(tensor.dtype, dtype) if tensor.is_floating_point() else tensor.dtype
    return tensor.detach().to(dtype, copy=copy or tensor.is_inference())
