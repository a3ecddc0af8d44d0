"""What each backend of the front end provides."""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from nemo_ext.ops.log_mel.options import LogMelOptions


class Variant(NamedTuple):
    options: LogMelOptions
    taps: int
    mels: int
    limits_bins: bool
    dtype: torch.dtype


class Kernels(Protocol):
    def log_mel(
        self,
        audio: Tensor,
        lengths: Tensor,
        window: Tensor,
        filterbank: Tensor,
        fixed: Tensor | None,
        bin_limits: Tensor | None,
        options: LogMelOptions,
        dtype: torch.dtype,
        generator: torch.Generator | None = None,
    ) -> tuple[Tensor, Tensor]: ...


def load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.log_mel import cpu

        return cpu
    from nemo_ext.ops.log_mel import cuda

    return cuda
