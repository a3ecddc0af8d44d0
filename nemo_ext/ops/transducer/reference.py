"""The transducer's kernels in plain torch: their definition, and the fallback. `Kernels` describes each."""

import functools
import math

import torch
from torch import Tensor

from nemo_ext.ops.dropout import survivors
from nemo_ext.ops.transducer.grid import DROPOUT_KEY, FRAME, LABEL, POSITION, Grid
from nemo_ext.ops.transducer.kernels import BLANK, NEXT_LABEL, OTHERS
from nemo_ext.ops.transducer.lattice import Lattice
from nemo_ext.ops.transducer.settings import RELU, SIGMOID, TANH, HiddenLayer

_ACTIVATIONS = {RELU: torch.relu_, SIGMOID: torch.sigmoid_, TANH: torch.tanh_}


def fill_hidden(hidden: Tensor, encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer) -> None:
    hidden.copy_(_drop(_activated(encoded, predicted, cells, layer), cells, layer))


def summarize(summaries: Tensor, logits: Tensor, cells: Tensor, classes: int, blank: int) -> None:
    tokens, label = logits[:, :classes].to(summaries.dtype), cells[:, LABEL, None]
    summaries[:, BLANK] = tokens[:, blank]
    tokens[:, blank] = -math.inf
    summaries[:, NEXT_LABEL] = tokens.gather(1, label)[:, 0]
    summaries[:, OTHERS] = tokens.scatter_(1, label, -math.inf).logsumexp(1)


def walk(weights: Tensor, steps: Tensor, seeds: Tensor, grid: Grid) -> Tensor:
    """The forward and backward variables, `[2, cells]`, as float64 logarithms, a diagonal of cells at a time.

    Args:
        weights: of the arcs that leave each cell, `[cells, 2, slots]`; blank's, then the label's.
        steps: the frames that each arc advances, `[batch, 2, slots]`. A blank that advances none is no arc.
        seeds: what each variable holds before any arc is added, `[2, cells]`.
    """
    frames, positions, first = (column[:, None, None, None] for column in grid.sizes.unbind(1))
    position = torch.arange(max(grid.positions), device=weights.device)[:, None, None]
    emitted, slot = (torch.arange(size, device=weights.device) for size in weights.shape[1:])
    emitted, steps, spare = emitted[:, None], steps[:, None], len(weights)
    variables = torch.nn.functional.pad(seeds, (0, 1), value=-math.inf)  # places outside a row use the spare cell

    def cell_at(frame: Tensor, position: Tensor) -> Tensor:
        is_inside = (frame >= 0) & (frame < frames) & (position >= 0) & (position < positions)
        return (first + frame * positions + position).where(is_inside, spare)

    diagonals = range(max(map(sum, zip(grid.frames, grid.positions, strict=True))) - 1)
    for values, sign, order in ((variables[0], -1, diagonals), (variables[1], 1, diagonals[::-1])):
        for diagonal in order:
            here = cell_at(diagonal - position, position)
            there = cell_at(diagonal - position + sign * steps, position + sign * emitted)
            is_arc = (here != spare) & (there != spare) & (there != here)
            source = torch.minimum(here, there).where(is_arc, 0)
            paths = (values[there] + weights[source, emitted, slot]).where(is_arc, -math.inf)
            values[here[..., 0, 0]] = torch.logaddexp(values[here[..., 0, 0]], paths.logsumexp((2, 3)))
    return variables[:, :spare]


lattice = functools.partial(Lattice, walk)


def spread_gradients(
    logits: Tensor, gradients: Tensor, others: Tensor, cells: Tensor, classes: int, blank: int
) -> None:
    tokens = (logits[:, :classes] - others[:, None]).exp_().mul_(gradients[:, OTHERS, None])
    tokens.scatter_(1, cells[:, LABEL, None], gradients[:, NEXT_LABEL, None])
    tokens[:, blank] = gradients[:, BLANK]
    logits[:, :classes] = tokens


def add_input_gradients(
    sums: tuple[Tensor, Tensor],
    hidden_gradient: Tensor,
    encoded: Tensor,
    predicted: Tensor,
    cells: Tensor,
    layer: HiddenLayer,
) -> None:
    output = _activated(encoded, predicted, cells, layer)
    if layer.activation == RELU:
        gradient = hidden_gradient.to(output.dtype).where(output > 0, 0)
    else:
        gradient = hidden_gradient * (output * (1 - output) if layer.activation == SIGMOID else 1 - output * output)
    gradient = _drop(gradient, cells, layer)
    sums[0].index_add_(0, cells[:, FRAME], gradient)
    sums[1].index_add_(0, cells[:, POSITION], gradient)


def _activated(encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer) -> Tensor:
    wide = torch.promote_types(encoded.dtype, torch.float32)
    return _ACTIVATIONS[layer.activation](encoded[cells[:, FRAME]].to(wide).add_(predicted[cells[:, POSITION]]))


def _drop(values: Tensor, cells: Tensor, layer: HiddenLayer) -> Tensor:
    if not layer.dropout:
        return values
    survives = survivors(cells[:, DROPOUT_KEY], torch.arange(values.shape[1], device=values.device), layer.drop_below)
    return values.mul_(survives).mul_(layer.survivor_scale)
