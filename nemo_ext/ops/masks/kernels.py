"""What each backend of SpecAugment provides."""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_ext.ops.masks.boxes import Masks, SpanDraws
from nemo_ext.ops.masks.draws import AdjustingDraws, BalancedDraws
from nemo_ext.ops.masks.settings import MaskSettings


class Placing(NamedTuple):
    width_is_share: bool


class Applying(NamedTuple):
    dtype: torch.dtype
    fills_by_row: bool
    inplace: bool


# Not tuples, which would be equal across these kinds.
@dataclass(frozen=True)
class Balancing:
    time_share: float | None
    cap: float


@dataclass(frozen=True)
class Adjusting:
    narrows: bool
    has_rate: bool
    warps: bool
    wraps: bool


@dataclass(frozen=True)
class Warping:
    dtype: torch.dtype


@dataclass(frozen=True)
class Averaging:
    dtype: torch.dtype


Variant = Placing | Balancing | Adjusting | Warping | Averaging | Applying


class Kernels(Protocol):
    def place_spans(
        self, draws: SpanDraws, lengths: Tensor, bins: int, frames: int, time_width: int | float, freq_width: int
    ) -> Tensor: ...

    def place_balanced(
        self, settings: MaskSettings, draws: BalancedDraws, lengths: Tensor, bins: int, frames: int
    ) -> Tensor: ...

    def adjust(
        self,
        settings: MaskSettings,
        draws: AdjustingDraws,
        boxes: Tensor,
        lengths: Tensor,
        bins: int,
        frames: int,
        strength: float,
    ) -> tuple[Tensor, Tensor | None]: ...

    def warp(self, features: Tensor, lengths: Tensor, warps: Tensor) -> Tensor: ...

    def row_means(self, features: Tensor, lengths: Tensor) -> Tensor: ...

    def apply_masks(
        self, features: Tensor, lengths: Tensor, masks: Masks, fill: float | Tensor, inplace: bool
    ) -> Tensor: ...


def load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.masks import cpu

        return cpu
    from nemo_ext.ops.masks import cuda

    return cuda
