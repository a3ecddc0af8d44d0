"""Where each frame of a batch is. It is planned on the host and uploaded in one copy, once for each pass."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

Lengths = TypeVar("Lengths", int, np.ndarray)

UNLIMITED = 2**30
_SHORTEST_SEGMENT = 256  # in output frames
_CONTEXT = 2  # Subsampling's receptive field on either side of a frame, in output frames, rounded up.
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

    def lengths(self, lengths: Lengths, stage: int | None = None) -> Lengths:
        """After `stage` convolutions; by default all."""
        for _ in range(self.stages if stage is None else stage):
            lengths = (lengths + self.padding) // 2
        return lengths


class Gaps(NamedTuple):
    """The times between the rows of a `Piece`, as a list and as a flag for each time."""

    times: Tensor
    is_gap: Tensor


class Piece(NamedTuple):
    """Rows, or segments of long ones, end to end for subsampling, with gaps of zeros that stand for padding.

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
        lengths: each row's frames, on the host.
        padded_length: the time axis of stock's padded batch.
        starts: each row's first frame, then the number of frames; flash-attention's `cu_seqlens`.
        rows: each frame's row.
        places: each frame's index among the `batch * padded_length` of stock's batch.
        padding_places: the indices of stock's padded frames.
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
    _bias_frames: dict[int, int] = field(default_factory=dict, init=False)

    @classmethod
    def plan(
        cls, given: np.ndarray, shape: tuple[int, int], strides: Strides, window: Window, device: torch.device
    ) -> "Layout":
        """For `batch, time = shape` input frames, of which the `given` lengths are real."""
        batch, time = shape
        # Stock's masks broadcast, so one length may stand for every row.
        input_lengths = np.broadcast_to(given, batch).clip(0, time)
        lengths, padded_length = strides.lengths(input_lengths), strides.lengths(time)
        is_real = (np.arange(padded_length) < lengths[:, None]).ravel()
        own = [np.append(0, lengths.cumsum()), np.repeat(np.arange(batch), lengths)]
        own += [np.flatnonzero(is_real), np.flatnonzero(~is_real), strides.lengths(given)]
        segments = _segments(input_lengths, time, strides)
        planned = [_plan_piece(group, strides) for group in _split(segments, strides)] if strides.stages else []
        tables = upload([table for piece in planned for table in piece] + own, device)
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
        """For each row, how many padded frames still see its end through a convolution that looks `left` back."""
        return np.minimum(self.padded_length - self.lengths, left)

    def bias_frames(self, left: int) -> int:
        """How many padded frames lie beyond the tails. There the convolution sees only zeros, and gives its bias."""
        if left not in self._bias_frames:
            self._bias_frames[left] = len(self.lengths) * self.padded_length - self.frames - int(self.tails(left).sum())
        return self._bias_frames[left]

    def frames_with_tails(self, left: int) -> int:
        """The frames, and `left` slots for each row's tail."""
        return self.frames + len(self.lengths) * left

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


def _segments(lengths: np.ndarray, time: int, strides: Strides) -> np.ndarray:
    """Cut rows that are longer than a piece. A segment overlaps its neighbours, and drops those frames' outputs.

    Each line has a segment's first input frame among `batch * time`, its length, and the outputs to drop and to keep.
    """
    size, outputs = max(strides.piece_frames >> strides.stages, _SHORTEST_SEGMENT), strides.lengths(lengths)
    counts = np.maximum(-(-outputs // size), 1)
    rows, first_output = np.repeat(np.arange(len(lengths)), counts), runs(np.zeros_like(counts), counts) * size
    dropped, kept = np.minimum(first_output, _CONTEXT), np.minimum(outputs[rows] - first_output, size)
    start = (first_output - dropped) << strides.stages
    length = np.minimum(lengths[rows] - start, (dropped + kept + _CONTEXT) << strides.stages)
    return np.stack([rows * time + start, length, dropped, kept], 1)


def _split(segments: np.ndarray, strides: Strides) -> list[np.ndarray]:
    """Groups of segments that each start within one span of `piece_frames`."""
    spans = starts_of(segments[:, 1]) // max(strides.piece_frames, 1)
    return np.split(segments, np.flatnonzero(np.diff(spans)) + 1)


def _plan_piece(segments: np.ndarray, strides: Strides) -> list[np.ndarray]:
    """The tables of a `Piece`, in the order of its fields."""
    first_sources, lengths, dropped, kept = segments.T
    # A spare output frame for each row keeps the next row aligned with every stride, and out of the kernel's reach.
    extents = strides.lengths(lengths) + 1

    def real_times(stage: int) -> np.ndarray:
        return runs(starts_of(extents) << (strides.stages - stage), strides.lengths(lengths, stage))

    sources = np.zeros(extents.sum() << strides.stages, np.int64)
    sources[real_times(0)] = runs(first_sources, lengths)
    tables = [sources]
    for stage in range(strides.stages):
        is_gap = np.ones(len(sources) >> stage, np.int64)
        is_gap[real_times(stage)] = 0
        tables += [np.flatnonzero(is_gap), is_gap]
    return [*tables, runs(starts_of(extents) + dropped, kept)]


def upload(tables: Sequence[np.ndarray], device: torch.device) -> Iterator[Tensor]:
    """Copy integer tables to the device in one transfer."""
    joined = torch.from_numpy(np.concatenate(tables, dtype=np.int64))
    if device.type == "cuda":
        joined = joined.pin_memory()  # A copy from pageable memory may wait for the GPU's queue.
    return iter(joined.to(device, non_blocking=True).split([len(table) for table in tables]))
