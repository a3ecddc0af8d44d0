"""What the ops' start-up checks share. They draw from generators of their own, so no seeded run notices them."""

import torch
from torch import Tensor


def noise(*shape: int, device: torch.device) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32, device="cpu").to(device)


def expect_close(actual: Tensor, expected: Tensor) -> None:
    """Within the parity bound, plus the rounding of a narrow dtype."""
    rounding = 2 * torch.finfo(expected.dtype).eps if expected.is_floating_point() else 0
    if not torch.allclose(actual.double(), expected.double(), rtol=rounding, atol=2e-3, equal_nan=True):
        raise AssertionError(f"off by {(actual.double() - expected.double()).abs().max():.3g}")
