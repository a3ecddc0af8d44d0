"""What each backend of SpecAugment provides."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_ext.ops.masks.boxes import Masks, SpanDraws


class Placing(NamedTuple):
    width_is_share: bool


class Applying(NamedTuple):
    dtype: torch.dtype
    fills_by_row: bool
    inplace: bool


Variant = Placing | Applying


class Kernels(Protocol):
    def place_spans(
        self, draws: SpanDraws, lengths: Tensor, bins: int, frames: int, time_width: int | float, freq_width: int
    ) -> Tensor: ...

    def apply_masks(
        self, features: Tensor, lengths: Tensor, masks: Masks, fill: float | Tensor, inplace: bool
    ) -> Tensor: ...


def load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.masks import cpu

        return cpu
    from nemo_ext.ops.masks import cuda

    return cuda
