"""What each backend of the normalizer provides."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor


class Variant(NamedTuple):
    kind: int
    fills_padding: bool
    dtype: torch.dtype


class Kernels(Protocol):
    def normalize(
        self, features: Tensor, lengths: Tensor, kind: int, fixed: Tensor | None, pad_value: float | None
    ) -> tuple[Tensor, Tensor]: ...


def load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.normalize import cpu

        return cpu
    from nemo_ext.ops.normalize import cuda

    return cuda
