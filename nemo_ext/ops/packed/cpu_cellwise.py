"""Swish and dropout in numba, one pass each. A mask follows from a seed and the cell's index, so none is stored."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.cpu_tools.simd import LANES, at, fetch_and_increment, kernel, splat, step, where_below
from nemo_ext.ops.cpu_tools.threads import as_team, run_on_threads, thread_count
from nemo_ext.ops.packed.cpu_vectors import load_before, sigmoid, store_before, uniform
from nemo_ext.ops.packed.kernels import DROPPED

_DROP, _ADD_DROPPED, _SWISH, _SWISH_BACKWARD = range(4)
_CELLS_PER_TASK = 16_384


@step
def _take_cells(
    kind: int,
    first: np.ndarray,
    second: np.ndarray,
    result: np.ndarray,
    key: int,
    rate: float,
    factor: float,
    next_task: np.ndarray,
) -> None:
    x, other, out = at(first, 0), at(second, 0), at(result, 0)
    rates, zeros = splat(rate), splat(0.0)
    while True:
        start = fetch_and_increment(at(next_task, 0)) * _CELLS_PER_TASK
        if start >= len(first):
            return
        end = min(start + _CELLS_PER_TASK, len(first))
        if kind == _SWISH:
            for cell in range(start, end, LANES):
                value = load_before(x, cell, end)
                if rate:
                    # The zero carries NaN and infinity through a dropped cell, as a product with a mask does.
                    value = where_below(uniform(key, cell), rates, value * 0.0 + DROPPED, value)
                    store_before(x, cell, end, value)
                store_before(out, cell, end, value * sigmoid(value))
        elif kind == _SWISH_BACKWARD:
            for cell in range(start, end, LANES):
                value = load_before(x, cell, end)
                gate = sigmoid(value)
                hidden = value * gate
                store_before(out, cell, end, hidden)
                store_before(other, cell, end, load_before(other, cell, end) * (gate + hidden * (1.0 - gate)))
        else:
            for cell in range(start, end, LANES):
                value = load_before(x, cell, end) * where_below(uniform(key, cell), rates, zeros, splat(factor))
                if kind == _ADD_DROPPED:
                    value = value + load_before(other, cell, end)
                store_before(out, cell, end, value)


_team = as_team(_take_cells)


@kernel
def _cellwise(openmp: int, threads: int, args: tuple[Any, ...]) -> None:
    _team(openmp, threads, args)


def _run(kind: int, tensors: tuple[Tensor, Tensor, Tensor], key: int = 0, rate: float = 0, factor: float = 1) -> Tensor:
    cells = [tensor.detach().view(-1).numpy() for tensor in tensors]
    threads = thread_count(len(cells[0]), per_thread=2 * _CELLS_PER_TASK)
    run_on_threads(_cellwise, (kind, *cells, key, float(rate), float(factor), np.zeros(1, np.int64)), threads)
    return tensors[2]


def draw(like: Tensor, rate: float) -> Tensor:
    return torch.randint(2**62, (), device="cpu")


def drop(x: Tensor, record: Tensor, rate: float, factor: float) -> Tensor:
    x = x.contiguous()
    return _run(_DROP, (x, x, torch.empty_like(x)), int(record), rate, factor)


def add_dropped(residual: Tensor, x: Tensor, record: Tensor, rate: float, factor: float) -> Tensor:
    return _run(_ADD_DROPPED, (x, residual.contiguous(), x), int(record), rate, factor)


def swish(x: Tensor, rate: float) -> Tensor:
    return _run(_SWISH, (x, x, torch.empty_like(x)), int(draw(x, rate)) if rate else 0, rate)


def swish_backward(x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return _run(_SWISH_BACKWARD, (x, gradient, torch.empty_like(x))), gradient
