"""The transducer's kernels in Triton. `Kernels` describes each. The matrix products between them are cuBLAS's."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.transducer import grid as columns
from nemo_ext.ops.transducer import reference, settings
from nemo_ext.ops.transducer.grid import Coordinates, Grid
from nemo_ext.ops.transducer.reference import arc_steps
from nemo_ext.ops.transducer.settings import HiddenLayer, LossSettings
from nemo_ext.ops.triton_tools import AnyAddress, blocks, dropout_bits, kernel, launch

_CELL_BLOCK, _UNIT_BLOCK = 8, 128
_SOFTMAX_CELLS, _CLASS_BLOCK = 4, 512
_ARC_BLOCK, _SLOT_BLOCK = 1024, 256

_FRAME, _POSITION = tl.constexpr(columns.FRAME), tl.constexpr(columns.POSITION)
_LABEL, _KEY, _COLUMNS = tl.constexpr(columns.LABEL), tl.constexpr(columns.DROPOUT_KEY), tl.constexpr(4)
_BLANK, _NEXT_LABEL = tl.constexpr(reference.BLANK), tl.constexpr(reference.NEXT_LABEL)
_OTHERS, _DURATIONS = tl.constexpr(reference.OTHERS), tl.constexpr(reference.DURATIONS)
_RELU, _SIGMOID = tl.constexpr(settings.RELU), tl.constexpr(settings.SIGMOID)
_NEG_INF = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(-1e30)  # in place of -inf, whose difference from itself is NaN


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
def _hidden_forward(
    hidden: tl.tensor,
    encoded: tl.tensor,
    predicted: tl.tensor,
    cells: tl.tensor,
    count: tl.int64,
    threshold: tl.int32,
    keep_scale: tl.float32,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    CELLS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    own, frame, position, drawn, mask = _hidden_block(cells, count, WIDTH, CELLS, UNITS)
    output = _activated(encoded + frame, predicted + position, mask, ACTIVATION)
    tl.store(hidden + own, output * tl.where(drawn < threshold, 0, keep_scale), mask)


@kernel
def _hidden_backward(
    frame_sums: tl.tensor,
    position_sums: tl.tensor,
    grad_hidden: tl.tensor,
    encoded: tl.tensor,
    predicted: tl.tensor,
    cells: tl.tensor,
    count: tl.int64,
    threshold: tl.int32,
    keep_scale: tl.float32,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    CELLS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    own, frame, position, drawn, mask = _hidden_block(cells, count, WIDTH, CELLS, UNITS)
    output = _activated(encoded + frame, predicted + position, mask, ACTIVATION)
    gradient = tl.load(grad_hidden + own, mask, 0).to(tl.float32)
    if ACTIVATION == _RELU:
        gradient = tl.where(output > 0, gradient, 0)
    elif ACTIVATION == _SIGMOID:
        gradient *= output * (1 - output)
    else:
        gradient *= 1 - output * output
    gradient *= tl.where(drawn < threshold, 0, keep_scale)
    mask &= gradient != 0  # after ReLU and dropout, this saves over half of the atomics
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
        values = tl.where((column < classes) & (column != blank) & (column != label[:, None]), values, _NEG_INF)
        higher = tl.maximum(peak, tl.max(values, 1))
        total = total * tl.exp(peak - higher) + tl.sum(tl.exp(values - higher[:, None]), 1)
        peak = higher
    summary = summaries + cell * summary_size
    tl.store(summary + _BLANK, tl.load(line + blank, is_cell, 0).to(tl.float32), is_cell)
    next_label = tl.load(line + label, is_cell, 0).to(tl.float32)
    tl.store(summary + _NEXT_LABEL, tl.where(label == blank, _NEG_INF, next_label), is_cell)
    tl.store(summary + _OTHERS, peak + tl.log(total), is_cell)


@kernel
def _summarize_backward(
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
    grad_blank = tl.load(gradients + cell * summary_size + _BLANK, is_cell, 0)[:, None]
    grad_label = tl.load(gradients + cell * summary_size + _NEXT_LABEL, is_cell, 0)[:, None]
    grad_others = tl.load(gradients + cell * summary_size + _OTHERS, is_cell, 0)[:, None]
    line = (logits + cell * OUTPUTS)[:, None]
    for start in range(0, OUTPUTS, BLOCK):
        column = (start + tl.arange(0, BLOCK))[None, :]
        mask = is_cell[:, None] & (column < OUTPUTS)
        values = tl.load(line + column, mask, 0).to(tl.float32)
        gradient = tl.where(column == label, grad_label, tl.exp(values - offset) * grad_others)
        gradient = tl.where(column == blank, grad_blank, gradient)
        tl.store(line + column, tl.where(column < classes, gradient, values), mask)


def hidden_forward(hidden: Tensor, encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer) -> None:
    _launch_hidden(_hidden_forward, (hidden,), (encoded, predicted), cells, layer)


def hidden_backward(
    sums: tuple[Tensor, Tensor],
    grad_hidden: Tensor,
    encoded: Tensor,
    predicted: Tensor,
    cells: Tensor,
    layer: HiddenLayer,
) -> None:
    if torch.are_deterministic_algorithms_enabled():  # atomic additions happen in any order
        reference.hidden_backward(sums, grad_hidden, encoded, predicted, cells, layer)
    else:
        _launch_hidden(_hidden_backward, sums, (grad_hidden, encoded, predicted), cells, layer)


def summarize(summaries: Tensor, logits: Tensor, cells: Tensor, classes: int, blank: int) -> None:
    sizes = (len(cells), summaries.shape[1], classes, blank)
    constants = {"OUTPUTS": logits.shape[1], "CELLS": _SOFTMAX_CELLS, "BLOCK": _CLASS_BLOCK}
    launch(_summarize, blocks(len(cells), _SOFTMAX_CELLS), (summaries,), logits, cells, *sizes, **constants)


def summarize_backward(
    logits: Tensor, gradients: Tensor, others: Tensor, cells: Tensor, classes: int, blank: int
) -> None:
    inputs = (gradients, others, cells, len(cells), gradients.shape[1], classes, blank)
    constants = {"OUTPUTS": logits.shape[1], "CELLS": _SOFTMAX_CELLS, "BLOCK": _CLASS_BLOCK}
    launch(_summarize_backward, blocks(len(cells), _SOFTMAX_CELLS), (logits,), *inputs, **constants)


def _launch_hidden(
    hidden_kernel: object, outputs: tuple[Tensor, ...], inputs: tuple[Tensor, ...], cells: Tensor, layer: HiddenLayer
) -> None:
    count, width = len(cells), inputs[0].shape[1]
    programs = blocks(count, _CELL_BLOCK) * blocks(width, _UNIT_BLOCK)
    numbers = (count, layer.threshold, float(layer.keep_scale))
    constants = {"ACTIVATION": layer.activation, "WIDTH": width, "CELLS": _CELL_BLOCK, "UNITS": _UNIT_BLOCK}
    launch(hidden_kernel, programs, outputs, *inputs, cells, *numbers, **constants)


@triton.jit
def _log_sum_exp(values: tl.tensor) -> tl.tensor:
    """Over the second axis, as with `keepdim=True`."""
    peak = tl.maximum(tl.max(values, 1), _LOWEST)[:, None]
    return peak + tl.log(tl.sum(tl.exp(values - peak), 1))[:, None]


@triton.jit
def _scores(summaries: tl.tensor, cell: tl.tensor, slot: tl.tensor, NUM_DURATIONS: tl.constexpr) -> tuple:
    """The log-probabilities of blank, the label and the other tokens, and those of the `NUM_DURATIONS` durations."""
    summary = summaries + cell * (_DURATIONS + NUM_DURATIONS)
    blank, label = tl.load(summary + _BLANK).to(tl.float64), tl.load(summary + _NEXT_LABEL).to(tl.float64)
    others = tl.load(summary + _OTHERS).to(tl.float64)
    peak = tl.maximum(tl.maximum(blank, label), others)
    total = peak + tl.log(tl.exp(blank - peak) + tl.exp(label - peak) + tl.exp(others - peak))
    duration_scores = tl.load(summary + _DURATIONS + slot, slot < NUM_DURATIONS, _NEG_INF).to(tl.float64)
    if NUM_DURATIONS > 0:
        duration_scores -= _log_sum_exp(duration_scores)
    return blank - total, label - total, others - total, duration_scores


@triton.jit
def _row(sizes: tl.tensor, steps: tl.tensor, row: tl.tensor, slot: tl.tensor, SLOTS: tl.constexpr) -> tuple:
    """A row's frames and positions, the steps of blank's arcs and the label's, and whether those are RNN-T's."""
    own = steps + row * 2 * SLOTS
    blank_step, label_step = tl.load(own + slot, slot < SLOTS, 0), tl.load(own + SLOTS + slot, slot < SLOTS, 0)
    is_rnnt = tl.load(own) != tl.load(own + SLOTS)
    return tl.load(sizes + 3 * row), tl.load(sizes + 3 * row + 1), blank_step, label_step, is_rnnt


@kernel
def _arc_weights(
    weights: tl.tensor,
    initial: tl.tensor,
    summaries: tl.tensor,
    rows: AnyAddress,
    cell_frames: AnyAddress,
    cell_positions: AnyAddress,
    sizes: AnyAddress,
    steps: tl.tensor,
    count: tl.int64,
    sigma: tl.float32,
    first_frame_floor: tl.float32,
    first_position_floor: tl.float32,
    inside_floor: tl.float32,
    NUM_DURATIONS: tl.constexpr,
    SLOTS: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    own = (tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS))[:, None]
    cell, slot = tl.minimum(own, count - 1), tl.arange(0, BLOCK)[None, :]
    frame, position = tl.load(cell_frames + cell), tl.load(cell_positions + cell)
    frames, positions, blank_step, _, is_rnnt = _row(sizes, steps, tl.load(rows + cell), slot, SLOTS)
    blank, label, _others, duration_scores = _scores(summaries, cell, slot, NUM_DURATIONS)
    duration_score = tl.where(is_rnnt, tl.where(slot == 0, 0, _NEG_INF), duration_scores - sigma)
    tl.store(weights + cell * 2 * SLOTS + slot, blank + duration_score, (own < count) & (slot < SLOTS))
    tl.store(weights + (cell * 2 + 1) * SLOTS + slot, label + duration_score, (own < count) & (slot < SLOTS))

    entry = tl.where(position == 0, first_position_floor, tl.where(frame == 0, first_frame_floor, inside_floor))
    tl.store(initial + cell, tl.where(frame + position == 0, 0, tl.where(is_rnnt, _NEG_INF, entry)), own < count)
    finishes = (frame + blank_step == frames) & (position == positions - 1)
    tl.store(initial + count + cell, _log_sum_exp(tl.where(finishes, blank + duration_score, _NEG_INF)), own < count)


@kernel
def _alpha_beta(
    variables: tl.tensor,
    initial: tl.tensor,
    weights: tl.tensor,
    steps: tl.tensor,
    sizes: AnyAddress,
    count: tl.int64,
    slots: tl.int64,
    POSITIONS: tl.constexpr,
    ARCS: tl.constexpr,
) -> None:
    """One program takes one row in one direction, a diagonal at a time: its cells depend only on other diagonals."""
    row, direction = tl.program_id(0).to(tl.int64) // 2, tl.program_id(0).to(tl.int64) % 2
    frames, positions, first = tl.load(sizes + 3 * row), tl.load(sizes + 3 * row + 1), tl.load(sizes + 3 * row + 2)
    sign = 2 * direction - 1  # forward variables look back, and backward ones ahead
    arc = tl.arange(0, ARCS)[None, :]
    step, emitted = tl.load(steps + row * 2 * slots + arc, arc < 2 * slots, 0), arc // slots
    is_arc = (arc < 2 * slots) & (step + emitted > 0)
    diagonals = frames + positions - 1
    for iteration in range(0, diagonals):
        diagonal = iteration + direction * (diagonals - 1 - 2 * iteration)
        end = tl.minimum(positions, diagonal + 1)
        for start in range(tl.maximum(diagonal - frames + 1, 0), end, POSITIONS):
            position = start + tl.arange(0, POSITIONS)
            here = first + (diagonal - position) * positions + position
            other_frame = (diagonal - position)[:, None] + sign * step
            other_position = position[:, None] + sign * emitted
            there = first + other_frame * positions + other_position
            is_inside = (
                (other_frame >= 0) & (other_frame < frames) & (other_position >= 0) & (other_position < positions)
            )
            mask = is_arc & is_inside & (position < end)[:, None]
            paths = tl.load(variables + direction * count + there, mask, _NEG_INF, volatile=True)
            paths += tl.load(weights + tl.minimum(here[:, None], there) * 2 * slots + arc, mask, 0)
            start_value = tl.load(initial + direction * count + here, position < end, 0)
            peak = tl.maximum(tl.maximum(tl.max(paths, 1), start_value), _LOWEST)
            total = tl.exp(start_value - peak) + tl.sum(tl.exp(paths - peak[:, None]), 1)
            tl.store(variables + direction * count + here, peak + tl.log(total), position < end)
        tl.debug_barrier()


@kernel
def _log_likelihoods(
    log_likelihoods: tl.tensor,
    variables: tl.tensor,
    weights: tl.tensor,
    sizes: AnyAddress,
    steps: tl.tensor,
    end_floor: tl.float32,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes one row. An extra slot after the last holds `end_floor`."""
    row, slot = tl.program_id(0).to(tl.int64) + tl.zeros([1, 1], tl.int64), tl.arange(0, BLOCK)[None, :]
    frames, positions, blank_step, _, is_rnnt = _row(sizes, steps, row, slot, SLOTS)
    can_finish = (blank_step > 0) & (blank_step <= frames)
    last = tl.load(sizes + 3 * row + 2) + (frames - blank_step + 1) * positions - 1
    endings = tl.load(variables + last, can_finish, _NEG_INF) + tl.load(
        weights + last * 2 * SLOTS + slot, can_finish, 0
    )
    endings = tl.where(slot == SLOTS, tl.where(is_rnnt, _NEG_INF, end_floor), endings)
    tl.store(log_likelihoods + row, tl.where(frames > 0, _log_sum_exp(endings), 0))


