"""The joint's hidden layer in numba, forward and backward: the sum, the activation and dropout in one pass."""

from typing import Any

import numpy as np

from nemo_ext.ops.cpu_tools.dropout import dropout_factors
from nemo_ext.ops.cpu_tools.simd import (
    LANES,
    at,
    at_least,
    fetch_and_increment,
    inlined,
    kernel,
    splat,
    step,
    where_below,
)
from nemo_ext.ops.cpu_tools.threads import as_team
from nemo_ext.ops.transducer.cpu_vectors import load_within, saturating_exp, store_within
from nemo_ext.ops.transducer.grid import DROPOUT_KEY, FRAME, POSITION
from nemo_ext.ops.transducer.settings import RELU, SIGMOID

_CELLS_A_TASK, _UNITS_A_TASK = 32, 160


@inlined
def _activated(frame: Any, position: Any, unit: int, width: int, activation: int) -> Any:
    x = load_within(frame, unit, width, 0.0) + load_within(position, unit, width, 0.0)
    if activation == RELU:
        return at_least(x, splat(0.0))
    if activation == SIGMOID:
        return 1.0 / (1.0 + saturating_exp(0.0 - x))
    return 1.0 - 2.0 / (1.0 + saturating_exp(x * 2.0))


@step
def _fill_cells(
    hidden: np.ndarray,
    encoded: np.ndarray,
    predicted: np.ndarray,
    cells: np.ndarray,
    activation: int,
    drop_below: float,
    survivor_scale: float,
    next_task: np.ndarray,
) -> None:
    count, width = hidden.shape
    while True:
        first = fetch_and_increment(at(next_task, 0)) * _CELLS_A_TASK
        if first >= count:
            return
        for cell in range(first, min(first + _CELLS_A_TASK, count)):
            frame, position = at(encoded, cells[cell, FRAME] * width), at(predicted, cells[cell, POSITION] * width)
            result, key = at(hidden, cell * width), cells[cell, DROPOUT_KEY]
            for unit in range(0, width, LANES):
                factors = dropout_factors(key, unit, drop_below, survivor_scale)
                store_within(result, unit, width, _activated(frame, position, unit, width, activation) * factors)


@step
def _add_units(
    frame_sums: np.ndarray,
    position_sums: np.ndarray,
    hidden_gradient: np.ndarray,
    encoded: np.ndarray,
    predicted: np.ndarray,
    cells: np.ndarray,
    activation: int,
    drop_below: float,
    survivor_scale: float,
    next_task: np.ndarray,
) -> None:
    """Threads share out the units, not the cells, so no two add to one place and the order of a sum is fixed."""
    count, width = hidden_gradient.shape
    while True:
        first = fetch_and_increment(at(next_task, 0)) * _UNITS_A_TASK
        if first >= width:
            return
        for cell in range(count):
            frame, position, key = cells[cell, FRAME] * width, cells[cell, POSITION] * width, cells[cell, DROPOUT_KEY]
            for unit in range(first, min(first + _UNITS_A_TASK, width), LANES):
                output = _activated(at(encoded, frame), at(predicted, position), unit, width, activation)
                gradient = load_within(at(hidden_gradient, cell * width), unit, width, 0.0)
                if activation == RELU:
                    gradient = where_below(splat(0.0), output, gradient, splat(0.0))
                else:
                    gradient = gradient * (1.0 - output) * (output if activation == SIGMOID else 1.0 + output)
                gradient = gradient * dropout_factors(key, unit, drop_below, survivor_scale)
                _add(at(frame_sums, frame), unit, width, gradient)
                _add(at(position_sums, position), unit, width, gradient)


@inlined
def _add(sums: Any, unit: int, width: int, value: Any) -> None:
    store_within(sums, unit, width, load_within(sums, unit, width, 0.0) + value)


_fill_team, _add_team = as_team(_fill_cells), as_team(_add_units)


@kernel
def fill(openmp: int, threads: int, args: tuple[Any, ...]) -> None:
    _fill_team(openmp, threads, args)


@kernel
def add_gradients(openmp: int, threads: int, args: tuple[Any, ...]) -> None:
    _add_team(openmp, threads, args)
