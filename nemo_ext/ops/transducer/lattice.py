"""The sum over alignments and its gradient, from the cells' summaries, in float64."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from nemo_ext.ops.transducer.grid import Coordinates, Grid
from nemo_ext.ops.transducer.kernels import DURATIONS, NEXT_LABEL, OTHERS
from nemo_ext.ops.transducer.settings import LossSettings


def arc_steps(settings: LossSettings, ignores_durations: Sequence[bool], device: torch.device) -> Tensor:
    """The frames that each arc advances, `[batch, 2, slots]`. Only in RNN-T do blank's and the label's differ."""
    slots = len(settings.durations) or 1
    plain, timed = [[1] * slots, [0] * slots], [list(settings.durations)] * 2
    steps = [plain if is_plain else timed for is_plain in ignores_durations]
    return torch.tensor(steps, device="cpu").to(device, non_blocking=True)


class Lattice:
    """Arcs are `[cells, 2, slots]`: blank or the label, and a slot for each duration. RNN-T has one slot.

    Args:
        walk: gives the forward and backward variables, as `reference.walk` does. The rest are `Kernels.lattice`'s.
    """

    def __init__(
        self,
        walk: Callable[[Tensor, Tensor, Tensor, Grid], Tensor],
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
        self.is_plain = self.steps[:, 0, 0] != self.steps[:, 1, 0]
        self.weights = self._weights(self.steps.shape[2])
        self.stays_inside, self.finishes, self.destination = self._destinations()
        exits = self.weights.where(self.finishes, -math.inf).logsumexp((1, 2))
        self.forward, self.backward = walk(self.weights, self.steps, torch.stack([self._entries(), exits]), grid)
        self.log_likelihoods = self._log_likelihoods()

    def gradients(self) -> tuple[Tensor, Tensor]:
        onward = self.backward[self.destination].where(self.stays_inside, 0)
        before = (self.forward - self.log_likelihoods[self.row])[:, None, None]
        is_arc = (self.stays_inside | self.finishes) & self.log_likelihoods.isfinite()[self.row, None, None]
        chances = (before + self.weights + onward).exp().where(is_arc, 0)

        taken = torch.nn.functional.pad(chances.sum(2), (0, 1))
        taken[:, NEXT_LABEL] *= 1 + self.settings.fastemit
        visits = taken.sum(1, keepdim=True)
        gradients = self.token_scores.exp() * visits - taken
        if self.settings.durations:
            lasted = chances.sum(1).where(~self.is_plain[self.row, None], 0)
            gradients = torch.cat([gradients, self.duration_scores.exp() * lasted.sum(1, keepdim=True) - lasted], 1)
        return gradients.where(visits > 0, 0), visits[:, 0].nan_to_num(0)

    def _weights(self, slots: int) -> Tensor:
        tokens = self.token_scores[:, :OTHERS, None]
        if not self.settings.durations:
            return tokens.contiguous()
        first_slot_only = torch.nn.functional.pad(tokens.new_zeros(1), (0, slots - 1), value=-math.inf)
        timing = first_slot_only.where(self.is_plain[self.row, None], self.duration_scores - self.settings.sigma)
        return tokens + timing[:, None]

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
        entries.masked_fill_(self.is_plain[self.row], -math.inf)
        return entries.masked_fill_(self.frame + self.position == 0, 0)

    def _log_likelihoods(self) -> Tensor:
        frames, positions, first = self.grid.sizes[:, :, None].unbind(1)
        blank_steps = self.steps[:, 0]
        can_finish = (blank_steps > 0) & (blank_steps <= frames)
        last = (first + (frames - blank_steps + 1) * positions - 1).where(can_finish, 0)
        endings = (self.forward[last] + self.weights[:, 0].gather(0, last)).where(can_finish, -math.inf).logsumexp(1)
        floor = torch.full_like(endings, self.settings.floors.end).masked_fill_(self.is_plain, -math.inf)
        return torch.logaddexp(endings, floor).where(frames[:, 0] > 0, 0)
