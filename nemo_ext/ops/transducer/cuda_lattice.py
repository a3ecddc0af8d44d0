"""`lattice.Lattice` in four Triton launches. In torch it takes over a hundred, and the host pays for each."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from nemo_ext.ops.transducer import kernels
from nemo_ext.ops.transducer.grid import Coordinates, Grid
from nemo_ext.ops.transducer.lattice import arc_steps
from nemo_ext.ops.transducer.settings import LossSettings
from nemo_ext.ops.triton_tools import AnyAddress, blocks, kernel, launch

_ARC_BLOCK, _SLOT_BLOCK = 1024, 256

_BLANK, _NEXT_LABEL, _OTHERS = (tl.constexpr(each) for each in (kernels.BLANK, kernels.NEXT_LABEL, kernels.OTHERS))
_DURATIONS = tl.constexpr(kernels.DURATIONS)
_NEVER = tl.constexpr(float("-inf"))
_LOWEST = tl.constexpr(-1e30)  # in place of -inf, whose difference from itself is NaN


@triton.jit
def _log_sum_exp(values: tl.tensor) -> tl.tensor:
    """Over the last of two axes, which stays."""
    peak = tl.maximum(tl.max(values, 1), _LOWEST)[:, None]
    return peak + tl.log(tl.sum(tl.exp(values - peak), 1))[:, None]


@triton.jit
def _scores(summaries: tl.tensor, cell: tl.tensor, slot: tl.tensor, TIMED: tl.constexpr) -> tuple:
    """The log-probabilities of blank, the label and the other tokens, and those of the `TIMED` durations."""
    summary = summaries + cell * (_DURATIONS + TIMED)
    blank, label = tl.load(summary + _BLANK).to(tl.float64), tl.load(summary + _NEXT_LABEL).to(tl.float64)
    others = tl.load(summary + _OTHERS).to(tl.float64)
    peak = tl.maximum(tl.maximum(blank, label), others)
    total = peak + tl.log(tl.exp(blank - peak) + tl.exp(label - peak) + tl.exp(others - peak))
    timings = tl.load(summary + _DURATIONS + slot, slot < TIMED, _NEVER).to(tl.float64)
    if TIMED > 0:
        timings -= _log_sum_exp(timings)
    return blank - total, label - total, others - total, timings


@triton.jit
def _row(sizes: tl.tensor, steps: tl.tensor, row: tl.tensor, slot: tl.tensor, SLOTS: tl.constexpr) -> tuple:
    """Its frames and positions, the steps of blank's arcs and the label's, and whether those are RNN-T's."""
    own = steps + row * 2 * SLOTS
    blank_step, label_step = tl.load(own + slot, slot < SLOTS, 0), tl.load(own + SLOTS + slot, slot < SLOTS, 0)
    is_plain = tl.load(own) != tl.load(own + SLOTS)
    return tl.load(sizes + 3 * row), tl.load(sizes + 3 * row + 1), blank_step, label_step, is_plain


@kernel
def _weigh_arcs(
    weights: tl.tensor,
    seeds: tl.tensor,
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
    TIMED: tl.constexpr,
    SLOTS: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    own = (tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS))[:, None]
    cell, slot = tl.minimum(own, count - 1), tl.arange(0, BLOCK)[None, :]
    frame, position = tl.load(cell_frames + cell), tl.load(cell_positions + cell)
    frames, positions, blank_step, _, is_plain = _row(sizes, steps, tl.load(rows + cell), slot, SLOTS)
    blank, label, _others, timings = _scores(summaries, cell, slot, TIMED)
    timing = tl.where(is_plain, tl.where(slot == 0, 0, _NEVER), timings - sigma)
    tl.store(weights + cell * 2 * SLOTS + slot, blank + timing, (own < count) & (slot < SLOTS))
    tl.store(weights + (cell * 2 + 1) * SLOTS + slot, label + timing, (own < count) & (slot < SLOTS))

    entry = tl.where(position == 0, first_position_floor, tl.where(frame == 0, first_frame_floor, inside_floor))
    tl.store(seeds + cell, tl.where(frame + position == 0, 0, tl.where(is_plain, _NEVER, entry)), own < count)
    finishes = (frame + blank_step == frames) & (position == positions - 1)
    tl.store(seeds + count + cell, _log_sum_exp(tl.where(finishes, blank + timing, _NEVER)), own < count)


