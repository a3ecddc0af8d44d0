"""What the ops' start-up checks share. They draw from generators of their own, so no seeded run notices them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


def noise(*shape: int, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu").to(device)


def expect_close(actual: Tensor, expected: Tensor) -> None:
    """Within the parity bound, plus the rounding of a narrow dtype."""
    rounding = 2 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    if not torch.allclose(actual.double(), expected.double(), rtol=rounding, atol=2e-3, equal_nan=True):
        raise AssertionError(f"off by {(actual.double() - expected.double()).abs().max():.3g}")


def expect_same_gradients(
    kernel: Callable[..., Tensor], reference: Callable[..., Tensor], inputs: Sequence[Tensor]
) -> None:
    """Compare the results of two differentiable functions, and their gradients for each of `inputs`."""
    for actual, expected in zip(*(_with_gradients(function, inputs) for function in (kernel, reference)), strict=True):
        expect_close(actual, expected)


def _with_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    # The first use may come in validation, or inside another backward pass.
    with torch.inference_mode(False), torch.enable_grad():
        leaves = [tensor.detach().clone().requires_grad_() for tensor in inputs]
        result = function(*leaves)
        upstream = noise(*result.shape, device=result.device).to(result.dtype)
        return [result.detach(), *torch.autograd.grad(result, leaves, upstream)]
