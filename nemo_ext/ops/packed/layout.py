"""Where each frame of a batch is. It is planned on the host and uploaded in one copy, once a pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

UNLIMITED = 2**30
OFFSET_ALIGNMENT = 8  # cuBLAS's fast kernels need rows of a multiple of 16 bytes


class Window(NamedTuple):
    """A query sees the keys of its own chunk, `left` keys before that chunk and `right` keys after it."""

    left: int = UNLIMITED
    right: int = UNLIMITED
    chunk: int = 1


class Strides(NamedTuple):
    """Subsampling's `stages` convolutions, each 3 x 3 with stride 2.

    Attributes:
        padding: before each axis: 2 if they are causal, else 1. After it there is always 1.
        piece_frames: about how many input frames are subsampled at once.
    """

    stages: int
    padding: int = 1
    piece_frames: int = UNLIMITED

    def lengths(self, lengths: np.ndarray, stage: int | None = None) -> np.ndarray:
        """After `stage` convolutions; by default all."""
        for _ in range(self.stages if stage is None else stage):
            lengths = (lengths + self.padding) // 2
        return lengths


class Gaps(NamedTuple):
    """The times between the rows of a `Piece`, as a list and as a flag for each time."""

    times: Tensor
    is_gap: Tensor


class Piece(NamedTuple):
    """Rows end to end for subsampling, with gaps of zeros that stand for padding.

    Attributes:
        sources: each time's index among the `batch * time` input frames.
        gaps: before each convolution.
        places: the times after the last convolution that are real frames.
    """

    sources: Tensor
    gaps: list[Gaps]
    places: Tensor


@dataclass(frozen=True)
class Layout:
    """A batch after subsampling.

    Attributes:
        lengths: of the rows, on the host.
        padded_length: of stock's batch.
        starts: each row's first frame, then the number of frames; flash-attention's `cu_seqlens`.
        rows: each frame's row.
        places: each frame's index among the `batch * padded_length` of stock's batch.
        padding_places: the indices that are left.
        reported_lengths: what stock returns, which follows from the given lengths even where they are out of range.
    """

    lengths: np.ndarray
    padded_length: int
    window: Window
    strides: Strides
    pieces: list[Piece]
    starts: Tensor
    rows: Tensor
    places: Tensor
    padding_places: Tensor
    reported_lengths: Tensor

    @classmethod
    def plan(
        cls, given: np.ndarray, shape: tuple[int, int], strides: Strides, window: Window, device: torch.device
    ) -> "Layout":
        """For `batch, time = shape` input frames, of which the `given` lengths are real."""
        batch, time = shape
        # Stock's masks broadcast, so one length may stand for every row.
        input_lengths = np.broadcast_to(given, batch).clip(0, time)
        lengths, padded_length = strides.lengths(input_lengths), int(strides.lengths(np.array(time)))
        is_real = (np.arange(padded_length) < lengths[:, None]).ravel()
        own = [np.append(0, lengths.cumsum()), np.repeat(np.arange(batch), lengths)]
        own += [np.flatnonzero(is_real), np.flatnonzero(~is_real), strides.lengths(given)]
        planned = [_plan_piece(rows, input_lengths, time, strides) for rows in _split(input_lengths, strides)]
        tables = _upload([table for piece in planned for table in piece] + own, device)
        pieces = [
            Piece(next(tables), [Gaps(next(tables), next(tables)) for _ in range(strides.stages)], next(tables))
            for _ in planned
        ]
        return cls(lengths, padded_length, window, strides, pieces, *tables)

    @cached_property
    def host_starts(self) -> list[int]:
        return [0, *self.lengths.cumsum().tolist()]

    @cached_property
    def frames(self) -> int:
        return self.host_starts[-1]

    @cached_property
    def longest(self) -> int:
        return max(int(self.lengths.max()), 1)

    @cached_property
    def centre(self) -> int:
        """The furthest that a query sees behind itself."""
        return min(self.longest - 1, max(self.window.left + self.window.chunk - 1, 0))

    @cached_property
    def ahead(self) -> int:
        """The furthest that a query sees ahead."""
        return min(self.longest - 1, max(self.window.right + self.window.chunk - 1, 0))

    @cached_property
    def offsets(self) -> int:
        """How many values `key - query` can take, rounded up."""
        return -(-(self.centre + 1 + self.ahead) // OFFSET_ALIGNMENT) * OFFSET_ALIGNMENT

    def tails(self, left: int) -> np.ndarray:
        """For each row, the padded frames that still see its end through a convolution that looks `left` back."""
        return np.minimum(self.padded_length - self.lengths, left)

    def pad(self, x: Tensor) -> Tensor:
        """`[frames, width]` to stock's `[batch, padded_length, width]`, with zeros for padding."""
        batch = len(self.lengths)
        padded = x.new_zeros(batch * self.padded_length, x.shape[1])
        # Unlike `index_copy_`, this keeps no copy of `x` for backward.
        return padded.index_put_((self.places,), x).unflatten(0, (batch, self.padded_length))


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run begins when runs of these lengths lie end to end."""
    return np.cumsum(lengths) - lengths


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each run, joined."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def _split(lengths: np.ndarray, strides: Strides) -> list[np.ndarray]:
    """Groups of rows that each start within one span of `piece_frames`."""
    spans = starts_of(lengths) // max(strides.piece_frames, 1)
    edges = [0, *(np.flatnonzero(np.diff(spans)) + 1), len(lengths)]
    return [np.arange(start, end) for start, end in pairwise(edges)]


def _plan_piece(rows: np.ndarray, input_lengths: np.ndarray, time: int, strides: Strides) -> list[np.ndarray]:
    """The tables of a `Piece`, in the order of its fields."""
    lengths = input_lengths[rows]
    # A spare output frame for each row keeps the next row aligned with every stride, and out of the kernel's reach.
    extents = strides.lengths(lengths) + 1

    def real_times(stage: int) -> np.ndarray:
        return runs(starts_of(extents) << (strides.stages - stage), strides.lengths(lengths, stage))

    sources = np.zeros(extents.sum() << strides.stages, np.int64)
    sources[real_times(0)] = runs(rows * time, lengths)
    tables = [sources]
    for stage in range(strides.stages):
        is_gap = np.ones(len(sources) >> stage, np.int64)
        is_gap[real_times(stage)] = 0
        tables += [np.flatnonzero(is_gap), is_gap]
    return [*tables, real_times(strides.stages)]


def _upload(tables: Sequence[np.ndarray], device: torch.device) -> Iterator[Tensor]:
    joined = torch.from_numpy(np.concatenate(tables, dtype=np.int64))
    if device.type == "cuda":
        joined = joined.pin_memory()  # A copy from pageable memory may wait for the GPU's queue.
    return iter(joined.to(device, non_blocking=True).split([len(table) for table in tables]))
