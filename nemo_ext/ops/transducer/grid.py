"""The real cells of a batch: one for each frame and each position in the transcript, in rows laid end to end."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from nemo_ext.errors import InputError

# The columns of a table of cells.
FRAME, POSITION, LABEL, DROPOUT_KEY = range(4)


@dataclass(frozen=True)
class Grid:
    """Row `b` has `frames[b] × positions[b]` cells, frame by frame. A row has one position more than it has tokens.

    Attributes:
        sizes: each row's frames, positions and first cell, `[batch, 3]`, on the device.
        labels: the token that follows each position, or blank after the last, `[sum(positions)]`.
    """

    frames: list[int]
    positions: list[int]
    sizes: Tensor
    labels: Tensor
    classes: int
    blank: int

    @classmethod
    def read(cls, frames: Tensor, targets: Tensor, target_lengths: Tensor, *, classes: int, blank: int) -> Self:
        """Check the lengths and the tokens, in one host sync. `classes` counts the tokens and blank."""
        if targets.dim() != 2 or not frames.shape == target_lengths.shape == targets.shape[:1]:
            shapes = ", ".join(str(tuple(each.shape)) for each in (targets, frames, target_lengths))
            raise InputError(f"transcripts must be [batch, tokens] and both lengths [batch]; got {shapes}.")
        if not 0 <= blank < classes:
            raise InputError(f"blank={blank} is not among the joint's {classes} classes.")
        device, width = frames.device, targets.shape[1]
        frames, target_lengths = frames.long(), target_lengths.to(device).long()
        is_token = torch.arange(width + 1, device=device) < target_lengths[:, None]
        labels = torch.nn.functional.pad(targets.to(device).long(), (0, 1)).where(is_token, blank)
        is_foreign = is_token & ((labels < 0) | (labels >= classes) | (labels == blank))
        host_frames, tokens, foreign = torch.stack([frames, target_lengths, is_foreign.sum(1)]).tolist()
        if min(host_frames + tokens, default=0) < 0 or max(tokens, default=0) > width:
            raise InputError(
                f"lengths must be from 0 to the padded size; got {host_frames} frames and {tokens} of {width} tokens."
            )
        if any(foreign):
            row, place = is_foreign.nonzero()[0].tolist()
            raise InputError(
                f"token {place} of transcript {row} is {labels[row, place]}, outside the vocabulary of "
                f"{classes - 1} tokens (blank is {blank}); use the tokenizer that the model was built with."
            )
        positions, cell_counts = [count + 1 for count in tokens], frames * (target_lengths + 1)
        sizes = torch.stack([frames, target_lengths + 1, _starts(cell_counts)], dim=1)
        return cls(host_frames, positions, sizes, _pack(labels, sizes[:, 1], positions, "transcript"), classes, blank)

    @property
    def cell_count(self) -> int:
        return sum(frames * positions for frames, positions in zip(self.frames, self.positions, strict=True))

    def pack_frames(self, padded: Tensor) -> Tensor:
        """`[batch, frames, width]` without its padding, as `[sum(frames), width]`."""
        return _pack(padded, self.sizes[:, 0], self.frames, "encoder output")

    def pack_positions(self, padded: Tensor) -> Tensor:
        """`[batch, positions, width]` without its padding, as `[sum(positions), width]`."""
        return _pack(padded, self.sizes[:, 1], self.positions, "decoder output")

    def coordinates(self) -> tuple[Tensor, Tensor, Tensor]:
        """Each cell's row, and its frame and position in that row."""
        frames, positions, _ = self.sizes.unbind(1)
        row, place = _enumerate(frames * positions, self.cell_count)
        return row, place // positions[row], place % positions[row]

    def cells(self, coordinates: tuple[Tensor, Tensor, Tensor], *, draws_dropout: bool) -> Tensor:
        """A table, `[cells, 4]`: the packed frame and position, the label, and 32 bits that decide the dropout mask."""
        row, frame, position = coordinates
        frame, position = frame + _starts(self.sizes[:, 0])[row], position + _starts(self.sizes[:, 1])[row]
        keys = torch.randint_like(row, 2**32) if draws_dropout else torch.zeros_like(row)
        return torch.stack([frame, position, self.labels[position], keys], dim=1)


def _starts(counts: Tensor) -> Tensor:
    return counts.cumsum(0) - counts


def _enumerate(counts: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """For `counts[b]` items in each row `b`: every item's row, and its place in it."""
    row = torch.repeat_interleave(counts, output_size=total)
    return row, torch.arange(total, device=counts.device) - _starts(counts)[row]


def _pack(padded: Tensor, lengths: Tensor, host_lengths: list[int], name: str) -> Tensor:
    if len(padded) != len(host_lengths) or max(host_lengths, default=0) > padded.shape[1]:
        raise InputError(f"the {name} of shape {tuple(padded.shape)} cannot hold rows of lengths {host_lengths}.")
    row, place = _enumerate(lengths, sum(host_lengths))
    return padded.flatten(0, 1).index_select(0, row * padded.shape[1] + place)
