"""The lengths that go with a padded batch."""

import torch
from torch import Tensor

from nemo_ext.errors import InputError


def checked_lengths(lengths: Tensor, batch: Tensor) -> Tensor:
    """One int64 length for each row of `batch`, on its device. The ops clamp the values, so nothing syncs."""
    if torch.jit.is_tracing():
        return lengths.long()
    if lengths.shape != batch.shape[:1]:
        raise InputError(
            f"{batch.shape[0]} rows need as many lengths, but the lengths have shape {tuple(lengths.shape)}."
        )
    if lengths.dtype != torch.int64 or lengths.device != batch.device:
        lengths = lengths.to(batch.device, torch.int64, non_blocking=not batch.is_cpu)
    return lengths.contiguous()


def outside_reason(lengths: Tensor, size: int) -> str | None:
    """Why clamping may change `lengths`. It waits for the device."""
    if lengths.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph cannot depend on the lengths"
    is_inside = lengths.is_meta or all(0 <= length <= size for length in lengths.flatten().tolist())
    return None if is_inside else "a length lies outside its tensor"
