"""The transducer's kernels in Triton. `Kernels` describes each. The matrix products between them are cuBLAS's."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.transducer import grid as columns
from nemo_ext.ops.transducer import kernels, reference, settings
from nemo_ext.ops.transducer.cuda_lattice import FusedLattice
from nemo_ext.ops.transducer.settings import HiddenLayer
from nemo_ext.ops.triton_tools import AnyAddress, blocks, dropout_bits, kernel, launch

_CELL_BLOCK, _UNIT_BLOCK = 8, 128
_SOFTMAX_CELLS, _CLASS_BLOCK = 4, 512

_FRAME, _POSITION = tl.constexpr(columns.FRAME), tl.constexpr(columns.POSITION)
_LABEL, _KEY, _COLUMNS = tl.constexpr(columns.LABEL), tl.constexpr(columns.DROPOUT_KEY), tl.constexpr(4)
_BLANK, _NEXT_LABEL, _OTHERS = (tl.constexpr(each) for each in (kernels.BLANK, kernels.NEXT_LABEL, kernels.OTHERS))
_RELU, _SIGMOID = tl.constexpr(settings.RELU), tl.constexpr(settings.SIGMOID)
_NEVER = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(-1e30)  # in place of -inf, whose difference from itself is NaN

lattice = FusedLattice


@triton.jit
def _hidden_block(
    cells: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, CELLS: tl.constexpr, UNITS: tl.constexpr
) -> tuple:
    """This program's offsets into the hidden units, the frames and the positions; its random bits; and its mask."""
    program, unit_blocks = tl.program_id(0).to(tl.int64), (WIDTH + UNITS - 1) // UNITS
    cell = (program // unit_blocks * CELLS + tl.arange(0, CELLS))[:, None]
    unit = (program % unit_blocks * UNITS + tl.arange(0, UNITS))[None, :]
    frame = tl.load(cells + cell * _COLUMNS + _FRAME, cell < count, 0)
    position = tl.load(cells + cell * _COLUMNS + _POSITION, cell < count, 0)
    drawn = dropout_bits(tl.load(cells + cell * _COLUMNS + _KEY, cell < count, 0).to(tl.uint32), unit)
    return cell * WIDTH + unit, frame * WIDTH + unit, position * WIDTH + unit, drawn, (cell < count) & (unit < WIDTH)


@triton.jit
def _activated(frame: tl.tensor, position: tl.tensor, mask: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    x = tl.load(frame, mask, 0).to(tl.float32) + tl.load(position, mask, 0).to(tl.float32)
    if ACTIVATION == _RELU:
        output = tl.where(x < 0, 0, x)  # unlike a maximum, this keeps NaN
    elif ACTIVATION == _SIGMOID:
        output = tl.sigmoid(x)
    else:
        output = 2 * tl.sigmoid(2 * x) - 1
    return output


@kernel
def _fill_hidden(
    hidden: tl.tensor,
    encoded: tl.tensor,
    predicted: tl.tensor,
    cells: tl.tensor,
    count: tl.int64,
    drop_below: tl.int32,
    survivor_scale: tl.float32,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    CELLS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    own, frame, position, drawn, mask = _hidden_block(cells, count, WIDTH, CELLS, UNITS)
    output = _activated(encoded + frame, predicted + position, mask, ACTIVATION)
    tl.store(hidden + own, output * tl.where(drawn < drop_below, 0, survivor_scale), mask)


@kernel
def _add_input_gradients(
    frame_sums: tl.tensor,
    position_sums: tl.tensor,
    hidden_gradient: tl.tensor,
    encoded: tl.tensor,
    predicted: tl.tensor,
    cells: tl.tensor,
    count: tl.int64,
    drop_below: tl.int32,
    survivor_scale: tl.float32,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    CELLS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    own, frame, position, drawn, mask = _hidden_block(cells, count, WIDTH, CELLS, UNITS)
    output = _activated(encoded + frame, predicted + position, mask, ACTIVATION)
    gradient = tl.load(hidden_gradient + own, mask, 0).to(tl.float32)
    if ACTIVATION == _RELU:
        gradient = tl.where(output > 0, gradient, 0)
    elif ACTIVATION == _SIGMOID:
        gradient *= output * (1 - output)
    else:
        gradient *= 1 - output * output
    gradient *= tl.where(drawn < drop_below, 0, survivor_scale)
    mask &= gradient != 0  # ReLU and dropout leave under half
    tl.atomic_add(frame_sums + frame, gradient, mask, sem="relaxed")
    tl.atomic_add(position_sums + position, gradient, mask, sem="relaxed")


@kernel
def _summarize(
    summaries: AnyAddress,
    logits: tl.tensor,
    cells: tl.tensor,
    count: tl.int64,
    summary_size: tl.int64,
    classes: tl.int32,
    blank: tl.int32,
    OUTPUTS: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cell = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    is_cell = cell < count
    label = tl.load(cells + cell * _COLUMNS + _LABEL, is_cell, 0).to(tl.int32)
    line = logits + cell * OUTPUTS
    peak, total = tl.full([CELLS], _LOWEST, tl.float32), tl.zeros([CELLS], tl.float32)
    for start in range(0, OUTPUTS, BLOCK):
        column = (start + tl.arange(0, BLOCK))[None, :]
        # Masked by the aligned size, which lets the loads be vectors.
        values = tl.load(line[:, None] + column, is_cell[:, None] & (column < OUTPUTS), 0).to(tl.float32)
        values = tl.where((column < classes) & (column != blank) & (column != label[:, None]), values, _NEVER)
        higher = tl.maximum(peak, tl.max(values, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher[:, None]), 1)
        peak = higher
    summary = summaries + cell * summary_size
    tl.store(summary + _BLANK, tl.load(line + blank, is_cell, 0).to(tl.float32), is_cell)
    next_label = tl.load(line + label, is_cell, 0).to(tl.float32)
    tl.store(summary + _NEXT_LABEL, tl.where(label == blank, _NEVER, next_label), is_cell)
    tl.store(summary + _OTHERS, peak + tl.log(total), is_cell)


@kernel
def _spread_gradients(
    logits: tl.tensor,
    gradients: AnyAddress,
    others: AnyAddress,
    cells: tl.tensor,
    count: tl.int64,
    summary_size: tl.int64,
    classes: tl.int32,
    blank: tl.int32,
    OUTPUTS: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    cell = tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS)
    is_cell = cell < count
    label = tl.load(cells + cell * _COLUMNS + _LABEL, is_cell, 0).to(tl.int32)[:, None]
    offset = tl.load(others + cell, is_cell, 0)[:, None]
    for_blank = tl.load(gradients + cell * summary_size + _BLANK, is_cell, 0)[:, None]
    for_label = tl.load(gradients + cell * summary_size + _NEXT_LABEL, is_cell, 0)[:, None]
    for_others = tl.load(gradients + cell * summary_size + _OTHERS, is_cell, 0)[:, None]
    line = (logits + cell * OUTPUTS)[:, None]
    for start in range(0, OUTPUTS, BLOCK):
        column = (start + tl.arange(0, BLOCK))[None, :]
        mask = is_cell[:, None] & (column < OUTPUTS)
        values = tl.load(line + column, mask, 0).to(tl.float32)
        gradient = tl.where(column == label, for_label, tl.exp(values - offset) * for_others)
        gradient = tl.where(column == blank, for_blank, gradient)
        tl.store(line + column, tl.where(column < classes, gradient, values), mask)


def fill_hidden(hidden: Tensor, encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer) -> None:
    _launch_hidden(_fill_hidden, (hidden,), (encoded, predicted), cells, layer)


def add_input_gradients(
    sums: tuple[Tensor, Tensor],
    hidden_gradient: Tensor,
    encoded: Tensor,
    predicted: Tensor,
    cells: Tensor,
    layer: HiddenLayer,
) -> None:
    if torch.are_deterministic_algorithms_enabled():  # atomic sums come in any order
        reference.add_input_gradients(sums, hidden_gradient, encoded, predicted, cells, layer)
    else:
        _launch_hidden(_add_input_gradients, sums, (hidden_gradient, encoded, predicted), cells, layer)


def summarize(summaries: Tensor, logits: Tensor, cells: Tensor, classes: int, blank: int) -> None:
    sizes = (len(cells), summaries.shape[1], classes, blank)
    constants = {"OUTPUTS": logits.shape[1], "CELLS": _SOFTMAX_CELLS, "BLOCK": _CLASS_BLOCK}
    launch(_summarize, blocks(len(cells), _SOFTMAX_CELLS), (summaries,), logits, cells, *sizes, **constants)


def spread_gradients(
    logits: Tensor, gradients: Tensor, others: Tensor, cells: Tensor, classes: int, blank: int
) -> None:
    inputs = (gradients, others, cells, len(cells), gradients.shape[1], classes, blank)
    constants = {"OUTPUTS": logits.shape[1], "CELLS": _SOFTMAX_CELLS, "BLOCK": _CLASS_BLOCK}
    launch(_spread_gradients, blocks(len(cells), _SOFTMAX_CELLS), (logits,), *inputs, **constants)


def _launch_hidden(
    hidden_kernel: object, outputs: tuple[Tensor, ...], inputs: tuple[Tensor, ...], cells: Tensor, layer: HiddenLayer
) -> None:
    count, width = len(cells), inputs[0].shape[1]
    programs = blocks(count, _CELL_BLOCK) * blocks(width, _UNIT_BLOCK)
    numbers = (count, layer.drop_below, float(layer.survivor_scale))
    constants = {"ACTIVATION": layer.activation, "WIDTH": width, "CELLS": _CELL_BLOCK, "UNITS": _UNIT_BLOCK}
    launch(hidden_kernel, programs, outputs, *inputs, cells, *numbers, **constants)
