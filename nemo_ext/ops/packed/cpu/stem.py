"""The first two convolutions of `dw_striding` in numba. What lies between them only ever exists as a tile in cache.

A tile is `[_TILE_LINES, columns, LANES]`: the first convolution's result for one vector of channels, with its padding.
"""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.cpu_tools.simd import (
    LANES,
    at,
    at_least,
    fetch_and_increment,
    inlined,
    kernel,
    load,
    splat,
    step,
    store,
    where_below,
)
from nemo_ext.ops.cpu_tools.threads import as_team, run_on_threads, thread_count
from nemo_ext.ops.packed.cpu.tiles import clear
from nemo_ext.ops.packed.cpu.vectors import load_before, store_before
from nemo_ext.ops.packed.layout import Gaps
from nemo_ext.ops.packed.operands import Affine

_TIMES_PER_TASK = 4
_TILE_LINES = 2 * _TIMES_PER_TASK + 1
_BIAS = 9


@inlined
def _taps(weights: Any, line: int) -> tuple[Any, Any, Any]:
    return load(weights, 3 * line * LANES), load(weights, (3 * line + 1) * LANES), load(weights, (3 * line + 2) * LANES)


@inlined
def _accumulate(sums: Any, index: int, value: Any) -> None:
    store(sums, index * LANES, load(sums, index * LANES) + value)


@inlined
def _of_scalars(taps: Any, x: Any, start: int) -> Any:
    return taps[0] * x[start] + taps[1] * x[start + 1] + taps[2] * x[start + 2]


@inlined
def _of_vectors(taps: Any, tile: Any, start: int) -> Any:
    left, middle, right = _taps(at(tile, start * LANES), 0)
    return taps[0] * left + taps[1] * middle + taps[2] * right


@step
def _first_line(x: Any, stride: int, weights: Any, line: Any, bands: int) -> None:
    top, middle, bottom, bias = _taps(weights, 0), _taps(weights, 1), _taps(weights, 2), load(weights, _BIAS * LANES)
    for band in range(bands):
        above = _of_scalars(top, x, 2 * band) + _of_scalars(middle, x, stride + 2 * band)
        store(line, band * LANES, at_least(above + (_of_scalars(bottom, x, 2 * stride + 2 * band) + bias), splat(0.0)))


@step
def _second_line(tile: Any, columns: int, weights: Any, out: Any, bands: int, channels: int, channel: int) -> None:
    top, middle, bottom, bias = _taps(weights, 0), _taps(weights, 1), _taps(weights, 2), load(weights, _BIAS * LANES)
    for band in range(bands):
        above = _of_vectors(top, tile, 2 * band) + _of_vectors(middle, tile, columns + 2 * band)
        value = above + (_of_vectors(bottom, tile, 2 * columns + 2 * band) + bias)
        store_before(at(out, band * channels), channel, channels, value)


@step
def _second_line_backward(
    tile: Any,
    grad_tile: Any,
    columns: int,
    weights: Any,
    sums: Any,
    gradient: Any,
    bands: int,
    channels: int,
    channel: int,
) -> None:
    for line in range(3):
        taps = _taps(weights, line)
        left = middle = right = bias = splat(0.0)
        for band in range(bands):
            upstream, start = load_before(at(gradient, band * channels), channel, channels), line * columns + 2 * band
            seen = _taps(at(tile, start * LANES), 0)
            left, middle, right = left + upstream * seen[0], middle + upstream * seen[1], right + upstream * seen[2]
            bias = bias + upstream
            _accumulate(grad_tile, start, upstream * taps[0])
            _accumulate(grad_tile, start + 1, upstream * taps[1])
            _accumulate(grad_tile, start + 2, upstream * taps[2])
        _add_line(sums, line, left, middle, right, bias)


@step
def _first_line_backward(x: Any, stride: int, line: Any, grad_line: Any, sums: Any, bands: int) -> None:
    zeros = splat(0.0)
    for above in range(3):
        left = middle = right = bias = zeros
        for band in range(bands):
            upstream = where_below(zeros, load(line, band * LANES), load(grad_line, band * LANES), zeros)
            seen = at(x, above * stride + 2 * band)
            left, middle, right = left + upstream * seen[0], middle + upstream * seen[1], right + upstream * seen[2]
            bias = bias + upstream
        _add_line(sums, above, left, middle, right, bias)


@inlined
def _add_line(sums: Any, line: int, left: Any, middle: Any, right: Any, bias: Any) -> None:
    _accumulate(sums, 3 * line, left)
    _accumulate(sums, 3 * line + 1, middle)
    _accumulate(sums, 3 * line + 2, right)
    if line == 0:
        _accumulate(sums, _BIAS, bias)


