"""The log-mel front end in plain torch: the definition, the fallback, and the path for export. It never syncs."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from nemo_ext.ops.log_mel.options import LogMelOptions
from nemo_ext.ops.normalize.options import NONE
from nemo_ext.ops.normalize.reference import normalize


def log_mel(
    audio: Tensor,
    lengths: Tensor,
    window: Tensor,
    filterbank: Tensor,
    fixed: Tensor | None,
    bin_limits: Tensor | None,
    options: LogMelOptions,
    dtype: torch.dtype,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    spectrum, lengths = spectrogram(audio, lengths, window, bin_limits, options, generator)
    with torch.autocast("cpu" if audio.is_meta else audio.device.type, enabled=False):
        features = filterbank @ spectrum
    if options.log:
        features = (features.clamp_(min=options.guard) if options.clamp else features.add_(options.guard)).log_()
    if options.splicing > 1:
        features = features.repeat(1, options.splicing, 1)
    frames = features.shape[2]
    if options.normalize == NONE:
        is_padding = torch.arange(frames, device=audio.device) >= lengths.view(-1, 1, 1)
        features = features.masked_fill_(is_padding, options.pad_value)
    else:
        features, _ = normalize(features, lengths, options.normalize, fixed, options.pad_value)
    if options.pad_to > 1 or options.min_frames:
        features = functional.pad(features, (0, options.padded(frames) - frames), value=options.pad_value)
    return features.to(dtype).contiguous(), lengths


def spectrogram(
    audio: Tensor,
    lengths: Tensor,
    window: Tensor,
    bin_limits: Tensor | None,
    options: LogMelOptions,
    generator: torch.Generator | None = None,
) -> tuple[Tensor, Tensor]:
    """|STFT| to the chosen power, `[batch, bins, frames]`, and the valid frames of each row."""
    samples = audio.shape[1]
    lengths = lengths.clamp(min=0).clamp(max=samples)
    is_padding = torch.arange(samples, device=audio.device) >= (lengths - options.dropped_tail).unsqueeze(1)
    if options.dither > 0:
        audio = torch.empty_like(audio).normal_(std=options.dither, generator=generator).add_(audio)
    if options.preemph:
        signal = functional.pad(audio[:, :-1], (1, 0)).mul_(-options.preemph).add_(audio).masked_fill_(is_padding, 0)
    else:
        signal = audio.masked_fill(is_padding, 0)
    signal = functional.pad(signal, (options.pad, options.pad))

    if torch.jit.is_tracing() and torch.onnx.is_in_onnx_export():
        power = _power_without_complex_numbers(signal, window, options)
    else:
        stft = torch.stft(
            signal, options.n_fft, options.hop, window.shape[0], window, center=False, return_complex=True
        )
        squares = torch.view_as_real(stft).square_()
        power = squares[..., 0] + squares[..., 1]
    if options.power != 2:
        power = power.pow_(options.power / 2)
    if bin_limits is not None:
        bins = torch.arange(options.n_fft // 2 + 1, device=audio.device)
        power = power.masked_fill_(bins.view(1, -1, 1) >= bin_limits.view(-1, 1, 1), 0)
    return power, (lengths + options.length_offset).clamp(min=0) // options.hop


def _power_without_complex_numbers(signal: Tensor, window: Tensor, options: LogMelOptions) -> Tensor:
    """The DFT as a strided convolution, which every ONNX runtime has."""
    n_fft, bins, spare = options.n_fft, options.n_fft // 2 + 1, options.n_fft - window.shape[0]
    turns = torch.arange(bins, device=signal.device).outer(torch.arange(n_fft, device=signal.device)) % n_fft
    angles = turns.double() * (2 * math.pi / n_fft)
    basis = torch.cat([angles.cos(), angles.sin()]) * functional.pad(window, (spare // 2, spare - spare // 2))
    parts = functional.conv1d(signal.unsqueeze(1), basis.float().view(2 * bins, 1, n_fft), stride=options.hop)
    real, imaginary = parts.split(bins, dim=1)
    return real * real + imaginary * imaginary
