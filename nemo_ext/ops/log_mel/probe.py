"""The start-up check of a log-mel kernel."""

from types import ModuleType
from typing import Any

import torch

from nemo_ext.ops.log_mel import reference
from nemo_ext.ops.log_mel.options import LogMelOptions
from nemo_ext.ops.normalize.options import FIXED
from nemo_ext.ops.probe_tools import expect_close, noise


def check(
    kernels: ModuleType, device: torch.device, variant: tuple[LogMelOptions, int, int, bool, torch.dtype]
) -> None:
    """Run the very code path of the real call, on loud noise and wide filters, where rounding cannot mislead."""
    options, taps, mels, limits_bins, dtype = variant
    options = options._replace(dither=min(options.dither, 1e-9), pad_value=-1.0, pad_to=1, min_frames=0)
    bins, samples = options.n_fft // 2 + 1, options.n_fft + 6 * options.hop
    cpu = torch.device("cpu")
    tensors = (
        noise(2, samples, device=cpu),
        torch.tensor([samples, samples - options.hop - 1], device=cpu),
        noise(taps, device=cpu),
        noise(1, mels, bins, device=cpu).abs() / (bins * taps),
        noise(2, mels, device=cpu).exp() if options.normalize == FIXED else None,
        torch.tensor([bins, bins // 2], device=cpu) if limits_bins else None,
    )
    on_device: Any = [each if each is None else each.to(device) for each in tensors]
    # In float64, because a job that allows TF32 would otherwise make the reference the one that is wrong.
    exact: Any = [each.double() if each is not None and each.is_floating_point() else each for each in tensors]
    results = kernels.log_mel(*on_device, options, dtype, torch.Generator(device))
    expected = reference.log_mel(*exact, options=options._replace(dither=0.0), dtype=dtype)  # type: ignore[misc]
    for actual, truth in zip(results, expected, strict=True):
        expect_close(actual.cpu(), truth)
