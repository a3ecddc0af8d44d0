"""The power spectrum of `LANES` real frames at once, one frame in each SIMD lane.

A frame of n samples is read as n/2 complex points, transformed in place by radix-4 decimation in frequency, and
untangled into n/2 + 1 bins. Point k is the two vectors at `k * POINT`: its real part, then its imaginary part.
"""

import functools
from typing import Any

import numpy as np

from nemo_ext.ops.cpu_tools.simd import LANES, inlined, load, sqrt, step, store

POINT = 2 * LANES


@functools.cache
def fft_tables(n_fft: int) -> tuple[np.ndarray, np.ndarray]:
    """exp(-2πik / n_fft) as float32 pairs, and the offset at which each output point ends up."""
    twiddles = np.exp(-2j * np.pi * np.arange(n_fft) / n_fft).astype(np.complex64).view(np.float32)
    span = n_fft // 2
    digits, places = np.arange(span + 1) % span, np.zeros(span + 1, np.int64)
    while span > 1:
        radix = min(span, 4)
        span //= radix
        digits, digit = np.divmod(digits, radix)
        places += digit * span * POINT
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
def _turned(value: tuple[Any, Any], twiddles: Any, index: int) -> tuple[Any, Any]:
    cosine, sine = twiddles[2 * index], twiddles[2 * index + 1]
    return value[0] * cosine - value[1] * sine, value[0] * sine + value[1] * cosine


@step
def transform(points: Any, n_fft: int, twiddles: Any) -> None:
    size = n_fft // 2 * POINT
    span, stride = n_fft // 2, 2
    while span > 4:
        gap = span // 4 * POINT
        for block in range(0, size, 4 * gap):
            for index in range(span // 4):
                first, turn = block + index * POINT, index * stride
                a, b, c, d = _butterfly(points, first, gap)
                _put(points, first, a)
                _put(points, first + gap, _turned(b, twiddles, turn))
                _put(points, first + 2 * gap, _turned(c, twiddles, 2 * turn))
                _put(points, first + 3 * gap, _turned(d, twiddles, 3 * turn))
        span, stride = span // 4, stride * 4
    if span == 4:
        for first in range(0, size, 4 * POINT):
            a, b, c, d = _butterfly(points, first, POINT)
            _put(points, first, a)
            _put(points, first + POINT, b)
            _put(points, first + 2 * POINT, c)
            _put(points, first + 3 * POINT, d)
    else:
        for first in range(0, size, 2 * POINT):
            a_re, a_im = load(points, first), load(points, first + LANES)
            b_re, b_im = load(points, first + POINT), load(points, first + POINT + LANES)
            _put(points, first, (a_re + b_re, a_im + b_im))
            _put(points, first + POINT, (a_re - b_re, a_im - b_im))


@step
def untangle(points: Any, n_fft: int, twiddles: Any, places: Any, magnitude: bool, spectrum: Any) -> None:
    """Write |2X|², or |2X| with `magnitude`, one vector a bin. The caller halves the window to cancel the 2."""
    half = n_fft // 2
    for low in range(half // 2 + 1):
        high = half - low
        a_re, a_im = load(points, places[low]), load(points, places[low] + LANES)
        b_re, b_im = load(points, places[high]), load(points, places[high] + LANES)
        even_re, even_im = a_re + b_re, a_im - b_im
        odd_re, odd_im = _turned((a_im + b_im, b_re - a_re), twiddles, low)
        low_re, low_im, high_re, high_im = even_re + odd_re, even_im + odd_im, even_re - odd_re, even_im - odd_im
        low_power, high_power = low_re * low_re + low_im * low_im, high_re * high_re + high_im * high_im
        if magnitude:
            low_power, high_power = sqrt(low_power), sqrt(high_power)
        store(spectrum, low * LANES, low_power)
        store(spectrum, high * LANES, high_power)
