"""The transducer's kernels in numba. `Kernels` describes each. They work on float32 copies of narrower tensors."""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.numba_tools import (
    fetch_and_increment,
    inlined,
    run_on_threads,
    team_kernel,
    thread_count,
)
from nemo_ext.ops.simd import (
    LANES,
    at,
    clamp_min,
    dropout_factors,
    load_before,
    reduce_max,
    reduce_sum,
    saturating_exp,
    splat,
    store_before,
    where_below,
)
from nemo_ext.ops.transducer.grid import DROPOUT_KEY, FRAME, LABEL, POSITION, Grid
from nemo_ext.ops.transducer.reference import BLANK, NEXT_LABEL, OTHERS, Lattice
from nemo_ext.ops.transducer.settings import RELU, SIGMOID, HiddenLayer

_HIDDEN_CELLS_PER_TASK, _UNITS_PER_TASK = 32, 160

_SOFTMAX_CELLS_PER_TASK = 16
_LOWEST = -1e30  # in place of -inf, whose difference from itself is NaN
_SMALLEST_GRADIENT = 1e-30  # anything less is flushed to zero: subnormal numbers slow a matrix product

_LOWEST_FLOAT64 = -1e300  # like `_LOWEST`, for the lattice

_VALUES_PER_THREAD = 50_000


@inlined
def _activated(frame: Any, position: Any, unit: int, width: int, activation: int) -> Any:
    x = load_before(frame, unit, width) + load_before(position, unit, width)
    if activation == RELU:
        return clamp_min(x, splat(0.0))
    if activation == SIGMOID:
        return 1.0 / (1.0 + saturating_exp(0.0 - x))
    return 1.0 - 2.0 / (1.0 + saturating_exp(x * 2.0))


@team_kernel
def _hidden_forward(
    hidden: np.ndarray,
    encoded: np.ndarray,
    predicted: np.ndarray,
    cells: np.ndarray,
    activation: int,
    threshold: float,
    keep_scale: float,
    next_task: np.ndarray,
) -> None:
    count, width = hidden.shape
    while True:
        first = fetch_and_increment(at(next_task, 0)) * _HIDDEN_CELLS_PER_TASK
        if first >= count:
            return
        for cell in range(first, min(first + _HIDDEN_CELLS_PER_TASK, count)):
            frame, position = at(encoded, cells[cell, FRAME] * width), at(predicted, cells[cell, POSITION] * width)
            result, key = at(hidden, cell * width), cells[cell, DROPOUT_KEY]
            for unit in range(0, width, LANES):
                factors = dropout_factors(key, unit, threshold, keep_scale)
                store_before(result, unit, width, _activated(frame, position, unit, width, activation) * factors)


@team_kernel
def _hidden_backward(
    frame_sums: np.ndarray,
    position_sums: np.ndarray,
    grad_hidden: np.ndarray,
    encoded: np.ndarray,
    predicted: np.ndarray,
    cells: np.ndarray,
    activation: int,
    threshold: float,
    keep_scale: float,
    next_task: np.ndarray,
) -> None:
    """A task is a range of units, not of cells. So no two threads add to one place, and each sum has a fixed order."""
    count, width = grad_hidden.shape
    while True:
        first = fetch_and_increment(at(next_task, 0)) * _UNITS_PER_TASK
        if first >= width:
            return
        for cell in range(count):
            frame, position, key = cells[cell, FRAME] * width, cells[cell, POSITION] * width, cells[cell, DROPOUT_KEY]
            for unit in range(first, min(first + _UNITS_PER_TASK, width), LANES):
                output = _activated(at(encoded, frame), at(predicted, position), unit, width, activation)
                gradient = load_before(at(grad_hidden, cell * width), unit, width)
                if activation == RELU:
                    gradient = where_below(splat(0.0), output, gradient, splat(0.0))
                else:
                    gradient = gradient * (1.0 - output) * (output if activation == SIGMOID else 1.0 + output)
                gradient = gradient * dropout_factors(key, unit, threshold, keep_scale)
                _add(at(frame_sums, frame), unit, width, gradient)
                _add(at(position_sums, position), unit, width, gradient)


@inlined
def _add(sums: Any, unit: int, width: int, value: Any) -> None:
    store_before(sums, unit, width, load_before(sums, unit, width) + value)


@inlined
def _log_sum_exp(line: Any, count: int) -> float:
    peaks = splat(_LOWEST)
    for start in range(0, count, LANES):
        peaks = clamp_min(peaks, load_before(line, start, count, -math.inf))
    peak, sums = reduce_max(peaks), splat(0.0)
    for start in range(0, count, LANES):
        sums = sums + saturating_exp(load_before(line, start, count, -math.inf) - peak)
    return peak + math.log(reduce_sum(sums))


@team_kernel
def _summarize(
    summaries: np.ndarray, logits: np.ndarray, cells: np.ndarray, classes: int, blank: int, next_task: np.ndarray
) -> None:
    count, stride = logits.shape
    while True:
        first = fetch_and_increment(at(next_task, 0)) * _SOFTMAX_CELLS_PER_TASK
        if first >= count:
            return
        for cell in range(first, min(first + _SOFTMAX_CELLS_PER_TASK, count)):
            line, label = at(logits, cell * stride), cells[cell, LABEL]
            summaries[cell, BLANK], line[blank] = line[blank], -math.inf
            summaries[cell, NEXT_LABEL], line[label] = line[label], -math.inf
            summaries[cell, OTHERS] = _log_sum_exp(line, classes)


