"""Putting turns, text and masks on the decoder's grid of steps. Tensors in, tensors out."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_ext.tts.batches import USER_TURN_LENGTHS, USER_TURN_PLACES, USER_TURNS, Batch


def at_steps(channel: Tensor, steps: Tensor) -> Tensor:
    """Each row's values at its own `steps`, and zero at steps that lie outside the channel.

    Args:
        channel: `[batch, length, ...]`.
        steps: `[batch, count]`.
    """
    rows = torch.arange(len(channel), device=channel.device)[:, None]
    outside = (steps < 0) | (steps >= channel.shape[1])
    values = channel[rows, steps.clamp(0, channel.shape[1] - 1)]
    return values.masked_fill(outside.reshape(*outside.shape, *[1] * (channel.dim() - 2)), 0)


def delayed(channel: Tensor, delay: Tensor, length: int) -> Tensor:
    """`channel`, `[batch, steps, ...]`, with each row shifted right by its `delay`, then padded or cut to `length`."""
    return at_steps(channel, torch.arange(length, device=channel.device) - delay[:, None])


def place_turns(
    turns: Tensor, lengths: Tensor, places: Tensor, *, rows: int, samples_per_step: int, steps: int | None = None
) -> Tensor:
    """Lay each turn on the steps that it covers wholly: from ceil(start / step) to floor(end / step).

    Args:
        turns: embedded, `[turns, steps, embedding]`.
        lengths: valid steps of each turn, `[turns]`.
        places: row, start sample and end sample, `[turns, 3]`. A negative row marks a placeholder.
        steps: the result's length. By default that of the latest turn, which costs a host sync.

    Returns:
        `[rows, steps, embedding]`, zero where the user is not speaking.
    """
    row, start, end = places.long().unbind(dim=1)
    first = (start + samples_per_step - 1) // samples_per_step
    count = torch.minimum(end // samples_per_step - first, lengths)
    if steps is None:
        steps = max(int((first + count).max()), 1)
    step = first[:, None] + torch.arange(turns.shape[1], device=turns.device)
    is_placed = within(count, turns.shape[1]) & (row >= 0)[:, None] & (step < steps)
    # The rest go to one more step, which is then dropped: selecting them instead would sync.
    where = row.clamp(min=0)[:, None].expand_as(step), step.masked_fill(~is_placed, steps)
    return turns.new_zeros(rows, steps + 1, turns.shape[2]).index_put(where, turns, accumulate=True)[:, :steps]


def silenced(codes: Tensor, agent_mask: Tensor, silence: Tensor, factor: int) -> Tensor:
    """`codes`, `[batch, codebooks, frames]`, with `silence` between the agent's turns. A step is `factor` frames."""
    waiting = (~agent_mask.bool()).repeat_interleave(factor, dim=1)
    waiting = pad(waiting, (0, codes.shape[2] - waiting.shape[1]))
    return torch.where(waiting[:, None], silence.to(codes.device, codes.dtype, non_blocking=True), codes)


def turn_ends(agent_mask: Tensor, target_lengths: Tensor, length: int) -> Tensor:
    """The step after each of the agent's turns, whose target is an EOS. A row's last target holds stock's already.

    Args:
        agent_mask: `[batch, steps]`.
        target_lengths: valid targets of each row, the final EOS included, `[batch]`.

    Returns:
        `[batch, length]`, boolean.
    """
    speaking = pad(agent_mask.bool(), (0, length - agent_mask.shape[1]))
    return pad(speaking, (1, -1)) & ~speaking & within(target_lengths - 1, length)


def supervised_steps(agent_mask: Tensor, target_lengths: Tensor, length: int) -> Tensor:
    """The targets that `mask_user_on_loss` keeps: the agent's steps, `turn_ends`, and the last two of each row."""
    speaking = pad(agent_mask.bool(), (0, length - agent_mask.shape[1]))
    remaining = target_lengths[:, None] - torch.arange(length, device=target_lengths.device)
    return (speaking | turn_ends(agent_mask, target_lengths, length) | (remaining <= 2)) & (remaining > 0)


def uncropped_steps(agent_mask: Tensor, cropped: Tensor, target_lengths: Tensor, length: int) -> Tensor:
    """The targets that are still valid after a crop, `[batch, length]`.

    A turn that began before its row has text that is never spoken, and one that outlasts its row does not end at the
    row's EOS. Each row keeps one target at least, so that no loss is a mean of nothing.

    Args:
        cropped: `[batch, 2]`, whether each row starts, and whether it ends, in the middle of a turn.
    """
    at_start, at_end = cropped.long().unbind(dim=1)
    end = (target_lengths - at_end).clamp(min=1)
    opening_turn = agent_mask.long().cumprod(dim=1).sum(dim=1) + 1  # With its EOS.
    start = torch.minimum(opening_turn * at_start, end - 1)
    return within(end, length) & ~within(start, length)


def after_user_turn(batch: Batch, turn: Tensor, steps: int, *, pad_id: int) -> dict[str, Any]:
    """A one-row `batch` as the reply to `turn`, `[1, samples]`, which takes the first `steps` steps."""
    device = batch["text"].device
    return {
        **batch,
        "text": pad(batch["text"], (steps, 0), value=pad_id),
        "text_lens": batch["text_lens"] + steps,
        "agent_mask": torch.arange(steps + 1, device=device)[None] == steps,  # The reply starts after the turn.
        USER_TURNS: turn.to(device),
        USER_TURN_LENGTHS: torch.tensor([turn.shape[1]], device=device),
        USER_TURN_PLACES: torch.tensor([[0, 0, turn.shape[1]]], device=device),
    }


def within(lengths: Tensor, width: int) -> Tensor:
    """`[batch, width]`, true before each row's length."""
    return torch.arange(width, device=lengths.device) < lengths[:, None]


def joined(parts: Sequence[tuple[Tensor, Tensor]], *, trim: bool = True) -> tuple[Tensor, Tensor]:
    """The valid steps of each (`[batch, steps, embedding]`, lengths) end to end, in the first one's dtype.

    With `trim` the result is as wide as its longest row, which costs a host sync. Otherwise it is as wide as all parts.
    """
    total = torch.stack([lengths for _, lengths in parts]).sum(dim=0)
    steps = torch.arange(int(total.max()) if trim else sum(part.shape[1] for part, _ in parts), device=total.device)
    source, end = steps, torch.zeros_like(total)
    for part, lengths in parts:
        end = end + lengths
        source = source + (steps >= end[:, None]) * (part.shape[1] - lengths[:, None])  # Skip this part's padding.
    return at_steps(torch.cat([part.to(parts[0][0].dtype) for part, _ in parts], dim=1), source), total


def stacked(codes: Tensor, lengths: Tensor, factor: int, *, fill: int) -> tuple[Tensor, Tensor]:
    """`[batch, codebooks, frames]` as `[batch, codebooks * factor, steps]`, with `fill` completing the last step."""
    whole = pad(codes, (0, -codes.shape[2] % factor), value=fill)
    return whole.unflatten(2, (-1, factor)).transpose(2, 3).flatten(1, 2), (lengths + factor - 1) // factor


def bracketed_steps(codes: Tensor, lengths: Tensor, bos_id: int, eos_id: int, factor: int) -> tuple[Tensor, Tensor]:
    """`stacked`, after a whole step of BOS and with an EOS after each row's last frame."""
    codes = pad(codes, (0, 1))
    codes = codes.masked_fill(torch.arange(codes.shape[2], device=codes.device) == lengths[:, None, None], eos_id)
    return stacked(pad(codes, (factor, 0), value=bos_id), lengths + factor + 1, factor, fill=eos_id)
