"""The start-up check of a log-mel kernel."""

import torch
from torch import Tensor

from nemo_ext.ops.log_mel import reference
from nemo_ext.ops.log_mel.kernels import Kernels, Variant
from nemo_ext.ops.log_mel.options import LogMelOptions
from nemo_ext.ops.normalize.options import FIXED
from nemo_ext.ops.probe_tools import expect_close, noise


def check(kernels: Kernels, device: torch.device, variant: Variant) -> None:
    """Run the very code path of the real call, on loud noise and wide filters, where rounding cannot mislead."""
    options, taps, mels, limits_bins, dtype = variant
    options = options._replace(dither=min(options.dither, 1e-9), pad_value=-1.0, pad_to=1, min_frames=0)
    bins, samples = options.n_fft // 2 + 1, options.n_fft + 6 * options.hop
    cpu = torch.device("cpu")
    audio, lengths = noise(2, samples, device=cpu), torch.tensor([samples, samples - options.hop - 1], device=cpu)
    window, filterbank = noise(taps, device=cpu), noise(1, mels, bins, device=cpu).abs() / (bins * taps)
    fixed = noise(2, mels, device=cpu).exp() if options.normalize == FIXED else None
    bin_limits = torch.tensor([bins, bins // 2], device=cpu) if limits_bins else None

    def run(
        module: Kernels, place: torch.device, precision: torch.dtype, options: LogMelOptions
    ) -> tuple[Tensor, Tensor]:
        return module.log_mel(
            audio.to(place, precision),
            lengths.to(place),
            window.to(place, precision),
            filterbank.to(place, precision),
            None if fixed is None else fixed.to(place, precision),
            None if bin_limits is None else bin_limits.to(place),
            options,
            dtype,
            torch.Generator(place),
        )

    results = run(kernels, device, torch.float32, options)
    # In float64, because a job that allows TF32 would otherwise make the reference the one that is wrong.
    expected = run(reference, cpu, torch.float64, options._replace(dither=0.0))
    for actual, truth in zip(results, expected, strict=True):
        expect_close(actual.cpu(), truth)
