"""The start-up check of the mask kernels."""

import torch

from nemo_ext.ops.masks import reference
from nemo_ext.ops.masks.boxes import Masks, SpanDraws
from nemo_ext.ops.masks.kernels import Kernels, Placing, Variant
from nemo_ext.ops.probe_tools import expect_close, noise


def check(kernels: Kernels, device: torch.device, variant: Variant) -> None:
    lengths = torch.tensor([70, 41], device=device)
    draws = SpanDraws(*noise(4, 2, 3, device=device).sigmoid())
    is_share = isinstance(variant, Placing) and variant.width_is_share
    placing = (draws, lengths, 20, 70, 0.3 if is_share else 12, 6)
    masks = Masks(reference.place_spans(*placing), 3, 3)
    if isinstance(variant, Placing):
        expect_close(kernels.place_spans(*placing), masks.boxes)
        return
    dtype, fills_by_row, inplace = variant
    features, fill = noise(2, 20, 70, device=device).to(dtype), noise(2, device=device) if fills_by_row else -9.0
    expected = reference.apply_masks(features, lengths, masks, fill, False)
    expect_close(kernels.apply_masks(features, lengths, masks, fill, inplace), expected)
