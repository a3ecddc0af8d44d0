"""Audio samples to log-mel features."""

import functools
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_ext.errors import InputError
from nemo_ext.ops.arguments import checked_lengths
from nemo_ext.ops.backend import KERNEL_DTYPES, KernelSet, expect_close, noise
from nemo_ext.ops.custom_op import CustomOp
from nemo_ext.ops.log_mel import reference
from nemo_ext.ops.log_mel.reference import Kernels, LogMelOptions
from nemo_ext.ops.normalize.options import FIXED, PER_FEATURE, check_statistics

_FULL_SCALE = {torch.int16: 2**15, torch.int32: 2**31}
_SMALLEST_NORMAL = torch.finfo(torch.float32).tiny
_SMALLEST_FFT = 32  # a whole SIMD tile


class Variant(NamedTuple):
    options: LogMelOptions
    taps: int
    mels: int
    limits_bins: bool
    dtype: torch.dtype


def log_mel(
    audio: Tensor,
    lengths: Tensor,
    window: Tensor,
    filterbank: Tensor,
    options: LogMelOptions,
    *,
    fixed: Tensor | None = None,
    bin_limits: Tensor | None = None,
    dtype: torch.dtype = torch.float32,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Dither, pre-emphasis, STFT, mel filters, logarithm and normalization, computed in float32 with no gradient.

    Args:
        audio: `[batch, samples]`. Integers are scaled to ±1. What lies past a row's length never matters.
        lengths: valid samples of each row, `[batch]`.
        window: float32 `[taps]`, centred in each frame.
        filterbank: float32 `[1, mels, n_fft // 2 + 1]`.
        fixed: from `normalize.options.fixed_statistics`.
        bin_limits: int64 `[batch]`; each row's spectrum is zero from this bin up.

    Returns:
        `[batch, mels, frames]` in `dtype`, and the valid frames of each row.
    """
    if audio.dim() != 2:
        raise InputError(f"audio must be [batch, samples], not {tuple(audio.shape)}; mix channels down first.")
    lengths = checked_lengths(lengths, audio)
    if audio.requires_grad:
        audio = audio.detach()
    return _custom_op(audio, lengths, window, filterbank, fixed, bin_limits, dtype, backend, *options)


def as_float32(audio: Tensor) -> Tensor:
    if audio.is_floating_point():
        return audio.float()
    if audio.dtype not in _FULL_SCALE:
        raise InputError(f"audio is {audio.dtype}; give floats within ±1, int16 or int32.")
    return audio.float().div_(_FULL_SCALE[audio.dtype])


def _run(
    audio: Tensor,
    lengths: Tensor,
    window: Tensor,
    filterbank: Tensor,
    fixed: Tensor | None,
    bin_limits: Tensor | None,
    dtype: torch.dtype,
    backend: str,
    *settings: Any,
) -> tuple[Tensor, Tensor]:
    options, device = LogMelOptions(*settings), audio.device
    (batch, samples), (mels, bins), taps = audio.shape, filterbank.shape[-2:], window.shape[0]
    if batch == 0 or options.stft_frames(samples) == 0:
        features, _ = _allocate(audio, lengths, window, filterbank, fixed, bin_limits, dtype, backend, *settings)
        return features.fill_(options.pad_value), torch.zeros_like(lengths)
    # The kernels use raw pointers, and check no bounds.
    if taps > options.n_fft or bins != options.n_fft // 2 + 1:
        raise InputError(f"n_fft={options.n_fft} does not fit a window of {taps} samples and filters over {bins} bins.")
    if filterbank.device != device:
        raise InputError(f"the audio is on {device} and the front end on {filterbank.device}; move one with .to().")
    if fixed is not None:
        check_statistics(fixed, batch, mels * options.splicing)
    if audio.dtype != torch.float32:
        if audio.dtype in (torch.float16, torch.bfloat16):
            _warn_of_rounded_audio(audio.dtype)
        audio = as_float32(audio)
    variant = Variant(options, taps, mels, limits_bins=bin_limits is not None, dtype=dtype)
    kernels = KERNEL_SET.kernels(backend, device, variant, _unsupported_option(options, dtype))
    return kernels.log_mel(audio, lengths, window, filterbank, fixed, bin_limits, options, dtype)


def _run_reference(
    audio: Tensor,
    lengths: Tensor,
    window: Tensor,
    filterbank: Tensor,
    fixed: Tensor | None,
    bin_limits: Tensor | None,
    dtype: torch.dtype,
    backend: str,
    *settings: Any,
) -> tuple[Tensor, Tensor]:
    options = LogMelOptions(*settings)
    return reference.log_mel(as_float32(audio), lengths, window, filterbank, fixed, bin_limits, options, dtype)


def _unsupported_option(options: LogMelOptions, dtype: torch.dtype) -> str:
    if options.n_fft < _SMALLEST_FFT or options.n_fft & (options.n_fft - 1):
        return f"n_fft={options.n_fft} (it takes powers of two from {_SMALLEST_FFT})"
    if options.power not in (1, 2):
        return f"mag_power={options.power}"
    if options.splicing > 1:
        return "frame_splicing"
    if options.log and options.guard < _SMALLEST_NORMAL:
        return f"log_zero_guard_value={options.guard}"
    return "" if dtype in KERNEL_DTYPES else f"{dtype} output"


@functools.cache
def _warn_of_rounded_audio(dtype: torch.dtype) -> None:
    warnings.warn(
        f"The audio reached the front end as {dtype}, which changes its features greatly. Keep audio in float32: "
        "use mixed precision, or build the Trainer through NeMo's resolve_trainer_cfg.",
        stacklevel=2,
    )


def _allocate(audio: Tensor, lengths: Tensor, window: Tensor, filterbank: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    _, _, dtype, _, *settings = rest
    options = LogMelOptions(*settings)
    shape = (audio.shape[0], filterbank.shape[-2] * options.splicing, options.output_frames(audio.shape[1]))
    return audio.new_empty(shape, dtype=dtype), torch.empty_like(lengths)


_SCHEMA = (
    "(Tensor audio, Tensor lengths, Tensor window, Tensor filterbank, Tensor? fixed, Tensor? bin_limits, "
    "ScalarType dtype, str backend, "
    + ", ".join(f"{kind.__name__} {name}" for name, kind in LogMelOptions.__annotations__.items())
    + ") -> (Tensor, Tensor)"
)


def probe(kernels: Kernels, device: torch.device, variant: Variant) -> None:
    """Run the real call's code path on loud noise and wide filters, where rounding errors stay small."""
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
    # In float64, because a job that allows TF32 would otherwise make the reference itself inexact.
    expected = run(reference, cpu, torch.float64, options._replace(dither=0.0))
    for actual, truth in zip(results, expected, strict=True):
        expect_close(actual.cpu(), truth)


def load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.log_mel import cpu

        return cpu
    from nemo_ext.ops.log_mel import cuda

    return cuda


KERNEL_SET = KernelSet[Kernels, Variant](
    "log_mel",
    reference=reference,
    load=load,
    probe=probe,
    typical_variants=[
        Variant(
            LogMelOptions(dither=1e-5, normalize=PER_FEATURE), taps=400, mels=80, limits_bins=False, dtype=torch.float32
        )
    ],
)
_custom_op = CustomOp("log_mel", run=_run, reference=_run_reference, fake=_allocate, schema=_SCHEMA, is_random=True)
