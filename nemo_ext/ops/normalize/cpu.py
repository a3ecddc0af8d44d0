"""Normalization in numba. Each line is read from memory once; the later passes find it in cache."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.normalize.options import ALL_FEATURES, EPSILON, FIXED, PER_FEATURE
from nemo_ext.ops.numba_tools import (
    fetch_and_increment,
    inlined,
    run_on_threads,
    subroutine,
    team_kernel,
    thread_count,
)
from nemo_ext.ops.simd import LANES, at, load, reduce_sum, splat, store

_RUN = 128 * LANES  # float32 sums this short stay accurate; they are added up in float64
_CELLS_PER_THREAD = 50_000


@subroutine
def _sums(line: Any, length: int, origin: np.float32, shift: np.float32) -> tuple[float, float]:
    """Σd and Σd², where d = (x - origin) - shift."""
    first = second = 0.0
    whole = length - length % (2 * LANES)
    for start in range(0, whole, _RUN):
        first_a = first_b = second_a = second_b = splat(0.0)
        for frame in range(start, min(start + _RUN, whole), 2 * LANES):
            a, b = load(line, frame) - origin - shift, load(line, frame + LANES) - origin - shift
            first_a, first_b = first_a + a, first_b + b
            second_a, second_b = second_a + a * a, second_b + b * b
        first += reduce_sum(first_a + first_b)
        second += reduce_sum(second_a + second_b)
    for frame in range(whole, length):
        rest = line[frame] - origin - shift
        first += rest
        second += rest * rest
    return first, second


@inlined
def _moments(lines: Any, count: int, stride: int, length: int) -> tuple[np.float32, np.float32, np.float32]:
    """The mean as `origin + shift`, and the deviation. Centring on the first cell makes a constant exactly 0."""
    origin, shift, squares = lines[0] if length else np.float32(0), np.float32(0), 0.0
    cells = count * length
    for _ in range(2):
        offsets = squares = 0.0
        for line in range(count):
            first, second = _sums(at(lines, line * stride), length, origin, shift)
            offsets, squares = offsets + first, squares + second
        shift = np.float32(shift + offsets / max(cells, 1))
    return origin, shift, np.float32(math.sqrt(squares / max(cells - 1, 1)) + EPSILON)


@subroutine
def normalize_row(
    source: Any,
    target: Any,
    features: int,
    frames: int,
    length: int,
    kind: int,
    means: Any,
    deviations: Any,
    fills_padding: bool,
    pad_value: np.float32,
) -> None:
    """Normalize one `[features, frames]` row, in place or not. It reads fixed statistics, and writes any others."""
    origin, shift, deviation = np.float32(0), np.float32(0), np.float32(1)
    for feature in range(features):
        line, result = at(source, feature * frames), at(target, feature * frames)
        if kind == PER_FEATURE or (kind == ALL_FEATURES and feature == 0):
            origin, shift, deviation = _moments(line, 1 if kind == PER_FEATURE else features, frames, length)
        if kind == FIXED:
            origin, deviation = means[feature], deviations[feature]
        else:
            means[feature], deviations[feature] = origin + shift, deviation
        end = length if fills_padding else frames
        _scale(line, result, end, origin, shift, np.float32(1) / deviation)
        for frame in range(end, frames):
            result[frame] = pad_value


@inlined
def _scale(line: Any, result: Any, end: int, origin: np.float32, shift: np.float32, scale: np.float32) -> None:
    whole = end - end % LANES
    for frame in range(0, whole, LANES):
        store(result, frame, (load(line, frame) - origin - shift) * scale)
    for frame in range(whole, end):
        result[frame] = (line[frame] - origin - shift) * scale


@team_kernel
def _normalize(
    features: np.ndarray,
    lengths: np.ndarray,
    kind: int,
    fills_padding: bool,
    pad_value: float,
    result: np.ndarray,
    statistics: np.ndarray,
    next_row: np.ndarray,
) -> None:
    batch, count, frames = features.shape
    while True:
        row = fetch_and_increment(at(next_row, 0))
        if row >= batch:
            return
        normalize_row(
            at(features, row * count * frames),
            at(result, row * count * frames),
            count,
            frames,
            min(max(lengths[row], 0), frames),
            kind,
            at(statistics, row * count),
            at(statistics, (batch + row) * count),
            fills_padding,
            np.float32(pad_value),
        )


def statistics_buffer(fixed: Tensor | None, batch: int, features: int) -> np.ndarray:
    """Means and deviations as `[2, batch, features]`, filled in if they are fixed."""
    statistics = np.empty((2, batch, features), np.float32)
    if fixed is not None:
        statistics[:] = fixed.numpy().reshape(2, -1, features)
    return statistics


def normalize(
    features: Tensor, lengths: Tensor, kind: int, fixed: Tensor | None, pad_value: float | None
) -> tuple[Tensor, Tensor]:
    source = features.detach().float()
    result = torch.empty_like(source)
    statistics = statistics_buffer(fixed, *source.shape[:2])
    args = (source.numpy(), lengths.numpy(), kind, pad_value is not None, float(pad_value or 0), result.numpy())
    threads = min(source.shape[0], thread_count(source.numel(), per_thread=_CELLS_PER_THREAD))
    run_on_threads(_normalize, (*args, statistics, np.zeros(1, np.int64)), threads)
    return result.to(features.dtype), torch.from_numpy(statistics)
