"""The depthwise convolution of a Conformer layer in numba, on frames as they lie: `[frames, channels]`."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from nemo_ext.ops.cpu_tools.simd import LANES, at, fetch_and_increment, inlined, kernel, step
from nemo_ext.ops.cpu_tools.threads import as_team, run_on_threads, thread_count
from nemo_ext.ops.packed.cpu_vectors import load_before, store_before
from nemo_ext.ops.packed.kernels import Affine
from nemo_ext.ops.packed.layout import Spacing, scattered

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


class _GatedDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, spacing: Spacing) -> Tensor:
        ctx.spacing = spacing
        ctx.save_for_backward(x, weight)
        return _convolve(scattered(F.glu(x), spacing.places, spacing.size), spacing.windows, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (size, places, windows, _) = ctx.saved_tensors, ctx.spacing
        channels, _, taps = weight.shape
        # The windows that saw a frame start up to `taps - 1` before it, and met the taps in reverse.
        of_gated = _convolve(scattered(gradient, windows + (taps - 1), size + taps), places, weight.flip(2), None)
        by_task = x.new_zeros(-(-len(windows) // _FRAMES_PER_TASK), taps, channels)
        _run(True, scattered(F.glu(x), places, size), windows, by_task, gradient)
        of_bias = gradient.sum(0) if ctx.needs_input_grad[2] else None
        return torch.ops.aten.glu_backward(of_gated, x, 1), by_task.sum(0).T.reshape(weight.shape), of_bias, None


def gated_depthwise(x: Tensor, convolution: Affine, spacing: Spacing) -> Tensor:
    return _GatedDepthwise.apply(x, *convolution, spacing)
