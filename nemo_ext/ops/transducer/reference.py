"""The transducer's kernels in plain torch: their definition, and the fallback. Matrix products run between them."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from nemo_ext.ops.dropout import keep_mask
from nemo_ext.ops.transducer.grid import DROPOUT_KEY, FRAME, LABEL, POSITION, Coordinates, Grid
from nemo_ext.ops.transducer.settings import RELU, SIGMOID, TANH, HiddenLayer, LossSettings

# A cell's summary is all that the lattice needs of its logits: blank's, its label's, and the log-sum-exp of the other
# tokens'. TDT's duration logits follow.
BLANK, NEXT_LABEL, OTHERS, DURATIONS = range(4)

_ACTIVATIONS = {RELU: torch.relu_, SIGMOID: torch.sigmoid_, TANH: torch.tanh_}


class Alignments(Protocol):
    """The sum over each row's alignments, in float64."""

    log_likelihoods: Tensor

    def gradients(self) -> tuple[Tensor, Tensor]:
        """The gradient of each row's loss for its summaries, and each cell's occupancy.

        Occupancy is the probability that an alignment passes through the cell. Both results are zero in a row whose
        loss is not finite.
        """


class Kernels(Protocol):
    """`cells` is a slice of `Grid.cells`. The first `classes` columns of `logits` are the tokens' and blank's."""

    def hidden_forward(
        self, hidden: Tensor, encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer
    ) -> None:
        """Write `hidden`, which is each cell's input to the output layer."""

    def summarize(self, summaries: Tensor, logits: Tensor, cells: Tensor, classes: int, blank: int) -> None:
        """Write the first three columns of `summaries`. It may overwrite the tokens' logits."""

    def lattice(
        self,
        summaries: Tensor,
        grid: Grid,
        coordinates: Coordinates,
        settings: LossSettings,
        ignores_durations: Sequence[bool],
    ) -> Alignments:
        """`summaries` is `[cells, 3 + durations]`. `ignores_durations` says which rows take RNN-T's arcs."""

    def summarize_backward(
        self, logits: Tensor, gradients: Tensor, others: Tensor, cells: Tensor, classes: int, blank: int
    ) -> None:
        """Overwrite the tokens' logits with their gradients, given the summaries' gradients and column `OTHERS`."""

    def hidden_backward(
        self,
        sums: tuple[Tensor, Tensor],
        grad_hidden: Tensor,
        encoded: Tensor,
        predicted: Tensor,
        cells: Tensor,
        layer: HiddenLayer,
    ) -> None:
        """Backpropagate `grad_hidden` through the layer, and add it to the `sums` for `encoded` and for `predicted`."""


def hidden_forward(hidden: Tensor, encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer) -> None:
    hidden.copy_(_drop(_activated(encoded, predicted, cells, layer), cells, layer))


def summarize(summaries: Tensor, logits: Tensor, cells: Tensor, classes: int, blank: int) -> None:
    tokens, label = logits[:, :classes].to(summaries.dtype), cells[:, LABEL, None]
    summaries[:, BLANK] = tokens[:, blank]
    tokens[:, blank] = -math.inf
    summaries[:, NEXT_LABEL] = tokens.gather(1, label)[:, 0]
    summaries[:, OTHERS] = tokens.scatter_(1, label, -math.inf).logsumexp(1)


def alpha_beta(weights: Tensor, steps: Tensor, initial: Tensor, grid: Grid) -> Tensor:
    """The forward and backward variables α and β, `[2, cells]`, as float64 logarithms. It goes diagonal by diagonal.

    Args:
        weights: of the arcs that leave each cell, `[cells, 2, slots]`; blank's, then the label's.
        steps: the frames that each arc advances, `[batch, 2, slots]`. A blank that advances none is no arc.
        initial: what each variable holds before any arc is added, `[2, cells]`.
    """
    frames, positions, first = (column[:, None, None, None] for column in grid.sizes.unbind(1))
    position = torch.arange(max(grid.positions), device=weights.device)[:, None, None]
    emitted, slot = (torch.arange(size, device=weights.device) for size in weights.shape[1:])
    emitted, steps, spare = emitted[:, None], steps[:, None], len(weights)
    variables = torch.nn.functional.pad(initial, (0, 1), value=-math.inf)  # places outside a row use the spare cell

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


def summarize_backward(
    logits: Tensor, gradients: Tensor, others: Tensor, cells: Tensor, classes: int, blank: int
) -> None:
    tokens = (logits[:, :classes] - others[:, None]).exp_().mul_(gradients[:, OTHERS, None])
    tokens.scatter_(1, cells[:, LABEL, None], gradients[:, NEXT_LABEL, None])
    tokens[:, blank] = gradients[:, BLANK]
    logits[:, :classes] = tokens


def hidden_backward(
    sums: tuple[Tensor, Tensor],
    grad_hidden: Tensor,
    encoded: Tensor,
    predicted: Tensor,
    cells: Tensor,
    layer: HiddenLayer,
) -> None:
    output = _activated(encoded, predicted, cells, layer)
    if layer.activation == RELU:
        gradient = grad_hidden.to(output.dtype).where(output > 0, 0)
    else:
        gradient = grad_hidden * (output * (1 - output) if layer.activation == SIGMOID else 1 - output * output)
    gradient = _drop(gradient, cells, layer)
    sums[0].index_add_(0, cells[:, FRAME], gradient)
    sums[1].index_add_(0, cells[:, POSITION], gradient)


def _activated(encoded: Tensor, predicted: Tensor, cells: Tensor, layer: HiddenLayer) -> Tensor:
    wide = torch.promote_types(encoded.dtype, torch.float32)
    return _ACTIVATIONS[layer.activation](encoded[cells[:, FRAME]].to(wide).add_(predicted[cells[:, POSITION]]))