@kernel
def _lattice_backward(
    gradients: tl.tensor,
    occupancy: tl.tensor,
    summaries: tl.tensor,
    rows: AnyAddress,
    cell_frames: AnyAddress,
    cell_positions: AnyAddress,
    sizes: AnyAddress,
    steps: tl.tensor,
    count: tl.int64,
    weights: tl.tensor,
    variables: tl.tensor,
    log_likelihoods: tl.tensor,
    fastemit: tl.float32,
    NUM_DURATIONS: tl.constexpr,
    SLOTS: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    own = (tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS))[:, None]
    cell, slot = tl.minimum(own, count - 1), tl.arange(0, BLOCK)[None, :]
    row, frame, position = tl.load(rows + cell), tl.load(cell_frames + cell), tl.load(cell_positions + cell)
    frames, positions, blank_step, label_step, is_rnnt = _row(sizes, steps, row, slot, SLOTS)
    likelihood = tl.load(log_likelihoods + row)
    alpha, beta = tl.load(variables + cell) - likelihood, variables + count + cell
    is_finite = likelihood - likelihood == 0
    is_slot = (slot < SLOTS) & is_finite

    stays_inside = is_slot & (blank_step > 0) & (frame + blank_step < frames)
    is_arc = stays_inside | (is_slot & (frame + blank_step == frames) & (position == positions - 1))
    path = tl.load(weights + cell * 2 * SLOTS + slot, is_arc, 0) + tl.load(
        beta + blank_step * positions, stays_inside, 0
    )
    blank_posteriors = tl.where(is_arc, tl.exp(alpha + path), 0)
    is_arc = is_slot & (frame + label_step < frames) & (position + 1 < positions)
    path = tl.load(weights + (cell * 2 + 1) * SLOTS + slot, is_arc, 0) + tl.load(
        beta + label_step * positions + 1, is_arc, 0
    )
    label_posteriors = tl.where(is_arc, tl.exp(alpha + path), 0)

    blank_posterior, label_posterior = tl.sum(blank_posteriors, 1)[:, None], tl.sum(label_posteriors, 1)[:, None]
    label_posterior += label_posterior * fastemit
    visited, gradient = blank_posterior + label_posterior, gradients + cell * (_DURATIONS + NUM_DURATIONS)
    blank, label, others, duration_scores = _scores(summaries, cell, slot, NUM_DURATIONS)
    tl.store(occupancy + cell, tl.where(visited > 0, visited, 0), own < count)
    tl.store(gradient + _BLANK, tl.where(visited > 0, tl.exp(blank) * visited - blank_posterior, 0), own < count)
    tl.store(gradient + _NEXT_LABEL, tl.where(visited > 0, tl.exp(label) * visited - label_posterior, 0), own < count)
    tl.store(gradient + _OTHERS, tl.where(visited > 0, tl.exp(others) * visited, 0), own < count)
    duration_posteriors = tl.where(is_rnnt, 0, blank_posteriors + label_posteriors)
    grad_durations = tl.where(
        visited > 0, tl.exp(duration_scores) * tl.sum(duration_posteriors, 1)[:, None] - duration_posteriors, 0
    )
    tl.store(gradient + _DURATIONS + slot, grad_durations, (own < count) & (slot < NUM_DURATIONS))


