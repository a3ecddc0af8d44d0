"""The masks that stock draws from Python's generator, in the same order, so that one `rng` gives the same boxes."""

import array
import random
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_ext.ops.masks.settings import MaskSettings


def draw_legacy_spans(settings: MaskSettings, rng: Any, lengths: Tensor, bins: int, frames: int) -> Tensor:
    """Time boxes, then frequency boxes. The lengths set the ranges to draw from, so this syncs with the host."""
    below = _drawer(rng)
    tallest = min(settings.freq_width, bins)
    corners: list[int] = []
    for length in lengths.tolist():
        length = min(max(length, 0), frames)
        freq_corners: list[int] = []
        for _ in range(settings.freq_masks):
            low = below(bins - tallest + 1)
            freq_corners += (low, low + below(tallest + 1), 0, frames)
        width = settings.time_width
        longest = max(1, int(length * width)) if isinstance(width, float) else width
        onsets = max(1, length - longest) + 1
        for _ in range(settings.time_masks):
            onset = below(onsets)
            corners += (0, bins, onset, onset + below(longest + 1))
        corners += freq_corners
    return _as_boxes(corners, lengths)


def draw_cutout(settings: MaskSettings, rng: Any, lengths: Tensor, bins: int, frames: int) -> Tensor:
    """Rectangles anywhere in the padded batch, as in stock."""
    below = _drawer(rng)
    tallest, longest = min(settings.rect_freq, bins), min(settings.rect_time, frames)
    corners: list[int] = []
    for _ in range(len(lengths) * settings.rect_masks):
        low, onset = below(bins - tallest + 1), below(frames - longest + 1)
        corners += (low, low + below(tallest + 1), onset, onset + below(longest + 1))
    return _as_boxes(corners, lengths)


def _drawer(rng: Any) -> Callable[[int], int]:
    """`below(n)` is `rng.randint(0, n - 1)`, draw for draw, without the layers of calls that take most of its time."""
    if rng is not random and type(rng) is not random.Random:
        return lambda limit: rng.randint(0, limit - 1)
    bits = rng.getrandbits

    def below(limit: int) -> int:
        while (value := bits(limit.bit_length())) >= limit:
            pass
        return value

    return below


def _as_boxes(corners: list[int], lengths: Tensor) -> Tensor:
    if lengths.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("A CUDA graph would replay the same cutout and legacy masks; use sampling='balanced'.")
    boxes = torch.frombuffer(array.array("i", corners), dtype=torch.int32).view(len(lengths), -1, 4)
    return boxes.to(lengths.device, non_blocking=True)
