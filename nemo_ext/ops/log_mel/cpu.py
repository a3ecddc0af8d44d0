"""Samples to normalized log-mel features in one numba kernel, with one frame in each SIMD lane.

A task is a stretch of one row. The thread that finishes a row's last task normalizes the row while it is still in
cache. No result depends on which thread takes which task. Padding is filled, and never read. Dither is a hash of
each sample's position, since `torch.randn` alone would cost as much as the rest of the kernel.

The FFT reads a frame of n samples as n/2 complex points, and transforms them in place by radix-4 decimation in
frequency. Point k is the two vectors at `k * _POINT`: its real part, then its imaginary part.
"""

import functools
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from nemo_ext.ops import simd
from nemo_ext.ops.log_mel.reference import LogMelOptions, dither_seed
from nemo_ext.ops.normalize.cpu import normalize_row, statistics_buffer
from nemo_ext.ops.normalize.options import NONE
from nemo_ext.ops.numba_tools import (
    fetch_and_increment,
    inlined,
    run_on_threads,
    subroutine,
    team_kernel,
    thread_count,
)
from nemo_ext.ops.simd import LANES, at, gaussian_pair, load, log, splat, sqrt, store

_POINT = 2 * LANES

_STAGED_FRAMES = 32  # dithered and pre-emphasised together: few enough for the cache, enough to share their overlap
_FFT_POINTS_PER_THREAD = 50_000
_TASKS_PER_THREAD = 8
_NO_LIMITS = np.empty(0, np.int64)
_GOLDEN = -0x61C8864680B583EB  # 2⁶⁴/φ, which spreads the rows' noise keys apart


@functools.cache
def _fft_tables(n_fft: int) -> tuple[np.ndarray, np.ndarray]:
    """exp(-2πik / n_fft) as float32 pairs, and the offset at which each output point ends up."""
    twiddles = np.exp(-2j * np.pi * np.arange(n_fft) / n_fft).astype(np.complex64).view(np.float32)
    span = n_fft // 2
    digits, places = np.arange(span + 1) % span, np.zeros(span + 1, np.int64)
    while span > 1:
        radix = min(span, 4)
        span //= radix
        digits, digit = np.divmod(digits, radix)
        places += digit * span * _POINT
    return twiddles, places


@inlined
def _butterfly(points: Any, first: int, gap: int) -> tuple[Any, ...]:
    a_re, a_im = load(points, first), load(points, first + LANES)
    b_re, b_im = load(points, first + gap), load(points, first + gap + LANES)
    c_re, c_im = load(points, first + 2 * gap), load(points, first + 2 * gap + LANES)
    d_re, d_im = load(points, first + 3 * gap), load(points, first + 3 * gap + LANES)
    even_re, even_im, odd_re, odd_im = a_re + c_re, a_im + c_im, b_re + d_re, b_im + d_im
    left_re, left_im, right_re, right_im = a_re - c_re, a_im - c_im, b_im - d_im, d_re - b_re
    return (
        (even_re + odd_re, even_im + odd_im),
        (left_re + right_re, left_im + right_im),
        (even_re - odd_re, even_im - odd_im),
        (left_re - right_re, left_im - right_im),
    )


@inlined
def _put(points: Any, offset: int, value: tuple[Any, Any]) -> None:
    store(points, offset, value[0])
    store(points, offset + LANES, value[1])


@inlined
def _twiddled(value: tuple[Any, Any], twiddles: Any, index: int) -> tuple[Any, Any]:
    cosine, sine = twiddles[2 * index], twiddles[2 * index + 1]
    return value[0] * cosine - value[1] * sine, value[0] * sine + value[1] * cosine


