"""Drawing a batch's masks and warps."""

import itertools
import random
import weakref
from typing import Any

import torch
from torch import Tensor

from nemo_ext.ops.masks import OP
from nemo_ext.ops.masks.balanced import draw_balanced, wrap
from nemo_ext.ops.masks.boxes import END_BIN, END_FRAME, FIRST_BIN, FIRST_FRAME, Masks, SpanDraws
from nemo_ext.ops.masks.host_draws import draw_cutout, draw_legacy_spans
from nemo_ext.ops.masks.kernels import Placing
from nemo_ext.ops.masks.settings import MaskSettings
from nemo_ext.ops.masks.time_warp import draw_warps
from nemo_ext.ops.operator import Operator, is_exporting
from nemo_ext.ops.python_rng import generator_or_global

# A compiled graph draws through an operator, because Inductor would change torch.rand's values and cannot trace
# Python's generator. An operator takes no objects, so it finds its sampler by number.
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
            boxes, drawn_warps = _operator(lengths, bins, frames, backend, count, self.handle)
            warps = drawn_warps if self.settings.time_warp else None
        else:
            boxes, warps = self.draw_tensors(lengths, bins, frames, backend)
        return Masks(boxes, time_boxes, freq_boxes), warps

    def draw_tensors(self, lengths: Tensor, bins: int, frames: int, backend: str) -> tuple[Tensor, Tensor | None]:
        settings = self.settings
        is_balanced = settings.sampling == "balanced"
        if is_balanced:
            boxes = draw_balanced(settings, lengths, bins, frames)
        else:
            boxes = self._draw_like_stock(lengths, bins, frames, backend)

        # With none of these options on, nothing more is drawn, and torch's generator ends where stock leaves it.
        warps = None
        narrows = self.strength < 1 or settings.probability < 1 or settings.time_mask_rate is not None
        if narrows or settings.time_warp:
            strengths = (_uniform(lengths.unsqueeze(1)) < settings.probability).float() * self.strength
            if narrows:
                boxes = self._narrowed(boxes, lengths.clamp(0, frames).unsqueeze(1), strengths)
            if settings.time_warp:
                warps = draw_warps(lengths, frames, settings.time_warp, strengths)
        return wrap(settings, boxes, lengths, bins, frames) if is_balanced else boxes, warps

    def _draw_like_stock(self, lengths: Tensor, bins: int, frames: int, backend: str) -> Tensor:
        settings, rng = self.settings, generator_or_global(self.rng)
        cutout = draw_cutout(settings, rng, lengths, bins, frames) if settings.rect_masks else None
        if settings.time_masks + settings.freq_masks == 0:
            spans = lengths.new_empty((lengths.shape[0], 0, 4), dtype=torch.int32)
        elif settings.legacy_mode:
            spans = draw_legacy_spans(settings, rng, lengths, bins, frames)
        else:
            variant = Placing(width_is_share=isinstance(settings.time_width, float))
            kernels = OP.reference if is_exporting() else OP.kernels(backend, lengths.device, variant)
            draws = SpanDraws.draw(lengths.shape[0], settings.time_masks, settings.freq_masks, lengths.device)
            spans = kernels.place_spans(draws, lengths, bins, frames, settings.time_width, settings.freq_width)
        return spans if cutout is None else torch.cat([spans, cutout], dim=1)

    def _narrowed(self, boxes: Tensor, lengths: Tensor, strengths: Tensor) -> Tensor:
        """Scale each mask's width by its row's strength, and drop the time masks that the row is too short for."""
        settings = self.settings
        mask = torch.arange(boxes.shape[1], device=boxes.device)
        is_time = mask < settings.time_masks
        is_freq = ~is_time & (mask < settings.time_masks + settings.freq_masks)
        if settings.time_mask_rate is not None:
            strengths = strengths * (~is_time | (mask < _rounded_at_random(lengths.float() * settings.time_mask_rate)))
        for first, end, applies in ((FIRST_BIN, END_BIN, is_freq), (FIRST_FRAME, END_FRAME, ~is_freq)):
            widths = (boxes[..., end] - boxes[..., first]).float()
            boxes[..., end] = boxes[..., first] + _rounded_at_random(torch.where(applies, widths * strengths, widths))
        return boxes


def _uniform(like: Tensor) -> Tensor:
    return torch.rand(like.shape, dtype=torch.float32, device=like.device)


def _rounded_at_random(values: Tensor) -> Tensor:
    """Up or down so that the mean is kept, which matters for values of a frame or two."""
    return values.int() + (_uniform(values) < values.frac())


def _draw(lengths: Tensor, bins: int, frames: int, backend: str, count: int, handle: int) -> tuple[Tensor, Tensor]:
    boxes, warps = _samplers[handle].draw_tensors(lengths, bins, frames, backend)
    return boxes, lengths.new_empty((len(lengths), 2), dtype=torch.float32) if warps is None else warps


def _allocate(lengths: Tensor, bins: int, frames: int, backend: str, count: int, handle: int) -> tuple[Tensor, Tensor]:
    batch = lengths.shape[0]
    return lengths.new_empty((batch, count, 4), dtype=torch.int32), lengths.new_empty((batch, 2), dtype=torch.float32)


_operator = Operator("draw_masks", run=_draw, plain=_draw, allocate=_allocate, draws=True)
