"""The depthwise convolutions in numba: a Conformer layer's, and the *stem*, which is the first two of `dw_striding`.

For a layer's, the rows are laid out with zeros between them, so that one convolution serves all. The only padded
frames that it computes are each row's tail, which still sees the row's end.

The result of the stem's first convolution only ever exists as a tile in cache. A tile is `[_TILE_LINES, columns,
LANES]`: one vector of channels, with its padding.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from nemo_ext.ops.numba_tools import (
    fetch_and_increment,
    inlined,
    run_on_threads,
    subroutine,
    team_kernel,
    thread_count,
)
from nemo_ext.ops.packed.layout import Gaps, Layout, runs, starts_of
from nemo_ext.ops.packed.operands import Affine
from nemo_ext.ops.simd import LANES, at, clamp_min, clear, load, load_before, splat, store, store_before, where_below

_FRAMES_PER_TASK = 64

_TIMES_PER_TASK = 4
_TILE_LINES = 2 * _TIMES_PER_TASK + 1
_BIAS = 9


@inlined
def _add_product(sums: Any, left: Any, right: Any, channels: int) -> None:
    for channel in range(0, channels, LANES):
        product = load_before(left, channel, channels) * load_before(right, channel, channels)
        store_before(sums, channel, channels, load_before(sums, channel, channels) + product)


@team_kernel
def _depthwise(
    is_weight_gradient: bool,
    spaced: np.ndarray,
    windows: np.ndarray,
    taps: np.ndarray,
    frames: np.ndarray,
    next_task: np.ndarray,
) -> None:
    """Convolve each window with `taps[0]`, and add the result to its line of `frames`.

    With `is_weight_gradient`, `frames` is the result's gradient, and the weight's gradient is added to `taps[task]`.
    """
    _, size, channels = taps.shape
    while True:
        task = fetch_and_increment(at(next_task, 0))
        if task * _FRAMES_PER_TASK >= len(windows):
            return
        for output in range(task * _FRAMES_PER_TASK, min((task + 1) * _FRAMES_PER_TASK, len(windows))):
            frame = at(frames, output * channels)
            for tap in range(size):
                inputs = at(spaced, (windows[output] + tap) * channels)
                if is_weight_gradient:
                    _add_product(at(taps, (task * size + tap) * channels), inputs, frame, channels)
                else:
                    _add_product(frame, inputs, at(taps, tap * channels), channels)


def _run_depthwise(is_weight_gradient: bool, *tensors: Tensor) -> None:
    arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
    threads = thread_count(len(tensors[1]), per_thread=_FRAMES_PER_TASK)
    run_on_threads(_depthwise, (is_weight_gradient, *arrays, np.zeros(1, np.int64)), threads)


def _convolve(spaced: Tensor, windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = spaced.new_zeros(len(windows), len(weight)) if bias is None else bias.repeat(len(windows), 1)
    _run_depthwise(False, spaced, windows, weight.permute(1, 2, 0), result)
    return result


class _Spacing(NamedTuple):
    """The rows with zeros between them.

    Attributes:
        size: the length of that sequence.
        places: each real frame's index in it.
        windows: where the convolution's window starts, for each real frame and then for each frame of a tail.
    """

    size: int
    places: Tensor
    windows: Tensor

    @classmethod
    def of(cls, layout: Layout, taps: int, left: int, with_tails: bool) -> "_Spacing":
        lengths, tails = layout.lengths, layout.tails(left if with_tails else 0)
        starts = left + starts_of(lengths + taps + left)
        places = runs(starts, lengths)
        windows = np.concatenate([places, runs(starts + lengths, tails)]) - left
        return cls(int(starts[-1] + lengths[-1]) + taps + left, torch.from_numpy(places), torch.from_numpy(windows))


def _scattered(x: Tensor, places: Tensor, size: int) -> Tensor:
    return x.new_zeros(size, x.shape[1]).index_copy_(0, places, x)


def depthwise(x: Tensor, conv: Affine, left: int, layout: Layout, with_padding: bool) -> Tensor:
    size, places, windows = _Spacing.of(layout, conv.weight.shape[2], left, with_padding)
    return _convolve(_scattered(x, places, size), windows, *conv)


def depthwise_backward(
    grad: Tensor, x: Tensor, conv: Affine, left: int, layout: Layout, with_padding: bool
) -> tuple[Tensor, Tensor]:
    channels, _, taps = conv.weight.shape
    size, places, windows = _Spacing.of(layout, taps, left, with_padding)
    # The windows that saw a frame start up to `taps - 1` before it, and met the taps in reverse.
    grad_x = _convolve(_scattered(grad, windows + (taps - 1), size + taps), places, conv.weight.flip(2), None)
    by_task = x.new_zeros(-(-len(windows) // _FRAMES_PER_TASK), taps, channels)
    _run_depthwise(True, _scattered(x, places, size), windows, by_task, grad)
    return grad_x, by_task.sum(0).T


@inlined
def _taps(weights: Any, line: int) -> tuple[Any, Any, Any]:
    return load(weights, 3 * line * LANES), load(weights, (3 * line + 1) * LANES), load(weights, (3 * line + 2) * LANES)


@inlined
def _accumulate(sums: Any, index: int, value: Any) -> None:
    store(sums, index * LANES, load(sums, index * LANES) + value)


@inlined
def _dot_scalars(taps: Any, x: Any, start: int) -> Any:
    return taps[0] * x[start] + taps[1] * x[start + 1] + taps[2] * x[start + 2]


@inlined
def _dot_vectors(taps: Any, tile: Any, start: int) -> Any:
    left, middle, right = _taps(at(tile, start * LANES), 0)
    return taps[0] * left + taps[1] * middle + taps[2] * right


@subroutine
def _first_line(x: Any, stride: int, weights: Any, line: Any, bands: int) -> None:
    top, middle, bottom, bias = _taps(weights, 0), _taps(weights, 1), _taps(weights, 2), load(weights, _BIAS * LANES)
    for band in range(bands):
        above = _dot_scalars(top, x, 2 * band) + _dot_scalars(middle, x, stride + 2 * band)
        store(
            line, band * LANES, clamp_min(above + (_dot_scalars(bottom, x, 2 * stride + 2 * band) + bias), splat(0.0))
        )


@subroutine
def _second_line(tile: Any, columns: int, weights: Any, out: Any, bands: int, channels: int, channel: int) -> None:
    top, middle, bottom, bias = _taps(weights, 0), _taps(weights, 1), _taps(weights, 2), load(weights, _BIAS * LANES)
    for band in range(bands):
        above = _dot_vectors(top, tile, 2 * band) + _dot_vectors(middle, tile, columns + 2 * band)
        value = above + (_dot_vectors(bottom, tile, 2 * columns + 2 * band) + bias)
        store_before(at(out, band * channels), channel, channels, value)


@subroutine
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
            grad_out, start = load_before(at(gradient, band * channels), channel, channels), line * columns + 2 * band
            inputs = _taps(at(tile, start * LANES), 0)
            left, middle, right = (
                left + grad_out * inputs[0],
                middle + grad_out * inputs[1],
                right + grad_out * inputs[2],
            )
            bias = bias + grad_out
            _accumulate(grad_tile, start, grad_out * taps[0])
            _accumulate(grad_tile, start + 1, grad_out * taps[1])
            _accumulate(grad_tile, start + 2, grad_out * taps[2])
        _add_line(sums, line, left, middle, right, bias)


@subroutine
def _first_line_backward(x: Any, stride: int, line: Any, grad_line: Any, sums: Any, bands: int) -> None:
    zeros = splat(0.0)
    for above in range(3):
        left = middle = right = bias = zeros
        for band in range(bands):
            grad_out = where_below(zeros, load(line, band * LANES), load(grad_line, band * LANES), zeros)
            inputs = at(x, above * stride + 2 * band)
            left, middle, right = (
                left + grad_out * inputs[0],
                middle + grad_out * inputs[1],
                right + grad_out * inputs[2],
            )
            bias = bias + grad_out
        _add_line(sums, above, left, middle, right, bias)


@inlined
def _add_line(sums: Any, line: int, left: Any, middle: Any, right: Any, bias: Any) -> None:
    _accumulate(sums, 3 * line, left)
    _accumulate(sums, 3 * line + 1, middle)
    _accumulate(sums, 3 * line + 2, right)
    if line == 0:
        _accumulate(sums, _BIAS, bias)


@team_kernel
def _stem(
    x: np.ndarray,
    is_real: np.ndarray,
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
                if is_real[2 * start + line]:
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
                if is_real[2 * start + line]:
                    inputs, cell = at(x, 2 * (2 * start + line - padding) * stride), (line * columns + padding) * LANES
                    _first_line_backward(inputs, stride, at(tile, cell), at(grad_tile, cell), grad_first, first_bands)


def _run_stem(x: Tensor, weights: Tensor, gaps: Gaps, padding: int, result: Tensor, sums: Tensor) -> None:
    is_real = np.zeros(len(x) // 2 + padding + 1, bool)
    is_real[padding:-1] = gaps.is_gap.numpy() == 0
    threads = thread_count(len(result), per_thread=2 * _TIMES_PER_TASK)
    tiles = x.new_zeros(threads, 2, _TILE_LINES, (x.shape[1] + padding) // 2 + padding + 1, LANES)
    padded, *arrays = (each.detach().numpy() for each in (F.pad(x, (padding, 1) * 2), weights, result, sums, tiles))
    run_on_threads(_stem, (padded, is_real, padding, *arrays, np.zeros(2, np.int64)), threads)


def _by_vector(first: Affine, second: Affine) -> Tensor:
    """`[vectors of channels, 20, LANES]`: each convolution's nine taps, then its bias."""
    columns = torch.cat([each.reshape(len(first.weight), -1) for each in (*first, *second) if each is not None], 1)
    return F.pad(columns, (0, 0, 0, -len(columns) % LANES)).unflatten(0, (-1, LANES)).mT.contiguous()


def stem(x: Tensor, first: Affine, second: Affine, gaps: Gaps, padding: int) -> Tensor:
    weights = _by_vector(first, second)
    result = x.new_empty(len(x) // 4, ((x.shape[1] + padding) // 2 + padding) // 2, len(first.weight))
    _run_stem(x, weights, gaps, padding, result, weights.new_empty(0, *weights.shape))
    return result


def stem_backward(grad: Tensor, x: Tensor, first: Affine, second: Affine, gaps: Gaps, padding: int) -> list[Affine]:
    weights = _by_vector(first, second)
    sums = weights.new_zeros(-(-len(grad) // _TIMES_PER_TASK), *weights.shape)
    _run_stem(x, weights, gaps, padding, grad.contiguous(), sums)
    by_channel = sums.sum(0).mT.flatten(0, 1)[: len(first.weight)]
    return [Affine(each[:, :_BIAS].contiguous(), each[:, _BIAS].contiguous()) for each in by_channel.chunk(2, 1)]
