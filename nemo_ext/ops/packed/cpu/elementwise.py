"""Swish and dropout in numba, one pass each. A task is a few frames."""

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.dropout import line_keys
from nemo_ext.ops.numba_tools import fetch_and_increment, run_on_threads, team_kernel, thread_count
from nemo_ext.ops.packed.operands import Dropout, Epilogue
from nemo_ext.ops.packed.reference import sum_frames
from nemo_ext.ops.simd import LANES, at, dropout_factors, load_before, sigmoid, splat, store_before

_DROP, _ADD_BRANCH, _SWISH, _SWISH_BACKWARD = range(4)
_CELLS_PER_TASK = 16_384


@team_kernel
def _elementwise(
    kind: int,
    first: np.ndarray,
    second: np.ndarray,
    result: np.ndarray,
    bias: np.ndarray,
    keys: np.ndarray,
    threshold: float,
    scale: float,
    next_task: np.ndarray,
) -> None:
    """`second` is `_ADD_BRANCH`'s residual stream, or the gradient that `_SWISH_BACKWARD` overwrites."""
    frames, width = first.shape
    per_task = _CELLS_PER_TASK // width + 1
    while True:
        start = fetch_and_increment(at(next_task, 0)) * per_task
        if start >= frames:
            return
        for frame in range(start, min(start + per_task, frames)):
            x, other, out = at(first, frame * width), at(second, frame * width), at(result, frame * width)
            key = keys[frame]
            for unit in range(0, width, LANES):
                value = load_before(x, unit, width)
                factors = dropout_factors(key, unit, threshold, scale) if threshold else splat(scale)
                if kind == _SWISH:
                    value = value * sigmoid(value) * factors
                elif kind == _SWISH_BACKWARD:
                    gate = sigmoid(value)
                    slope = gate + value * gate * (1.0 - gate)
                    store_before(other, unit, width, load_before(other, unit, width) * factors * slope)
                    value = value * gate * factors
                elif kind == _ADD_BRANCH:
                    biased = value + load_before(at(bias, 0), unit, len(bias))
                    value = biased * factors + load_before(other, unit, width)
                else:
                    value = value * factors
                store_before(out, unit, width, value)


def dropout_keys(dropout: Dropout, lines: int) -> np.ndarray:
    numbers = np.arange(lines)
    return numbers if dropout.seeds is None else line_keys(int(dropout.seeds[dropout.site]), numbers)


def _run(
    kind: int, tensors: tuple[Tensor, Tensor, Tensor], dropout: Dropout, factor: float = 1.0, bias: Tensor | None = None
) -> Tensor:
    first = tensors[0]
    arrays = [each.detach().contiguous().numpy() for each in (*tensors, first.new_empty(0) if bias is None else bias)]
    masks = dropout_keys(dropout, len(first)), float(dropout.threshold), factor * dropout.scale
    threads = thread_count(first.numel(), per_thread=2 * _CELLS_PER_TASK)
    run_on_threads(_elementwise, (kind, *arrays, *masks, np.zeros(1, np.int64)), threads)
    return tensors[2]


def drop(x: Tensor, dropout: Dropout, factor: float = 1.0) -> Tensor:
    return _run(_DROP, (x, x, x.new_empty(x.shape)), dropout, factor)


def add_branch(x: Tensor, branch: Tensor, epilogue: Epilogue) -> Tensor:
    return _run(_ADD_BRANCH, (branch, x, branch), epilogue.dropout, epilogue.factor, epilogue.bias)


def swish(x: Tensor, dropout: Dropout) -> Tensor:
    return _run(_SWISH, (x, x, torch.empty_like(x)), dropout)


def swish_backward(grad: Tensor, x: Tensor, dropout: Dropout, bias_sums: Tensor | None) -> tuple[Tensor, Tensor]:
    hidden = _run(_SWISH_BACKWARD, (x, grad, torch.empty_like(x)), dropout)
    sum_frames(grad, bias_sums)
    return grad, hidden