@subroutine
def _fft(points: Any, n_fft: int, twiddles: Any) -> None:
    size = n_fft // 2 * _POINT
    span, stride = n_fft // 2, 2
    while span > 4:
        gap = span // 4 * _POINT
        for block in range(0, size, 4 * gap):
            for index in range(span // 4):
                first, twiddle = block + index * _POINT, index * stride
                a, b, c, d = _butterfly(points, first, gap)
                _put(points, first, a)
                _put(points, first + gap, _twiddled(b, twiddles, twiddle))
                _put(points, first + 2 * gap, _twiddled(c, twiddles, 2 * twiddle))
                _put(points, first + 3 * gap, _twiddled(d, twiddles, 3 * twiddle))
        span, stride = span // 4, stride * 4
    if span == 4:
        for first in range(0, size, 4 * _POINT):
            a, b, c, d = _butterfly(points, first, _POINT)
            _put(points, first, a)
            _put(points, first + _POINT, b)
            _put(points, first + 2 * _POINT, c)
            _put(points, first + 3 * _POINT, d)
    else:
        for first in range(0, size, 2 * _POINT):
            a_re, a_im = load(points, first), load(points, first + LANES)
            b_re, b_im = load(points, first + _POINT), load(points, first + _POINT + LANES)
            _put(points, first, (a_re + b_re, a_im + b_im))
            _put(points, first + _POINT, (a_re - b_re, a_im - b_im))


@subroutine
def _power_spectrum(points: Any, n_fft: int, twiddles: Any, places: Any, magnitude: bool, spectrum: Any) -> None:
    """Turn the complex points into the real signal's n/2 + 1 bins, one vector each.

    It writes |2X|², or |2X| with `magnitude`. The caller halves the window to cancel the 2.
    """
    half = n_fft // 2
    for low in range(half // 2 + 1):
        high = half - low
        a_re, a_im = load(points, places[low]), load(points, places[low] + LANES)
        b_re, b_im = load(points, places[high]), load(points, places[high] + LANES)
        even_re, even_im = a_re + b_re, a_im - b_im
        odd_re, odd_im = _twiddled((a_im + b_im, b_re - a_re), twiddles, low)
        low_re, low_im, high_re, high_im = even_re + odd_re, even_im + odd_im, even_re - odd_re, even_im - odd_im
        low_power, high_power = low_re * low_re + low_im * low_im, high_re * high_re + high_im * high_im
        if magnitude:
            low_power, high_power = sqrt(low_power), sqrt(high_power)
        store(spectrum, low * LANES, low_power)
        store(spectrum, high * LANES, high_power)


@inlined
def _fill(target: Any, start: int, stop: int, value: np.float32) -> None:
    for index in range(start, stop):
        target[index] = value


@subroutine
def _stage(
    audio: Any, length: int, first: int, count: int, preemph: float, dither: float, key: int, noisy: Any, staged: Any
) -> None:
    """Write samples `first` to `first + count`, dithered and pre-emphasised, with zeros outside `0` to `length`."""
    begin = min(max(first, 0), first + count)
    end = max(min(first + count, length), begin)
    _fill(staged, 0, begin - first, np.float32(0))
    _fill(staged, end - first, count, np.float32(0))
    if begin == end:
        return
    source = audio
    if dither > 0:
        # Noise is a function of position, so overlapping stretches agree on it.
        base = max(begin - 1, 0) // (2 * LANES) * (2 * LANES)
        source = at(noisy, -base)
        for index in range(base, end, 2 * LANES):
            left, right = gaussian_pair(key, index // 2)
            store(source, index, left * dither)
            store(source, index + LANES, right * dither)
        for index in range(base, end):
            source[index] += audio[index]
    if begin == 0:
        staged[-first] = source[0]
    target, factor = at(staged, -first), np.float32(preemph)
    for index in range(max(begin, 1), end):
        target[index] = source[index] - factor * source[index - 1]


@subroutine
def _find_bands(filterbank: Any, mels: int, bins: int, bands: Any) -> None:
    """The nonzero range of each filter's bins. Found on every call, so loaded or edited filters take effect."""
    for mel in range(mels):
        weights, low, high = at(filterbank, mel * bins), 0, bins
        while low + LANES <= high and _all_zero(load(weights, low)):
            low += LANES
        while low + LANES <= high and _all_zero(load(weights, high - LANES)):
            high -= LANES
        while low < high and weights[low] == 0:
            low += 1
        while low < high and weights[high - 1] == 0:
            high -= 1
        bands[2 * mel], bands[2 * mel + 1] = low, high


@inlined
def _all_zero(values: Any) -> bool:
    return simd.reduce_sum(simd.clamp_min(values, 0.0 - values)) == 0


@register_jitable
def _scratch_offsets(n_fft: int, hop: int) -> tuple[int, int, int, int, int, int]:
    """Where each part of a thread's scratch begins, in floats from the FFT's points, and the size of the whole."""
    staged_samples = _STAGED_FRAMES * hop + n_fft
    spectrum = n_fft * LANES
    tail = spectrum + (n_fft // 2 + 1) * LANES
    half_window = tail + LANES
    staged = half_window + n_fft
    noisy = staged + staged_samples
    slack = 7 * LANES  # for aligning the start, and for noise that is drawn in whole pairs of vectors
    return spectrum, tail, half_window, staged, noisy, noisy + staged_samples + slack


@team_kernel
def _log_mel(
    audio: np.ndarray,
    lengths: np.ndarray,
    window: np.ndarray,
    filterbank: np.ndarray,
    bin_limits: np.ndarray,
    twiddles: np.ndarray,
    places: np.ndarray,
    sizes: tuple[int, int, int, int, int, int],
    numbers: tuple[float, float, float, float],
    switches: tuple[bool, bool, bool],
    seed: int,
    features: np.ndarray,
    feature_lengths: np.ndarray,
    statistics: np.ndarray,
    counters: np.ndarray,
    scratch: np.ndarray,
    bands: np.ndarray,
) -> None:
    n_fft, hop, pad, dropped_tail, normalize, task_frames = sizes
    preemph, dither, guard, pad_value = numbers
    magnitude, take_log, clamp = switches
    batch, samples = audio.shape
    _, mels, frames = features.shape
    bins, taps = n_fft // 2 + 1, (len(window) + LANES - 1) // LANES * LANES

    thread = fetch_and_increment(at(counters, batch + 1))
    points = simd.aligned(at(scratch, thread * scratch.shape[1]))
    spectrum_at, tail_at, half_window_at, staged_at, noisy_at, _ = _scratch_offsets(n_fft, hop)
    spectrum, tail, half_window = at(points, spectrum_at), at(points, tail_at), at(points, half_window_at)
    staged, noisy = at(points, staged_at), at(points, noisy_at)
    for tap in range(taps):
        half_window[tap] = 0.5 * window[tap] if tap < len(window) else 0.0
    band = at(bands, thread * 2 * mels)
    _find_bands(at(filterbank, 0), mels, bins, band)
    # A circular shift leaves magnitudes alone, so the window moves to the frame's start and its zeros to the end.
    lead = (n_fft - len(window)) // 2 - pad

    tasks_per_row = (frames + task_frames - 1) // task_frames
    while True:
        row, part = divmod(fetch_and_increment(at(counters, batch)), tasks_per_row)
        if row >= batch:
            return
        length = min(max(lengths[row], 0), samples)
        valid = max((length + 2 * pad - n_fft) // hop, 0)
        result, bin_limit = at(features, row * mels * frames), bin_limits[row] if len(bin_limits) else bins
        stop = min((part + 1) * task_frames, valid)
        for start in range(part * task_frames, stop, _STAGED_FRAMES):
            source, key = at(audio, row * samples), seed + row * _GOLDEN
            span = (_STAGED_FRAMES - 1) * hop + taps
            _stage(source, length - dropped_tail, start * hop + lead, span, preemph, dither, key, noisy, staged)
            for frame in range(start, min(start + _STAGED_FRAMES, stop), LANES):
                for tap in range(0, taps, LANES):
                    block = at(staged, (frame - start) * hop + tap)
                    simd.store_transposed(at(points, tap * LANES), block, hop, load(half_window, tap))
                _fill(points, taps * LANES, n_fft * LANES, np.float32(0))
                _fft(points, n_fft, at(twiddles, 0))
                _power_spectrum(points, n_fft, at(twiddles, 0), at(places, 0), magnitude, spectrum)
                for mel in range(mels):
                    weights, energy = at(filterbank, mel * bins), splat(0.0)
                    for index in range(band[2 * mel], min(band[2 * mel + 1], bin_limit)):
                        energy = energy + load(spectrum, index * LANES) * weights[index]
                    if take_log:
                        energy = simd.clamp_min(energy, splat(guard)) if clamp else energy + guard
                        energy = log(energy)
                    line = at(result, mel * frames + frame)
                    if frame + LANES <= frames:
                        store(line, 0, energy)
                        simd.prefetch(line, 32)  # too many streams for the hardware's prefetcher
                    else:
                        store(tail, 0, energy)
                        for lane in range(frames - frame):
                            line[lane] = tail[lane]

        if fetch_and_increment(at(counters, row)) == tasks_per_row - 1:
            feature_lengths[row] = valid
            if normalize == NONE:
                for mel in range(mels):
                    _fill(at(result, mel * frames), valid, frames, np.float32(pad_value))
            else:
                means, deviations = at(statistics, row * mels), at(statistics, (batch + row) * mels)
                normalize_row(
                    result, result, mels, frames, valid, normalize, means, deviations, True, np.float32(pad_value)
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
    batch, samples = audio.shape
    mels = filterbank.shape[-2]
    n_fft, hop, frames = options.n_fft, options.hop, options.output_frames(samples)
    threads = thread_count(batch * frames * n_fft, per_thread=_FFT_POINTS_PER_THREAD)
    tasks_per_row = -(-threads * _TASKS_PER_THREAD // batch) if threads > 1 else 1
    task_frames = -(-frames // (tasks_per_row * _STAGED_FRAMES)) * _STAGED_FRAMES

    features = torch.empty((batch, mels, frames), dtype=torch.float32, device="cpu")
    feature_lengths = torch.empty_like(lengths)
    args = (
        audio.contiguous().numpy(),
        lengths.numpy(),
        window.contiguous().numpy(),
        filterbank.contiguous().numpy(),
        _NO_LIMITS if bin_limits is None else bin_limits.numpy(),
        *_fft_tables(n_fft),
        (n_fft, hop, options.pad, options.dropped_tail, options.normalize, task_frames),
        (options.preemph, options.dither, options.guard, options.pad_value),
        (options.power == 1, options.log, options.clamp),
        int(dither_seed(audio.device, generator)) if options.dither > 0 else 0,
        features.numpy(),
        feature_lengths.numpy(),
        statistics_buffer(fixed, batch, mels),
        np.zeros(batch + 2, np.int64),  # each row's finished tasks, the next task, the next thread
        np.empty((threads, _scratch_offsets(n_fft, hop)[-1]), np.float32),
        np.empty((threads, 2 * mels), np.int64),
    )
    run_on_threads(_log_mel, args, threads)
    return features if dtype == torch.float32 else features.to(dtype), feature_lengths
