"""The transducer's kernels in numba. `Kernels` describes each. They work in float32, on copies of narrower tensors."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.cpu_tools.threads import run_on_threads, thread_count
from nemo_ext.ops.transducer import cpu_hidden, cpu_lattice, cpu_softmax
from nemo_ext.ops.transducer.grid import Grid
from nemo_ext.ops.transducer.lattice import Lattice
from nemo_ext.ops.transducer.settings import HiddenLayer

_VALUES_PER_THREAD = 50_000


def fill_hidden(hidden: Tensor, encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer) -> None:
    with _as_float32(hidden) as result:
        _run(cpu_hidden.fill, result.size, result, *_layer_arguments(encoded, predicted, cells, layer))


def summarize(summaries: Tensor, logits: Tensor, cells: Tensor, classes: int, blank: int) -> None:
    _run(
        cpu_softmax.summarize, logits.numel(), summaries.numpy(), logits.float().numpy(), cells.numpy(), classes, blank
    )


def walk(weights: Tensor, steps: Tensor, seeds: Tensor, grid: Grid) -> Tensor:
    variables = seeds.clone()
    _run(cpu_lattice.walk, 20 * weights.numel(), variables.numpy(), weights.numpy(), steps.numpy(), grid.sizes.numpy())
    return variables


lattice = functools.partial(Lattice, walk)


def spread_gradients(
    logits: Tensor, gradients: Tensor, others: Tensor, cells: Tensor, classes: int, blank: int
) -> None:
    with _as_float32(logits) as result:
        _run(cpu_softmax.spread, result.size, result, gradients.numpy(), others.numpy(), cells.numpy(), classes, blank)


def add_input_gradients(
    sums: tuple[Tensor, Tensor],
    hidden_gradient: Tensor,
    encoded: Tensor,
    predicted: Tensor,
    cells: Tensor,
    layer: HiddenLayer,
) -> None:
    arrays = (sums[0].numpy(), sums[1].numpy(), hidden_gradient.float().numpy())
    _run(
        cpu_hidden.add_gradients, hidden_gradient.numel(), *arrays, *_layer_arguments(encoded, predicted, cells, layer)
    )


def _layer_arguments(encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer) -> tuple[Any, ...]:
    numbers = (layer.activation, float(layer.drop_below), float(layer.survivor_scale))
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
