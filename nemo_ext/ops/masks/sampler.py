"""Drawing a batch's masks and warps.

Cutout and legacy masks come from Python's generator in stock's order, so that one `rng` gives the same boxes.
"""

import array
import itertools
import random
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from nemo_ext.ops.arguments import generator_or_global
from nemo_ext.ops.custom_op import CustomOp, is_exporting
from nemo_ext.ops.masks import KERNEL_SET, Adjusting, Balancing, Placing, Variant
from nemo_ext.ops.masks.reference import AdjustingDraws, BalancedDraws, Kernels, Masks, SpanDraws, uniforms
from nemo_ext.ops.masks.settings import MaskSettings

# A compiled graph draws through an operator, because Inductor would change torch.rand's values and cannot trace
# Python's generator. An operator takes no objects, so it finds its sampler by an integer handle.
_samplers: "weakref.WeakValueDictionary[int, MaskSampler]" = weakref.WeakValueDictionary()
_handles = itertools.count()


class MaskSampler:
    """Draws what `settings` describe. `strength`, from 0 to 1, scales every width and warp, and may change."""

    def __init__(self, settings: MaskSettings, rng: random.Random | None = None, strength: float = 1.0) -> None:
        self.settings, self.rng, self.strength = settings, rng, strength
        self.handle = next(_handles)
        _samplers[self.handle] = self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.settings, self.rng, self.strength)

    def draw(self, lengths: Tensor, bins: int, frames: int, backend: str = "auto") -> tuple[Masks, Tensor | None]:
        """The masks for int64 `lengths`, and the warps if `time_warp` is set."""
        time_boxes, freq_boxes, rect_boxes = self.settings.box_counts
        count = time_boxes + freq_boxes + rect_boxes
        if torch.compiler.is_compiling() and not is_exporting():
            boxes, drawn_warps = _custom_op(lengths, bins, frames, backend, count, self.handle)
            warps = drawn_warps if self.settings.time_warp else None
        else:
            boxes, warps = self.draw_tensors(lengths, bins, frames, backend)
        return Masks(boxes, time_boxes, freq_boxes), warps

    def draw_tensors(self, lengths: Tensor, bins: int, frames: int, backend: str) -> tuple[Tensor, Tensor | None]:
        settings, strength = self.settings, self.strength
        narrows, is_balanced = settings.narrows(strength), settings.sampling == "balanced"
        if is_balanced:
            boxes = self._draw_balanced(lengths, bins, frames, backend)
        elif narrows or settings.time_warp:
            boxes = self._draw_like_stock(lengths, bins, frames, backend, at_once=True)
        else:
            # Nothing more is drawn, and torch's generator ends where stock leaves it.
            return self._draw_like_stock(lengths, bins, frames, backend, at_once=False), None

        batch, device, (float32_counts, float64_counts) = (
            len(lengths),
            lengths.device,
            AdjustingDraws.counts(settings, strength),
        )
        draws = AdjustingDraws(
            *uniforms(batch, float32_counts, torch.float32, device),
            *uniforms(batch, float64_counts, torch.float64, device),
        )
        variant = Adjusting(narrows, settings.time_mask_rate is not None, settings.time_warp > 0, wraps=is_balanced)
        return _kernels(backend, device, variant).adjust(settings, draws, boxes, lengths, bins, frames, strength)

    def _draw_balanced(self, lengths: Tensor, bins: int, frames: int, backend: str) -> Tensor:
        settings, width = self.settings, self.settings.time_width
        kernels = _kernels(
            backend, lengths.device, Balancing(width if isinstance(width, float) else None, settings.cap)
        )
        draws = BalancedDraws(*uniforms(len(lengths), BalancedDraws.counts(settings), torch.float64, lengths.device))
        return kernels.place_balanced(settings, draws, lengths, bins, frames)

    def _draw_like_stock(self, lengths: Tensor, bins: int, frames: int, backend: str, at_once: bool) -> Tensor:
        """`at_once` saves three launches. The distribution stays stock's, but on a GPU a seed gives other masks."""
        settings, rng = self.settings, generator_or_global(self.rng)
        batch, time_masks, freq_masks = lengths.shape[0], settings.time_masks, settings.freq_masks
        cutout = _draw_cutout(settings, rng, lengths, bins, frames) if settings.rect_masks else None
        if time_masks + freq_masks == 0:
            return lengths.new_empty((batch, 0, 4), dtype=torch.int32) if cutout is None else cutout
        if settings.legacy_mode:
            spans = _draw_legacy_spans(settings, rng, lengths, bins, frames)
        else:
            kernels = _kernels(backend, lengths.device, Placing(width_is_share=isinstance(settings.time_width, float)))
            if at_once:
                counts = (time_masks, time_masks, freq_masks, freq_masks)
                draws = SpanDraws(*uniforms(batch, counts, torch.float32, lengths.device))
            else:
                draws = SpanDraws.draw(batch, time_masks, freq_masks, lengths.device)
            spans = kernels.place_spans(draws, lengths, bins, frames, settings.time_width, settings.freq_width)
        return spans if cutout is None else torch.cat([spans, cutout], dim=1)


def _kernels(backend: str, device: torch.device, variant: Variant) -> Kernels:
    return KERNEL_SET.reference if is_exporting() else KERNEL_SET.kernels(backend, device, variant)


def _draw(lengths: Tensor, bins: int, frames: int, backend: str, count: int, handle: int) -> tuple[Tensor, Tensor]:
    boxes, warps = _samplers[handle].draw_tensors(lengths, bins, frames, backend)
    return boxes, lengths.new_empty((len(lengths), 2), dtype=torch.float32) if warps is None else warps


def _allocate(lengths: Tensor, bins: int, frames: int, backend: str, count: int, handle: int) -> tuple[Tensor, Tensor]:
    batch = lengths.shape[0]
    return lengths.new_empty((batch, count, 4), dtype=torch.int32), lengths.new_empty((batch, 2), dtype=torch.float32)


def _draw_legacy_spans(settings: MaskSettings, rng: Any, lengths: Tensor, bins: int, frames: int) -> Tensor:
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


def _draw_cutout(settings: MaskSettings, rng: Any, lengths: Tensor, bins: int, frames: int) -> Tensor:
    """Rectangles anywhere in the padded batch, as in stock."""
    below = _drawer(rng)
    tallest, longest = min(settings.rect_freq, bins), min(settings.rect_time, frames)
    corners: list[int] = []
    for _ in range(len(lengths) * settings.rect_masks):
        low, onset = below(bins - tallest + 1), below(frames - longest + 1)
        corners += (low, low + below(tallest + 1), onset, onset + below(longest + 1))
    return _as_boxes(corners, lengths)


def _drawer(rng: Any) -> Callable[[int], int]:
    """`below(n)` gives what `rng.randint(0, n - 1)` would, without the nested calls that take most of its time."""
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


_custom_op = CustomOp("draw_masks", run=_draw, reference=_draw, fake=_allocate, is_random=True)