@step
def _take_times(
    x: np.ndarray,
    is_live: np.ndarray,
    padding: int,
    weights: np.ndarray,
    result: np.ndarray,
    sums: np.ndarray,
    tiles: np.ndarray,
    counters: np.ndarray,
) -> None:
    """Fill `result`; or, if there are `sums`, read it as the gradient and add up each task's gradient of `weights`."""
    (times, bands, channels), stride, columns = result.shape, x.shape[1], tiles.shape[3]
    first_bands, tile_size, pair_size = columns - padding - 1, _TILE_LINES * columns, 2 * (_BIAS + 1) * LANES
    tile = at(tiles, fetch_and_increment(at(counters, 1)) * 2 * tile_size * LANES)
    grad_tile = at(tile, tile_size * LANES)
    while True:
        task = fetch_and_increment(at(counters, 0))
        start = task * _TIMES_PER_TASK
        count = min(_TIMES_PER_TASK, times - start)
        if count <= 0:
            return
        for vector in range(len(weights)):
            first, channel = at(weights, vector * pair_size), vector * LANES
            second = at(first, pair_size // 2)
            for line in range(2 * count + 1):
                cells = at(tile, (line * columns + padding) * LANES)
                if is_live[2 * start + line]:
                    _first_line(at(x, 2 * (2 * start + line - padding) * stride), stride, first, cells, first_bands)
                else:
                    clear(cells, first_bands * LANES)
            if not len(sums):
                for time in range(count):
                    out = at(result, (start + time) * bands * channels)
                    _second_line(at(tile, 2 * time * columns * LANES), columns, second, out, bands, channels, channel)
                continue
            grad_first = at(sums, (task * len(weights) + vector) * pair_size)
            grad_second = at(grad_first, pair_size // 2)
            clear(grad_tile, tile_size * LANES)
            for time in range(count):
                top, gradient = 2 * time * columns * LANES, at(result, (start + time) * bands * channels)
                _second_line_backward(
                    at(tile, top), at(grad_tile, top), columns, second, grad_second, gradient, bands, channels, channel
                )
            for line in range(2 * count + 1):
                if is_live[2 * start + line]:
                    seen, cell = at(x, 2 * (2 * start + line - padding) * stride), (line * columns + padding) * LANES
                    _first_line_backward(seen, stride, at(tile, cell), at(grad_tile, cell), grad_first, first_bands)


_team = as_team(_take_times)


@kernel
def _stem(openmp: int, threads: int, args: tuple[Any, ...]) -> None:
    _team(openmp, threads, args)


def _run(x: Tensor, weights: Tensor, gaps: Gaps, padding: int, result: Tensor, sums: Tensor) -> None:
    is_live = np.zeros(len(x) // 2 + padding + 1, bool)
    is_live[padding:-1] = gaps.is_gap.numpy() == 0
    threads = thread_count(len(result), per_thread=2 * _TIMES_PER_TASK)
    tiles = x.new_zeros(threads, 2, _TILE_LINES, (x.shape[1] + padding) // 2 + padding + 1, LANES)
    padded, *arrays = (each.detach().numpy() for each in (F.pad(x, (padding, 1) * 2), weights, result, sums, tiles))
    run_on_threads(_stem, (padded, is_live, padding, *arrays, np.zeros(2, np.int64)), threads)


def _by_vector(first: Affine, second: Affine) -> Tensor:
    """`[vectors of channels, 20, LANES]`: each convolution's nine taps, then its bias."""
    columns = torch.cat([each.reshape(len(first.weight), -1) for each in (*first, *second) if each is not None], 1)
    return F.pad(columns, (0, 0, 0, -len(columns) % LANES)).unflatten(0, (-1, LANES)).mT.contiguous()


def stem(x: Tensor, first: Affine, second: Affine, gaps: Gaps, padding: int) -> Tensor:
    weights = _by_vector(first, second)
    result = x.new_empty(len(x) // 4, ((x.shape[1] + padding) // 2 + padding) // 2, len(first.weight))
    _run(x, weights, gaps, padding, result, weights.new_empty(0, *weights.shape))
    return result


def stem_backward(grad: Tensor, x: Tensor, first: Affine, second: Affine, gaps: Gaps, padding: int) -> list[Affine]:
    weights = _by_vector(first, second)
    sums = weights.new_zeros(-(-len(grad) // _TIMES_PER_TASK), *weights.shape)
    _run(x, weights, gaps, padding, grad.contiguous(), sums)
    by_channel = sums.sum(0).mT.flatten(0, 1)[: len(first.weight)]
    return [Affine(each[:, :_BIAS].contiguous(), each[:, _BIAS].contiguous()) for each in by_channel.chunk(2, 1)]
