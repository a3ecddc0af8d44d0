"""The start-up check of the mask kernels."""

from types import ModuleType

import torch

from nemo_ext.ops.masks import reference
from nemo_ext.ops.masks.boxes import Masks, SpanDraws
from nemo_ext.ops.probe_tools import expect_close, noise


def check(kernels: ModuleType, device: torch.device, variant: bool | tuple[torch.dtype, bool, bool]) -> None:
    """`variant` says whether widths are shares when placing, or gives dtype, fill by row and in place when applying."""
    lengths = torch.tensor([70, 41], device=device)
    draws = SpanDraws(*noise(4, 2, 3, device=device).sigmoid())
    placing = (draws, lengths, 20, 70, 0.3 if variant is True else 12, 6)
    masks = Masks(reference.place_spans(*placing), 3, 3)
    if isinstance(variant, bool):
        expect_close(kernels.place_spans(*placing), masks.boxes)
        return
    dtype, fills_by_row, inplace = variant
    features, fill = noise(2, 20, 70, device=device).to(dtype), noise(2, device=device) if fills_by_row else -9.0
    expected = reference.apply_masks(features, lengths, masks, fill, False)
    expect_close(kernels.apply_masks(features, lengths, masks, fill, inplace), expected)