def _drop(values: Tensor, cells: Tensor, layer: HiddenLayer) -> Tensor:
    if not layer.dropout:
        return values
    survives = keep_mask(cells[:, DROPOUT_KEY], torch.arange(values.shape[1], device=values.device), layer.threshold)
    return values.mul_(survives).mul_(layer.keep_scale)


def arc_steps(settings: LossSettings, ignores_durations: Sequence[bool], device: torch.device) -> Tensor:
    """The frames that each arc advances, `[batch, 2, slots]`. Only in RNN-T do blank's and the label's differ."""
    slots = len(settings.durations) or 1
    rnnt, tdt = [[1] * slots, [0] * slots], [list(settings.durations)] * 2
    steps = [rnnt if is_rnnt else tdt for is_rnnt in ignores_durations]
    return torch.tensor(steps, device="cpu").to(device, non_blocking=True)


class Lattice:
    """`Alignments` in plain torch.

    Arcs are `[cells, 2, slots]`: blank or the label, and a slot for each duration. RNN-T has one slot.

    Args:
        alpha_beta: a backend's version of the function above. The other arguments are those of `Kernels.lattice`.
    """

    def __init__(
        self,
        alpha_beta: Callable[[Tensor, Tensor, Tensor, Grid], Tensor],
        summaries: Tensor,
        grid: Grid,
        coordinates: Coordinates,
        settings: LossSettings,
        ignores_durations: Sequence[bool],
    ) -> None:
        self.grid, self.settings = grid, settings
        self.row, self.frame, self.position = coordinates[:3]
        self.token_scores = summaries[:, :DURATIONS].double().log_softmax(1)
        self.duration_scores = summaries[:, DURATIONS:].double().log_softmax(1)
        self.steps = arc_steps(settings, ignores_durations, summaries.device)
        self.is_rnnt = self.steps[:, 0, 0] != self.steps[:, 1, 0]
        self.weights = self._weights(self.steps.shape[2])
        self.stays_inside, self.finishes, self.destination = self._destinations()
        exits = self.weights.where(self.finishes, -math.inf).logsumexp((1, 2))
        self.alpha, self.beta = alpha_beta(self.weights, self.steps, torch.stack([self._entries(), exits]), grid)
        self.log_likelihoods = self._log_likelihoods()

    def gradients(self) -> tuple[Tensor, Tensor]:
        beta = self.beta[self.destination].where(self.stays_inside, 0)
        alpha = (self.alpha - self.log_likelihoods[self.row])[:, None, None]
        is_arc = (self.stays_inside | self.finishes) & self.log_likelihoods.isfinite()[self.row, None, None]
        posteriors = (alpha + self.weights + beta).exp().where(is_arc, 0)

        taken = torch.nn.functional.pad(posteriors.sum(2), (0, 1))
        taken[:, NEXT_LABEL] *= 1 + self.settings.fastemit
        occupancy = taken.sum(1, keepdim=True)
        gradients = self.token_scores.exp() * occupancy - taken
        if self.settings.durations:
            duration_posteriors = posteriors.sum(1).where(~self.is_rnnt[self.row, None], 0)
            gradients = torch.cat(
                [
                    gradients,
                    self.duration_scores.exp() * duration_posteriors.sum(1, keepdim=True) - duration_posteriors,
                ],
                1,
            )
        return gradients.where(occupancy > 0, 0), occupancy[:, 0].nan_to_num(0)

    def _weights(self, slots: int) -> Tensor:
        tokens = self.token_scores[:, :OTHERS, None]
        if not self.settings.durations:
            return tokens.contiguous()
        first_slot_only = torch.nn.functional.pad(tokens.new_zeros(1), (0, slots - 1), value=-math.inf)
        duration_score = first_slot_only.where(self.is_rnnt[self.row, None], self.duration_scores - self.settings.sigma)
        return tokens + duration_score[:, None]

    def _destinations(self) -> tuple[Tensor, Tensor, Tensor]:
        """Which arcs lead to another cell, which end the alignment, and the cell that the former reach."""
        frames, positions, first = self.grid.sizes[self.row, :, None, None].unbind(1)
        emitted = torch.arange(2, device=self.row.device)[:, None]
        steps = self.steps[self.row]
        frame, position = self.frame[:, None, None] + steps, self.position[:, None, None] + emitted
        stays_inside = (frame < frames) & (position < positions) & (steps + emitted > 0)
        finishes = (frame == frames) & (position == positions - 1) & (emitted == 0)
        return stays_inside, finishes, (first + frame * positions + position).where(stays_inside, 0)

    def _entries(self) -> Tensor:
        floors = self.settings.floors
        entries = torch.full_like(self.row, floors.inside, dtype=torch.float64)
        entries.masked_fill_(self.frame == 0, floors.first_frame)
        entries.masked_fill_(self.position == 0, floors.first_position)
        entries.masked_fill_(self.is_rnnt[self.row], -math.inf)
        return entries.masked_fill_(self.frame + self.position == 0, 0)

    def _log_likelihoods(self) -> Tensor:
        frames, positions, first = self.grid.sizes[:, :, None].unbind(1)
        blank_steps = self.steps[:, 0]
        can_finish = (blank_steps > 0) & (blank_steps <= frames)
        last = (first + (frames - blank_steps + 1) * positions - 1).where(can_finish, 0)
        endings = (self.alpha[last] + self.weights[:, 0].gather(0, last)).where(can_finish, -math.inf).logsumexp(1)
        floor = torch.full_like(endings, self.settings.floors.end).masked_fill_(self.is_rnnt, -math.inf)
        return torch.logaddexp(endings, floor).where(frames[:, 0] > 0, 0)


lattice = functools.partial(Lattice, alpha_beta)