class FusedLattice:
    """`reference.Lattice` in four launches. In torch it takes over a hundred, each of which costs host time."""

    def __init__(
        self,
        summaries: Tensor,
        grid: Grid,
        coordinates: Coordinates,
        settings: LossSettings,
        ignores_durations: Sequence[bool],
    ) -> None:
        steps, count = arc_steps(settings, ignores_durations, summaries.device), len(summaries)
        rows, _, slots = steps.shape
        block, floors = triton.next_power_of_2(slots), [float(each) for each in settings.floors]
        self._fastemit = float(settings.fastemit)
        self._cells = summaries, coordinates.row, coordinates.frame, coordinates.position, grid.sizes, steps, count
        cells = max(1, _SLOT_BLOCK // block)
        self._programs = blocks(count, cells)
        self._constants = {"NUM_DURATIONS": len(settings.durations), "SLOTS": slots, "CELLS": cells, "BLOCK": block}
        shapes = (count, 2, slots), (2, count), (2, count), (rows,)
        weights, initial, variables, likelihoods = (summaries.new_empty(each, dtype=torch.float64) for each in shapes)

        numbers = float(settings.sigma), *floors[:3]
        launch(_arc_weights, self._programs, (weights, initial), *self._cells, *numbers, **self._constants)
        constants = {"POSITIONS": max(1, min(128, _ARC_BLOCK // (2 * block))), "ARCS": 2 * block, "num_warps": 8}
        launch(_alpha_beta, 2 * rows, (variables,), initial, weights, steps, grid.sizes, count, slots, **constants)
        constants = {"SLOTS": slots, "BLOCK": triton.next_power_of_2(slots + 1), "num_warps": 1}
        launch(_log_likelihoods, rows, (likelihoods,), variables, weights, grid.sizes, steps, floors[3], **constants)
        self.log_likelihoods, self._saved = likelihoods, (weights, variables, likelihoods)

    def gradients(self) -> tuple[Tensor, Tensor]:
        summaries = self._cells[0]
        outputs = torch.empty_like(summaries, dtype=torch.float64), self.log_likelihoods.new_empty(len(summaries))
        launch(
            _lattice_backward, self._programs, outputs, *self._cells, *self._saved, self._fastemit, **self._constants
        )
        return outputs


lattice = FusedLattice
