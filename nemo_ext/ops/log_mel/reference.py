"""The log-mel front end's options, and its definition in plain torch, which export uses too. It never syncs."""

import math
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn import functional

from nemo_ext.ops.normalize.options import NONE
from nemo_ext.ops.normalize.reference import normalize


class LogMelOptions(NamedTuple):
    """Flat scalars, so that they can be an operator's arguments and a cache key.

    Attributes:
        pad: implicit zeros on each side of the audio; `n_fft // 2` centres the frames.
        dropped_tail: samples at each row's end that count as padding. Stock drops `pad` of them when `exact_pad`
            is combined with pre-emphasis, and trained models expect it.
        guard: added before the logarithm, or with `clamp` its floor.
        splicing: copies of the features to stack, which is what stock's `frame_splicing` amounts to.
        normalize: a kind from `normalize.options`.
        pad_to: the frame count is rounded up to a multiple of this, and to at least `min_frames`.
    """

    n_fft: int = 512
    hop: int = 160
    pad: int = 256
    dropped_tail: int = 0
    preemph: float = 0.97
    dither: float = 0.0
    power: float = 2.0
    log: bool = True
    clamp: bool = False
    guard: float = 2.0**-24
    splicing: int = 1
    normalize: int = NONE
    pad_value: float = 0.0
    pad_to: int = 1
    min_frames: int = 0

    @property
    def length_offset(self) -> int:
        """A row of n samples has `(n + length_offset) // hop` valid frames, one fewer than the STFT yields."""
        return 2 * self.pad - self.n_fft

    def stft_frames(self, samples: int) -> int:
        return max((samples + self.length_offset) // self.hop + 1, 0) if samples else 0

    def padded(self, frames: int) -> int:
        rounded = (frames + self.pad_to - 1) // self.pad_to * self.pad_to
        # Not max(): a trace would freeze its choice.
        return (rounded + self.min_frames + abs(rounded - self.min_frames)) // 2 if self.min_frames else rounded

    def output_frames(self, samples: int) -> int:
        return self.padded(self.stft_frames(samples))


def dither_seed(device: torch.device, generator: torch.Generator | None) -> torch.Tensor:
    """One draw seeds a kernel's noise. It stays a tensor, so that a replayed CUDA graph draws a new one."""
    return torch.randint(2**62, (1,), dtype=torch.int64, device=device, generator=generator)


class Kernels(Protocol):
    def log_mel(
        self,
        audio: Tensor,
        lengths: Tensor,
        window: Tensor,
        filterbank: Tensor,
        fixed: Tensor | None,
        bin_limits: Tensor | None,
        options: LogMelOptions,
        dtype: torch.dtype,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]: ...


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
