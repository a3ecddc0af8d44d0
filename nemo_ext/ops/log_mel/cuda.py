"""The log-mel front end in Triton: one kernel frames the audio, cuFFT transforms it, one kernel takes the mels."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.log_mel.reference import LogMelOptions, dither_seed
from nemo_ext.ops.normalize.cuda import normalize_into
from nemo_ext.ops.normalize.options import NONE
from nemo_ext.ops.triton_tools import blocks, kernel, launch

_SAMPLES = 1024
_FEWEST_TRANSFORMS = 64
_MELS, _BINS, _FRAMES = 16, 32, 64


@triton.jit
def _noise(seed: tl.tensor, position: tl.tensor) -> tl.tensor:
    # Seven rounds is the fewest at which Philox passes BigCrush.
    return tl.randn(seed, position, n_rounds=7)


@kernel
def _frame(
    framed: tl.tensor,
    frame_lengths: tl.tensor,
    audio: tl.tensor,
    lengths: tl.tensor,
    window: tl.tensor,
    seed: tl.tensor,
    samples: tl.int64,
    frames: tl.int64,
    blocks_per_row: tl.int64,
    pad: tl.int64,
    dropped_tail: tl.int64,
    preemph: tl.float32,
    dither: tl.float32,
    N_FFT: tl.constexpr,
    HOP: tl.constexpr,
    TAPS: tl.constexpr,
    DITHERS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Prepare each sample once, then store it in every frame that holds it. Its noise is thus not redrawn."""
    program = tl.program_id(0).to(tl.int64)
    row, start = program // blocks_per_row, program % blocks_per_row * BLOCK
    length = tl.minimum(tl.maximum(tl.load(lengths + row), 0), samples)
    tl.store(frame_lengths + row, tl.maximum(length + 2 * pad - N_FFT, 0) // HOP, start == 0)

    first = start - pad
    sample, end = first + tl.arange(0, BLOCK), length - dropped_tail
    is_audio, has_previous = (sample >= 0) & (sample < end), (sample >= 1) & (sample < end)
    position = row * samples + sample
    current, previous = tl.load(audio + position, is_audio, 0), tl.load(audio + position - 1, has_previous, 0)
    if DITHERS:  # noqa: SIM102 - a compile-time branch around a run-time one
        if first < end:
            key = tl.load(seed)
            current += tl.where(is_audio, dither * _noise(key, position), 0)
            previous += tl.where(has_previous, dither * _noise(key, position - 1), 0)
    signal = current - preemph * previous

    offset = (start % HOP).to(tl.int32) + tl.arange(0, BLOCK)  # 64-bit division is slow
    latest_frame, earliest_tap = start // HOP + offset // HOP, offset % HOP
    for back in range((N_FFT + HOP - 1) // HOP):
        frame, tap = latest_frame - back, earliest_tap + back * HOP
        weight = tap - (N_FFT - TAPS) // 2
        is_inside = (weight >= 0) & (weight < TAPS)
        weighted = tl.where(is_inside, signal * tl.load(window + weight, is_inside, 0), 0)
        tl.store(
            framed + (row * frames + frame) * N_FFT + tap, weighted, (frame >= 0) & (frame < frames) & (tap < N_FFT)
        )


@triton.jit
def _band(filters: tl.tensor, is_mel: tl.tensor, BINS: tl.constexpr, BLOCK: tl.constexpr) -> tuple:
    """The bins in which any of these filters is nonzero. Found on every call, so loaded filters take effect."""
    lows = tl.full([filters.shape[0], BLOCK], BINS, tl.int32)
    highs = tl.zeros([filters.shape[0], BLOCK], tl.int32)
    for start in range(0, BINS, BLOCK):
        index = start + tl.arange(0, BLOCK)[None, :]
        is_used = tl.load(filters + index, is_mel & (index < BINS), 0) != 0
        lows, highs = tl.where(is_used, tl.minimum(lows, index), lows), tl.where(is_used, index + 1, highs)
    return tl.min(lows), tl.max(highs)


@kernel
def _mel(
    features: tl.tensor,
    spectrum: tl.tensor,
    frame_lengths: tl.tensor,
    filterbank: tl.tensor,
    bin_limits: tl.tensor,
    spectrum_frames: tl.int64,
    frames: tl.int64,
    guard: tl.float32,
    pad_value: tl.float32,
    MELS: tl.constexpr,
    BINS: tl.constexpr,
    MAGNITUDE: tl.constexpr,
    LOG: tl.constexpr,
    CLAMP: tl.constexpr,
    LIMITS_BINS: tl.constexpr,
    BLOCK_MELS: tl.constexpr,
    BLOCK_BINS: tl.constexpr,
    BLOCK_FRAMES: tl.constexpr,
) -> None:
    """`spectrum` is complex64 seen as int64, so that one load brings both parts."""
    program = tl.program_id(0).to(tl.int64)
    mel_blocks, frame_blocks = tl.cdiv(MELS, BLOCK_MELS), tl.cdiv(frames, BLOCK_FRAMES)
    row, start = program // mel_blocks // frame_blocks, program // mel_blocks % frame_blocks * BLOCK_FRAMES
    mel = (program % mel_blocks).to(tl.int32) * BLOCK_MELS + tl.arange(0, BLOCK_MELS)
    frame = start + tl.arange(0, BLOCK_FRAMES)[:, None]
    length = tl.load(frame_lengths + row)

    energy = tl.zeros([BLOCK_FRAMES, BLOCK_MELS], tl.float32)
    if start < length:
        filters, is_mel = filterbank + mel[:, None] * BINS, mel[:, None] < MELS
        spectra = spectrum + (row * spectrum_frames + frame) * BINS
        low, high = _band(filters, is_mel, BINS, 2 * BLOCK_BINS)
        if LIMITS_BINS:
            high = tl.minimum(high, tl.load(bin_limits + row).to(tl.int32))
        for first in range(low, high, BLOCK_BINS):
            # Both tiles have bins last, as memory does, so that a warp reads neighbours.
            index = first + tl.arange(0, BLOCK_BINS)[None, :]
            weights = tl.load(filters + index, is_mel & (index < high), 0)
            pairs = tl.load(spectra + index, (frame < length) & (index < high), 0)
            real = pairs.to(tl.int32).to(tl.float32, bitcast=True)
            imaginary = (pairs >> 32).to(tl.int32).to(tl.float32, bitcast=True)
            power = real * real + imaginary * imaginary
            if MAGNITUDE:
                power = tl.sqrt(power)
            # One TF32 product would break parity. Three keep about 20 bits, and no term is negative to cancel them.
            energy = tl.dot(power, tl.trans(weights), energy, input_precision="tf32x3")
        if LOG:
            energy = tl.log(tl.where(energy < guard, guard, energy) if CLAMP else energy + guard)
    result = tl.where(frame < length, energy, pad_value)
    cell = (row * MELS + mel[None, :]) * frames + frame
    tl.store(features + cell, result, (mel[None, :] < MELS) & (frame < frames))


def frame_audio(
    framed: Tensor,
    audio: Tensor,
    lengths: Tensor,
    window: Tensor,
    options: LogMelOptions,
    generator: torch.Generator | None,
) -> Tensor:
    """Write windowed frames into `framed`, `[batch, frames, n_fft]`, and return how many of each row's are valid."""
    (batch, samples), frames = audio.shape, framed.shape[1]
    frame_lengths = torch.empty_like(lengths)
    seed = dither_seed(audio.device, generator) if options.dither > 0 else lengths
    blocks_per_row = blocks((frames - 1) * options.hop + options.n_fft, _SAMPLES)
    launch(
        _frame,
        batch * blocks_per_row,
        (framed, frame_lengths),
        *(audio.contiguous(), lengths, window.contiguous(), seed, samples, frames, blocks_per_row),
        *(options.pad, options.dropped_tail, options.preemph, options.dither),
        N_FFT=options.n_fft,
        HOP=options.hop,
        TAPS=len(window),
        DITHERS=options.dither > 0,
        BLOCK=_SAMPLES,
        num_warps=8,
        maxnreg=64,  # Left to itself, ptxas stops at 40 registers and spills.
        enable_fp_fusion=False,  # so that cuFFT gets exactly the input that stock gives it
    )
    return frame_lengths


def planned_count(transforms: int) -> int:
    """Round up to one of four sizes per octave. cuFFT makes a plan for each count, and batches rarely repeat one."""
    step = max(2 ** transforms.bit_length() // 8, _FEWEST_TRANSFORMS)
    return blocks(transforms, step) * step


def _spectrum(
    audio: Tensor, lengths: Tensor, window: Tensor, options: LogMelOptions, generator: torch.Generator | None
) -> tuple[Tensor, Tensor]:
    """The complex STFT, `[batch, frames, bins]`, and the valid frames of each row."""
    batch, samples = audio.shape
    frames = max(options.stft_frames(samples) - 1, 1)  # the STFT's last frame never counts as valid
    used = batch * frames
    signals = audio.new_empty((planned_count(used), options.n_fft))
    signals[used:].zero_()  # cuFFT does not promise to keep a NaN to its own row
    frame_lengths = frame_audio(signals[:used].view(batch, frames, -1), audio, lengths, window, options, generator)
    return torch.fft.rfft(signals)[:used].view(batch, frames, -1), frame_lengths


def project_to_mels(
    features: Tensor,
    spectrum: Tensor,
    frame_lengths: Tensor,
    filterbank: Tensor,
    bin_limits: Tensor | None,
    options: LogMelOptions,
) -> None:
    """Write `features`, `[batch, mels, frames]`, from the complex `spectrum`, `[batch, fewer frames, bins]`."""
    batch, mels, frames = features.shape
    launch(
        _mel,
        batch * blocks(frames, _FRAMES) * blocks(mels, _MELS),
        (features,),
        *(spectrum.contiguous().view(torch.int64), frame_lengths, filterbank.contiguous()),
        *(frame_lengths if bin_limits is None else bin_limits, spectrum.shape[1], frames),
        *(options.guard, options.pad_value),
        MELS=mels,
        BINS=spectrum.shape[2],
        MAGNITUDE=options.power == 1,
        LOG=options.log,
        CLAMP=options.clamp,
        LIMITS_BINS=bin_limits is not None,
        BLOCK_MELS=_MELS,
        BLOCK_BINS=_BINS,
        BLOCK_FRAMES=_FRAMES,
        num_stages=1,  # the loop has few iterations, and pipelining it costs registers
    )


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
    spectrum, frame_lengths = _spectrum(audio, lengths, window, options, generator)
    shape = (len(audio), filterbank.shape[-2], options.output_frames(audio.shape[1]))
    features = audio.new_empty(shape, dtype=dtype)
    normalizes = options.normalize != NONE
    raw = audio.new_empty(shape) if normalizes and dtype != torch.float32 else features
    project_to_mels(raw, spectrum, frame_lengths, filterbank, bin_limits, options)
    if normalizes:
        normalize_into(features, raw, frame_lengths, options.normalize, fixed, options.pad_value)
    return features, frame_lengths
