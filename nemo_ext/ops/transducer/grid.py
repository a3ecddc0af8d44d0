"""The real cells of a batch: one for each frame and each position in the transcript, in rows laid end to end."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from nemo_ext.errors import InputError
from nemo_ext.ops.packed.layout import starts_of, upload

# The columns of a table of cells.
FRAME, POSITION, LABEL, DROPOUT_KEY = range(4)


class Coordinates(NamedTuple):
    """Each cell's row, its frame and position in that row, and the same two among the packed ones."""

    row: Tensor
    frame: Tensor
    position: Tensor
    packed_frame: Tensor
    packed_position: Tensor


@dataclass(frozen=True)
class Grid:
    """Row `b` has `frames[b] × positions[b]` cells, frame by frame. A row has one position more than it has tokens.

    Attributes:
        sizes: each row's frames, positions and first cell, `[batch, 3]`, on the device.
        frame_places: each packed frame's row, place in it, first cell, first packed position and count of cells.
        position_places: each packed position's row, and place in it.
        labels: the token that follows each position, or blank after the last, `[sum(positions)]`.
    """

    frames: list[int]
    positions: list[int]
    sizes: Tensor
    frame_places: Tensor
    position_places: Tensor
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
        is_invalid = is_token & ((labels < 0) | (labels >= classes) | (labels == blank))
        host_frames, tokens, invalid = torch.stack([frames, target_lengths, is_invalid.sum(1)]).tolist()
        if min(host_frames + tokens, default=0) < 0 or max(tokens, default=0) > width:
            raise InputError(
                f"lengths must be from 0 to the padded size; got {host_frames} frames and {tokens} of {width} tokens."
            )
        if any(invalid):
            row, place = is_invalid.nonzero()[0].tolist()
            raise InputError(
                f"token {place} of transcript {row} is {labels[row, place]}, outside the vocabulary of "
                f"{classes - 1} tokens (blank is {blank}); use the tokenizer that the model was built with."
            )
        positions = [count + 1 for count in tokens]
        sizes, frame_places, position_places = _upload(_tables(np.array(host_frames), np.array(positions)), device)
        labels = _pack(labels, position_places, positions, "transcript")
        return cls(host_frames, positions, sizes, frame_places, position_places, labels, classes, blank)

    @property
    def cell_count(self) -> int:
        return sum(frames * positions for frames, positions in zip(self.frames, self.positions, strict=True))

    def pack_frames(self, padded: Tensor) -> Tensor:
        """`[batch, frames, width]` without its padding, as `[sum(frames), width]`."""
        return _pack(padded, self.frame_places, self.frames, "encoder output")

    def pack_positions(self, padded: Tensor) -> Tensor:
        """`[batch, positions, width]` without its padding, as `[sum(positions), width]`."""
        return _pack(padded, self.position_places, self.positions, "decoder output")

    def coordinates(self) -> Coordinates:
        packed_frame = torch.repeat_interleave(self.frame_places[4], output_size=self.cell_count)
        row, frame, first_cell, first_position = self.frame_places[:4].index_select(1, packed_frame)
        position = torch.arange(len(row), device=row.device) - first_cell
        return Coordinates(row, frame, position, packed_frame, first_position + position)

    def cells(self, coordinates: Coordinates, *, draws_dropout: bool) -> Tensor:
        """A table, `[cells, 4]`: the packed frame and position, the label, and 32 bits that decide the dropout mask."""
        frame, position = coordinates.packed_frame, coordinates.packed_position
        keys = torch.randint_like(frame, 2**32) if draws_dropout else torch.zeros_like(frame)
        return torch.stack([frame, position, self.labels[position], keys], dim=1)


def _tables(frames: np.ndarray, positions: np.ndarray) -> list[np.ndarray]:
    """`sizes`, `frame_places` and `position_places`. Numpy takes less host time than launches would."""
    frames, positions = frames.astype(np.int64), positions.astype(np.int64)  # An empty batch gives floats.
    row, frame = _enumerate(frames)
    frame_places = np.stack([row, frame, starts_of(positions[row]), starts_of(positions)[row], positions[row]])
    return [
        np.stack([frames, positions, starts_of(frames * positions)], 1),
        frame_places,
        np.stack(_enumerate(positions)),
    ]


def _upload(tables: list[np.ndarray], device: torch.device) -> list[Tensor]:
    parts = upload([table.ravel() for table in tables], device)
    return [part.view(table.shape) for part, table in zip(parts, tables, strict=True)]


def _enumerate(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For `counts[b]` items in each row `b`: every item's row, and its place in it."""
    row = np.arange(len(counts)).repeat(counts)
    return row, np.arange(len(row)) - starts_of(counts)[row]


def _pack(padded: Tensor, places: Tensor, lengths: list[int], name: str) -> Tensor:
    if len(padded) != len(lengths) or max(lengths, default=0) > padded.shape[1]:
        raise InputError(f"the {name} of shape {tuple(padded.shape)} cannot hold rows of lengths {lengths}.")
    return padded.flatten(0, 1).index_select(0, places[1].add(places[0], alpha=padded.shape[1]))
