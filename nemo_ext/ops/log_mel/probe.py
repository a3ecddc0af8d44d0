"""The start-up check of a log-mel kernel."""

from types import ModuleType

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
    args = (
        noise(2, samples, device=device),
        torch.tensor([samples, samples - options.hop - 1], device=device),
        noise(taps, device=device),
        noise(1, mels, bins, device=device).abs() / (bins * taps),
        noise(2, mels, device=device).exp() if options.normalize == FIXED else None,
        torch.tensor([bins, bins // 2], device=device) if limits_bins else None,
        options,
        dtype,
        torch.Generator(device),
    )
    for actual, expected in zip(kernels.log_mel(*args), reference.log_mel(*args), strict=True):
        expect_close(actual, expected)
