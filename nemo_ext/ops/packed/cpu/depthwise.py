"""The depthwise convolution of a Conformer layer in numba.

The rows are laid apart with zeros between them, so that one convolution serves all. The only padded frames that it
computes are each row's tail, which still sees the row's end.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.cpu_tools.simd import LANES, at, fetch_and_increment, inlined, kernel, step
from nemo_ext.ops.cpu_tools.threads import as_team, run_on_threads, thread_count
from nemo_ext.ops.packed.cpu.vectors import load_before, store_before
from nemo_ext.ops.packed.layout import Layout, runs, starts_of
from nemo_ext.ops.packed.operands import Affine

_FRAMES_PER_TASK = 64


@inlined
def _add_product(sums: Any, left: Any, right: Any, channels: int) -> None:
    for channel in range(0, channels, LANES):
        product = load_before(left, channel, channels) * load_before(right, channel, channels)
        store_before(sums, channel, channels, load_before(sums, channel, channels) + product)


@step
def _take_frames(
    sums_taps: bool,
    spaced: np.ndarray,
    windows: np.ndarray,
    taps: np.ndarray,
    frames: np.ndarray,
    next_task: np.ndarray,
) -> None:
    """Add each window times `taps[0]` to its frame; or, with `sums_taps`, times its frame to the task's own taps."""
    _, size, channels = taps.shape
    while True:
        task = fetch_and_increment(at(next_task, 0))
        if task * _FRAMES_PER_TASK >= len(windows):
            return
        for output in range(task * _FRAMES_PER_TASK, min((task + 1) * _FRAMES_PER_TASK, len(windows))):
            frame = at(frames, output * channels)
            for tap in range(size):
                seen = at(spaced, (windows[output] + tap) * channels)
                if sums_taps:
                    _add_product(at(taps, (task * size + tap) * channels), seen, frame, channels)
                else:
                    _add_product(frame, seen, at(taps, tap * channels), channels)


_team = as_team(_take_frames)


@kernel
def _depthwise(openmp: int, threads: int, args: tuple[Any, ...]) -> None:
    _team(openmp, threads, args)


def _run(sums_taps: bool, *tensors: Tensor) -> None:
    arrays = [tensor.detach().contiguous().numpy() for tensor in tensors]
    threads = thread_count(len(tensors[1]), per_thread=_FRAMES_PER_TASK)
    run_on_threads(_depthwise, (sums_taps, *arrays, np.zeros(1, np.int64)), threads)


def _convolve(spaced: Tensor, windows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    result = spaced.new_zeros(len(windows), len(weight)) if bias is None else bias.repeat(len(windows), 1)
    _run(False, spaced, windows, weight.permute(1, 2, 0), result)
    return result


class _Spacing(NamedTuple):
    """`places` are the frames' among `size`. `windows` are where the kernel starts for each frame, then each tail."""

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
    _run(True, _scattered(x, places, size), windows, by_task, grad)
    return grad_x, by_task.sum(0).T
