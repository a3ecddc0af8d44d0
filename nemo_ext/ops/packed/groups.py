"""Attention's layout: rows of similar length, padded to the longest of their group."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.packed.layout import starts_of, to_device

_WORTH_A_SECOND_GROUP = 0.75  # of the attention scores of one group


class Group(NamedTuple):
    """`[heads, rows, length]` slots, from `start` on.

    Attributes:
        mask: added to the scores, `[rows, length, length]`; None where every frame sees every other.
    """

    start: int
    heads: int
    rows: int
    length: int
    mask: Tensor | None

    def of(self, slots: Tensor) -> Tensor:
        """This group's part of `[..., slots, head width]`, as `[..., heads * rows, length, head width]`."""
        shape = (self.heads * self.rows, self.length)
        return slots.narrow(-2, self.start, shape[0] * shape[1]).unflatten(-2, shape)


class Grouping(NamedTuple):
    """A slot holds one head of one frame.

    Attributes:
        sources: each slot's index among `[frames * heads]`. A padded slot repeats its row's last frame.
        places: the inverse: the slot of each head of each frame.
    """

    heads: int
    groups: list[Group]
    sources: Tensor
    places: Tensor


@dataclass(frozen=True)
class Rows:
    """The rows that attention works within. Each layout is planned for the first layer that asks for it.

    Attributes:
        hidden: `[longest, longest]`, true where limited context hides a key from a query.
        most_groups: 1 or 2, whatever the batch size; or None for a group for each row.
    """

    lengths: np.ndarray
    heads: int
    hidden: Tensor | None
    most_groups: int | None
    dtype: torch.dtype
    device: torch.device

    @cached_property
    def grouping(self) -> Grouping:
        return _plan_groups(self)

    @cached_property
    def context_mask(self) -> Tensor | None:
        """`hidden` as a term of the scores."""
        return None if self.hidden is None else _as_term(self.hidden, self.dtype)


def _plan_groups(batch: Rows) -> Grouping:
    lengths, heads, most_groups, device = batch.lengths, batch.heads, batch.most_groups, batch.device
    rows = np.flatnonzero(lengths)
    if most_groups is None or not len(rows):
        members = list(rows[:, None])
    else:
        members = [rows] if most_groups == 1 else _short_and_long(rows, lengths)
    starts, groups, start = starts_of(lengths), [], 0
    sources, is_real = [np.zeros(0, np.int64)], [np.zeros(0, bool)]
    for chosen in members:
        sizes = lengths[chosen, None]
        times = np.arange(sizes.max())
        slots = (starts[chosen, None] + np.minimum(times, sizes - 1)) * heads + np.arange(heads)[:, None, None]
        groups.append(Group(start, heads, len(chosen), len(times), _mask(sizes, batch.hidden, batch.dtype, device)))
        sources.append(slots.ravel())
        is_real.append(np.broadcast_to(times < sizes, slots.shape).ravel())
        start += slots.size
    all_sources, real_slots = np.concatenate(sources), np.flatnonzero(np.concatenate(is_real))
    places = np.empty_like(real_slots)
    places[all_sources[real_slots]] = real_slots
    return Grouping(heads, groups, to_device(all_sources, device), to_device(places, device))


def _short_and_long(rows: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """The split that leaves the fewest scores, if it is worth a second group's launches."""
    rows = rows[np.argsort(lengths[rows], kind="stable")]
    squares, short_rows = lengths[rows] ** 2, np.arange(1, len(rows) + 1)
    scores = short_rows * squares + (len(rows) - short_rows) * squares[-1]
    best = int(scores.argmin())
    return np.split(rows, [best + 1]) if scores[best] < _WORTH_A_SECOND_GROUP * scores[-1] else [rows]


def _mask(sizes: np.ndarray, hidden: Tensor | None, dtype: torch.dtype, device: torch.device) -> Tensor | None:
    length = int(sizes.max())
    unseen = None if hidden is None else hidden[None, :length, :length]
    if sizes.min() < length:
        is_padding = torch.arange(length, device=device) >= to_device(sizes, device)
        # A padded query keeps all its row's keys, since a softmax over none is NaN.
        unseen = is_padding[:, None] if unseen is None else is_padding[:, None] | (unseen & ~is_padding[..., None])
    return None if unseen is None else _as_term(unseen, dtype).expand(len(sizes), length, length)


def _as_term(unseen: Tensor, dtype: torch.dtype) -> Tensor:
    return torch.zeros_like(unseen, dtype=dtype).masked_fill_(unseen, -torch.inf)
