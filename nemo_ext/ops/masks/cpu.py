"""Masking in numba: one pass over each line. It copies raw bits, so one kernel serves every dtype."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nemo_ext.ops.masks.reference import (
    END_BIN,
    END_FRAME,
    FIRST_BIN,
    FIRST_FRAME,
    Masks,
    SpanDraws,
    adjust,
    place_balanced,
    row_means,
    warp,
)
from nemo_ext.ops.numba_tools import (
    fetch_and_increment,
    inlined,
    kernel,
    run_on_threads,
    team_kernel,
    thread_count,
)
from nemo_ext.ops.simd import at

# Four of these are the reference's. Fusing them saves only launches, which a CPU does not have.
__all__ = ["adjust", "apply_masks", "place_balanced", "place_spans", "row_means", "warp"]

_BITS = {2: torch.int16, 4: torch.int32}
_CELLS_PER_THREAD = 100_000


@kernel
def _place_spans(
    draws: tuple[np.ndarray, ...],
    lengths: np.ndarray,
    bins: int,
    frames: int,
    time_width: float,
    width_is_share: bool,
    freq_width: float,
    boxes: np.ndarray,
) -> None:
    time_widths, time_starts, freq_widths, freq_starts = draws
    time_masks = time_widths.shape[1]
    for row in range(len(lengths)):
        length = min(max(lengths[row], 0), frames)
        time_limit = np.float32(time_width) * np.float32(length if width_is_share else 1)
        for mask in range(boxes.shape[1]):
            low, height, onset, duration = 0, bins, 0, frames
            if mask < time_masks:
                duration = int(time_widths[row, mask] * time_limit)
                onset = int(time_starts[row, mask] * np.float32(length - duration))
            else:
                height = int(freq_widths[row, mask - time_masks] * np.float32(freq_width))
                low = int(freq_starts[row, mask - time_masks] * np.float32(bins - height))
            boxes[row, mask, FIRST_BIN], boxes[row, mask, END_BIN] = low, low + height
            boxes[row, mask, FIRST_FRAME], boxes[row, mask, END_FRAME] = onset, onset + duration


@inlined
def _fill_box(line: Any, box: Any, length: int, value: Any) -> None:
    for frame in range(max(box[FIRST_FRAME], 0), min(box[END_FRAME], length)):
        line[frame] = value


@team_kernel
def _mask(
    features: np.ndarray,
    result: np.ndarray,
    lengths: np.ndarray,
    boxes: np.ndarray,
    time_masks: int,
    freq_masks: int,
    fills: np.ndarray,
    inplace: bool,
    counters: np.ndarray,
    scratch: np.ndarray,
) -> None:
    batch, bins, frames = features.shape
    count, kept = boxes.shape[1], at(scratch, fetch_and_increment(at(counters, 1)) * frames)
    while True:
        row = fetch_and_increment(at(counters, 0))
        if row >= batch:
            return
        length, fill, row_boxes = min(max(lengths[row], 0), frames), fills[row % len(fills)], at(boxes, row * count * 4)
        # Time masks are many and short. Merged into one line of bit masks, they cost no branch in the copy.
        for frame in range(frames):
            kept[frame] = -1
        for mask in range(time_masks):
            _fill_box(kept, at(row_boxes, mask * 4), length, 0)
        for index in range(bins):
            source, target = at(features, (row * bins + index) * frames), at(result, (row * bins + index) * frames)
            start = 0
            for mask in range(time_masks, time_masks + freq_masks):
                box = at(row_boxes, mask * 4)
                if box[FIRST_BIN] <= index < box[END_BIN]:
                    start = length
            for frame in range(start):
                target[frame] = fill
            if inplace:  # a loop of its own, or LLVM sees the overlap and will not vectorise
                for frame in range(start, frames):
                    target[frame] = fill ^ ((target[frame] ^ fill) & kept[frame])
            else:
                for frame in range(start, frames):
                    target[frame] = fill ^ ((source[frame] ^ fill) & kept[frame])
            for mask in range(time_masks + freq_masks, count):
                box = at(row_boxes, mask * 4)
                if box[FIRST_BIN] <= index < box[END_BIN]:
                    _fill_box(target, box, length, fill)


def place_spans(
    draws: SpanDraws, lengths: Tensor, bins: int, frames: int, time_width: int | float, freq_width: int
) -> Tensor:
    arrays = tuple(draw.numpy() for draw in draws)
    boxes = np.empty((len(arrays[0]), arrays[0].shape[1] + arrays[2].shape[1], 4), np.int32)
    is_share = isinstance(time_width, float)
    _place_spans(arrays, lengths.numpy(), bins, frames, float(time_width), is_share, float(freq_width), boxes)
    return torch.from_numpy(boxes)


@functools.lru_cache(maxsize=16)
def _bits_of(value: str, dtype: torch.dtype) -> np.ndarray:
    """Keyed by the float's hex form, which tells -0.0 from 0.0."""
    return torch.tensor([float.fromhex(value)], dtype=dtype, device="cpu").view(_BITS[dtype.itemsize]).numpy()


def apply_masks(features: Tensor, lengths: Tensor, masks: Masks, fill: float | Tensor, inplace: bool) -> Tensor:
    result, bits = features if inplace else torch.empty_like(features), _BITS[features.element_size()]
    dtype = features.dtype
    fills = fill.to(dtype).view(bits).numpy() if isinstance(fill, Tensor) else _bits_of(float(fill).hex(), dtype)
    source = features.view(bits).numpy()
    threads = min(len(source), thread_count(source.size, per_thread=_CELLS_PER_THREAD))
    args = (
        *(source, result.view(bits).numpy(), lengths.numpy(), masks.boxes.numpy(), masks.time_masks, masks.freq_masks),
        *(fills, inplace),
        np.zeros(2, np.int64),  # the next row, the next thread
        np.empty((threads, source.shape[2]), source.dtype),
    )
    run_on_threads(_mask, args, threads)
    return result