@kernel
def _walk(
    variables: tl.tensor,
    seeds: tl.tensor,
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
    for turn in range(0, diagonals):
        diagonal = turn + direction * (diagonals - 1 - 2 * turn)
        end = tl.minimum(positions, diagonal + 1)
        for start in range(tl.maximum(diagonal - frames + 1, 0), end, POSITIONS):
            position = start + tl.arange(0, POSITIONS)
            here = first + (diagonal - position) * positions + position
            far_frame = (diagonal - position)[:, None] + sign * step
            far_position = position[:, None] + sign * emitted
            there = first + far_frame * positions + far_position
            is_inside = (far_frame >= 0) & (far_frame < frames) & (far_position >= 0) & (far_position < positions)
            mask = is_arc & is_inside & (position < end)[:, None]
            paths = tl.load(variables + direction * count + there, mask, _NEVER, volatile=True)
            paths += tl.load(weights + tl.minimum(here[:, None], there) * 2 * slots + arc, mask, 0)
            seed = tl.load(seeds + direction * count + here, position < end, 0)
            peak = tl.maximum(tl.maximum(tl.max(paths, 1), seed), _LOWEST)
            total = tl.exp(seed - peak) + tl.sum(tl.exp(paths - peak[:, None]), 1)
            tl.store(variables + direction * count + here, peak + tl.log(total), position < end)
        tl.debug_barrier()


@kernel
def _sum_endings(
    log_likelihoods: tl.tensor,
    variables: tl.tensor,
    weights: tl.tensor,
    sizes: AnyAddress,
    steps: tl.tensor,
    end_floor: tl.float32,
    SLOTS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """One program takes one row. The slot after the last holds the floor."""
    row, slot = tl.program_id(0).to(tl.int64) + tl.zeros([1, 1], tl.int64), tl.arange(0, BLOCK)[None, :]
    frames, positions, blank_step, _, is_plain = _row(sizes, steps, row, slot, SLOTS)
    can_finish = (blank_step > 0) & (blank_step <= frames)
    last = tl.load(sizes + 3 * row + 2) + (frames - blank_step + 1) * positions - 1
    endings = tl.load(variables + last, can_finish, _NEVER) + tl.load(weights + last * 2 * SLOTS + slot, can_finish, 0)
    endings = tl.where(slot == SLOTS, tl.where(is_plain, _NEVER, end_floor), endings)
    tl.store(log_likelihoods + row, tl.where(frames > 0, _log_sum_exp(endings), 0))


@kernel
def _differentiate(
    gradients: tl.tensor,
    visits: tl.tensor,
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
    TIMED: tl.constexpr,
    SLOTS: tl.constexpr,
    CELLS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    own = (tl.program_id(0).to(tl.int64) * CELLS + tl.arange(0, CELLS))[:, None]
    cell, slot = tl.minimum(own, count - 1), tl.arange(0, BLOCK)[None, :]
    row, frame, position = tl.load(rows + cell), tl.load(cell_frames + cell), tl.load(cell_positions + cell)
    frames, positions, blank_step, label_step, is_plain = _row(sizes, steps, row, slot, SLOTS)
    likelihood = tl.load(log_likelihoods + row)
    before, onward = tl.load(variables + cell) - likelihood, variables + count + cell
    is_slot = (slot < SLOTS) & (likelihood - likelihood == 0)  # none in a row whose loss is not finite

    stays_inside = is_slot & (blank_step > 0) & (frame + blank_step < frames)
    is_arc = stays_inside | (is_slot & (frame + blank_step == frames) & (position == positions - 1))
    path = tl.load(weights + cell * 2 * SLOTS + slot, is_arc, 0) + tl.load(
        onward + blank_step * positions, stays_inside, 0
    )
    blank_chances = tl.where(is_arc, tl.exp(before + path), 0)
    is_arc = is_slot & (frame + label_step < frames) & (position + 1 < positions)
    path = tl.load(weights + (cell * 2 + 1) * SLOTS + slot, is_arc, 0) + tl.load(
        onward + label_step * positions + 1, is_arc, 0
    )
    label_chances = tl.where(is_arc, tl.exp(before + path), 0)

    took_blank, took_label = tl.sum(blank_chances, 1)[:, None], tl.sum(label_chances, 1)[:, None]
    took_label += took_label * fastemit
    visited, gradient = took_blank + took_label, gradients + cell * (_DURATIONS + TIMED)
    blank, label, others, timings = _scores(summaries, cell, slot, TIMED)
    tl.store(visits + cell, tl.where(visited > 0, visited, 0), own < count)
    tl.store(gradient + _BLANK, tl.where(visited > 0, tl.exp(blank) * visited - took_blank, 0), own < count)
    tl.store(gradient + _NEXT_LABEL, tl.where(visited > 0, tl.exp(label) * visited - took_label, 0), own < count)
    tl.store(gradient + _OTHERS, tl.where(visited > 0, tl.exp(others) * visited, 0), own < count)
    lasted = tl.where(is_plain, 0, blank_chances + label_chances)
    for_timings = tl.where(visited > 0, tl.exp(timings) * tl.sum(lasted, 1)[:, None] - lasted, 0)
    tl.store(gradient + _DURATIONS + slot, for_timings, (own < count) & (slot < TIMED))


class FusedLattice:
    """It takes the arguments of `Kernels.lattice`."""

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
        self._constants = {"TIMED": len(settings.durations), "SLOTS": slots, "CELLS": cells, "BLOCK": block}
        shapes = (count, 2, slots), (2, count), (2, count), (rows,)
        weights, seeds, variables, likelihoods = (summaries.new_empty(each, dtype=torch.float64) for each in shapes)

        numbers = float(settings.sigma), *floors[:3]
        launch(_weigh_arcs, self._programs, (weights, seeds), *self._cells, *numbers, **self._constants)
        constants = {"POSITIONS": max(1, min(128, _ARC_BLOCK // (2 * block))), "ARCS": 2 * block, "num_warps": 8}
        launch(_walk, 2 * rows, (variables,), seeds, weights, steps, grid.sizes, count, slots, **constants)
        constants = {"SLOTS": slots, "BLOCK": triton.next_power_of_2(slots + 1), "num_warps": 1}
        launch(_sum_endings, rows, (likelihoods,), variables, weights, grid.sizes, steps, floors[3], **constants)
        self.log_likelihoods, self._walked = likelihoods, (weights, variables, likelihoods)

    def gradients(self) -> tuple[Tensor, Tensor]:
        summaries = self._cells[0]
        outputs = torch.empty_like(summaries, dtype=torch.float64), self.log_likelihoods.new_empty(len(summaries))
        launch(_differentiate, self._programs, outputs, *self._cells, *self._walked, self._fastemit, **self._constants)
        return outputs
