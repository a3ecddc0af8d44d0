"""The start-up check of a normalization kernel."""

import torch

from nemo_ext.ops.normalize import reference
from nemo_ext.ops.normalize.kernels import Kernels, Variant
from nemo_ext.ops.normalize.options import FIXED
from nemo_ext.ops.probe_tools import expect_close, noise


def check(kernels: Kernels, device: torch.device, variant: Variant) -> None:
    kind, fills_padding, dtype = variant
    features = (3 * noise(2, 3, 70, device=device) - 8).to(dtype)
    fixed = noise(2, 3, device=device).exp() if kind == FIXED else None
    args = (features, torch.tensor([70, 41], device=device), kind, fixed, -1.0 if fills_padding else None)
    for actual, expected in zip(kernels.normalize(*args), reference.normalize(*args), strict=True):
        expect_close(actual, expected)
