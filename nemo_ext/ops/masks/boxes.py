"""How masks are written down, whichever way they were drawn."""

from typing import NamedTuple

import torch
from torch import Tensor

FIRST_BIN, END_BIN, FIRST_FRAME, END_FRAME = range(4)


class Masks(NamedTuple):
    """Half-open boxes, which may overlap or reach outside the row.

    Attributes:
        boxes: int32 `[batch, masks, 4]`, in the order of the constants above.
        time_masks: the first this many cover every bin.
        freq_masks: the next this many cover every frame. The rest are cutout rectangles.
    """

    boxes: Tensor
    time_masks: int
    freq_masks: int


class SpanDraws(NamedTuple):
    """Stock's four uniform draws, in the order in which it makes them; each is float32 `[batch, masks]`."""

    time_widths: Tensor
    time_starts: Tensor
    freq_widths: Tensor
    freq_starts: Tensor

    @classmethod
    def draw(cls, batch: int, time_masks: int, freq_masks: int, device: torch.device) -> "SpanDraws":
        counts = (time_masks, time_masks, freq_masks, freq_masks)
        # float32 whatever the features' dtype: bfloat16 cannot represent 257.
        return cls(*(torch.rand((batch, count), dtype=torch.float32, device=device) for count in counts))
