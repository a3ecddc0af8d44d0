"""From a cell's logits to its summary and back, in numba."""

import math
from typing import Any

import numpy as np

from nemo_ext.ops.cpu_tools.simd import (
    LANES,
    at,
    at_least,
    fetch_and_increment,
    inlined,
    kernel,
    splat,
    step,
    total,
    where_below,
)
from nemo_ext.ops.cpu_tools.threads import as_team
from nemo_ext.ops.transducer.cpu_vectors import largest, load_within, saturating_exp, store_within
from nemo_ext.ops.transducer.grid import LABEL
from nemo_ext.ops.transducer.kernels import BLANK, NEXT_LABEL, OTHERS

_CELLS_A_TASK = 16
_LOWEST = -1e30  # in place of -inf, whose difference from itself is NaN
_SMALLEST_GRADIENT = 1e-30  # anything less is flushed to zero: subnormal numbers slow a matrix product


@inlined
def _log_sum_exp(line: Any, count: int) -> float:
    peaks = splat(_LOWEST)
    for start in range(0, count, LANES):
        peaks = at_least(peaks, load_within(line, start, count, -math.inf))
    peak, sums = largest(peaks), splat(0.0)
    for start in range(0, count, LANES):
        sums = sums + saturating_exp(load_within(line, start, count, -math.inf) - peak)
    return peak + math.log(total(sums))


@step
def _summarize_cells(
    summaries: np.ndarray, logits: np.ndarray, cells: np.ndarray, classes: int, blank: int, next_task: np.ndarray
) -> None:
    count, stride = logits.shape
    while True:
        first = fetch_and_increment(at(next_task, 0)) * _CELLS_A_TASK
        if first >= count:
            return
        for cell in range(first, min(first + _CELLS_A_TASK, count)):
            line, label = at(logits, cell * stride), cells[cell, LABEL]
            summaries[cell, BLANK], line[blank] = line[blank], -math.inf
            summaries[cell, NEXT_LABEL], line[label] = line[label], -math.inf
            summaries[cell, OTHERS] = _log_sum_exp(line, classes)


@inlined
def _flushed(gradient: np.float32) -> np.float32:
    return np.float32(0) if abs(gradient) < _SMALLEST_GRADIENT else gradient


@step
def _spread_cells(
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
        first = fetch_and_increment(at(next_task, 0)) * _CELLS_A_TASK
        if first >= count:
            return
        for cell in range(first, min(first + _CELLS_A_TASK, count)):
            line, shared, offset = at(logits, cell * stride), gradients[cell, OTHERS], others[cell]
            smallest_share = splat(_SMALLEST_GRADIENT / abs(shared))
            for start in range(0, classes, LANES):
                share = saturating_exp(load_within(line, start, classes, 0.0) - offset)
                store_within(line, start, classes, where_below(share, smallest_share, splat(0.0), share) * shared)
            line[cells[cell, LABEL]] = _flushed(gradients[cell, NEXT_LABEL])
            line[blank] = _flushed(gradients[cell, BLANK])


_summarize_team, _spread_team = as_team(_summarize_cells), as_team(_spread_cells)


@kernel
def summarize(openmp: int, threads: int, args: tuple[Any, ...]) -> None:
    _summarize_team(openmp, threads, args)


@kernel
def spread(openmp: int, threads: int, args: tuple[Any, ...]) -> None:
    _spread_team(openmp, threads, args)