@inlined
def _flushed(gradient: np.float32) -> np.float32:
    return np.float32(0) if abs(gradient) < _SMALLEST_GRADIENT else gradient


@team_kernel
def _summarize_backward(
    logits: np.ndarray,
    gradients: np.ndarray,
    others: np.ndarray,
    cells: np.ndarray,
    classes: int,
    blank: int,
    next_task: np.ndarray,
) -> None:
    count, stride = logits.shape
    while True:
        first = fetch_and_increment(at(next_task, 0)) * _SOFTMAX_CELLS_PER_TASK
        if first >= count:
            return
        for cell in range(first, min(first + _SOFTMAX_CELLS_PER_TASK, count)):
            line, shared, offset = at(logits, cell * stride), gradients[cell, OTHERS], others[cell]
            smallest_share = splat(_SMALLEST_GRADIENT / abs(shared))
            for start in range(0, classes, LANES):
                share = saturating_exp(load_before(line, start, classes) - offset)
                store_before(line, start, classes, where_below(share, smallest_share, splat(0.0), share) * shared)
            line[cells[cell, LABEL]] = _flushed(gradients[cell, NEXT_LABEL])
            line[blank] = _flushed(gradients[cell, BLANK])


@team_kernel
def _alpha_beta(
    variables: np.ndarray, weights: np.ndarray, steps: np.ndarray, sizes: np.ndarray, next_task: np.ndarray
) -> None:
    """A task is one row in one direction: α or β."""
    while True:
        task = fetch_and_increment(at(next_task, 0))
        if task >= 2 * len(sizes):
            return
        row, direction = divmod(task, 2)
        frames, positions, first = sizes[row, 0], sizes[row, 1], sizes[row, 2]
        sign = 2 * direction - 1  # forward variables look back, and backward ones ahead
        for iteration in range(frames * positions):
            place = frames * positions - 1 - iteration if direction else iteration
            frame, position = divmod(place, positions)
            here = first + place
            peak = max(variables[direction, here], _LOWEST_FLOAT64)
            total = math.exp(variables[direction, here] - peak)
            for emitted in range(2):
                for slot in range(weights.shape[2]):
                    other_frame, other_position = frame + sign * steps[row, emitted, slot], position + sign * emitted
                    there = first + other_frame * positions + other_position
                    if 0 <= other_frame < frames and 0 <= other_position < positions and there != here:
                        path = variables[direction, there] + weights[min(here, there), emitted, slot]
                        if path > peak:
                            total, peak = total * math.exp(peak - path) + 1, path
                        else:
                            total += math.exp(path - peak)
            variables[direction, here] = peak + math.log(total)


def hidden_forward(hidden: Tensor, encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer) -> None:
    with _as_float32(hidden) as result:
        _run(_hidden_forward, result.size, result, *_layer_arguments(encoded, predicted, cells, layer))


def summarize(summaries: Tensor, logits: Tensor, cells: Tensor, classes: int, blank: int) -> None:
    _run(_summarize, logits.numel(), summaries.numpy(), logits.float().numpy(), cells.numpy(), classes, blank)


def alpha_beta(weights: Tensor, steps: Tensor, initial: Tensor, grid: Grid) -> Tensor:
    variables = initial.clone()
    _run(_alpha_beta, 20 * weights.numel(), variables.numpy(), weights.numpy(), steps.numpy(), grid.sizes.numpy())
    return variables


lattice = functools.partial(Lattice, alpha_beta)


def summarize_backward(
    logits: Tensor, gradients: Tensor, others: Tensor, cells: Tensor, classes: int, blank: int
) -> None:
    with _as_float32(logits) as result:
        _run(_summarize_backward, result.size, result, gradients.numpy(), others.numpy(), cells.numpy(), classes, blank)


def hidden_backward(
    sums: tuple[Tensor, Tensor],
    grad_hidden: Tensor,
    encoded: Tensor,
    predicted: Tensor,
    cells: Tensor,
    layer: HiddenLayer,
) -> None:
    arrays = (sums[0].numpy(), sums[1].numpy(), grad_hidden.float().numpy())
    _run(_hidden_backward, grad_hidden.numel(), *arrays, *_layer_arguments(encoded, predicted, cells, layer))


def _layer_arguments(encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer) -> tuple[Any, ...]:
    numbers = (layer.activation, float(layer.threshold), float(layer.keep_scale))
    return encoded.float().numpy(), predicted.float().numpy(), cells.numpy(), *numbers


def _run(kernel: Callable[..., None], work: int, *args: Any) -> None:
    next_task = np.zeros(1, np.int64)
    run_on_threads(kernel, (*args, next_task), thread_count(work, per_thread=_VALUES_PER_THREAD))


@contextmanager
def _as_float32(tensor: Tensor) -> Iterator[np.ndarray]:
    wide = tensor.float()
    yield wide.numpy()
    if tensor.dtype != torch.float32:
        tensor.copy_(wide)
