"""Where each packed frame goes when an operation needs its rows apart. Planned on the host, once a batch."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor


def starts_of(lengths: np.ndarray) -> np.ndarray:
    """Where each run begins when runs of these lengths lie end to end."""
    return np.cumsum(lengths) - lengths


def runs(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """`range(start, start + length)` for each run, joined."""
    return np.repeat(starts - starts_of(lengths), lengths) + np.arange(lengths.sum())


def to_device(indices: np.ndarray, device: torch.device) -> Tensor:
    # A blocking copy would wait for the GPU's queue.
    return torch.from_numpy(np.ascontiguousarray(indices, dtype=np.int64)).to(device, non_blocking=True)


def joined(parts: Sequence[Tensor]) -> Tensor:
    """`torch.cat`, but one part is not copied."""
    return parts[0] if len(parts) == 1 else torch.cat(list(parts))


def scattered(frames: Tensor, places: Tensor, size: int) -> Tensor:
    """`size` frames of zeros, with `frames` at `places`."""
    # Unlike `index_copy_`, this keeps no copy of `frames` for backward.
    return frames.new_zeros(size, *frames.shape[1:]).index_put_((places,), frames)


class Spacing(NamedTuple):
    """Rows with zeros between them, so that one convolution serves all and none sees its neighbour.

    Attributes:
        size: the frames and the zeros.
        places: of the packed frames.
        windows: where the kernel starts for each output: the packed frames', then the tails'.
        blanks: how many of the padded batch's frames have no output here, since they see only zeros.
    """

    size: int
    places: Tensor
    windows: Tensor
    blanks: int


def plan_spacing(
    lengths: np.ndarray, left: int, right: int, padded_length: int | None, device: torch.device
) -> Spacing:
    """Space rows for a kernel that sees `left` frames back and `right` ahead.

    Args:
        padded_length: if given, each row also gets its tail: the padded frames that still see its end.
    """
    tails = np.zeros_like(lengths) if padded_length is None else np.minimum(padded_length - lengths, left)
    extents = lengths + np.maximum(tails + right, left)
    starts = left + starts_of(extents)
    places = runs(starts, lengths)
    windows = np.concatenate([places, runs(starts + lengths, tails)]) - left
    blanks = 0 if padded_length is None else len(lengths) * padded_length - len(windows)
    size = max(left + int(extents.sum()), left + 1 + right)
    return Spacing(size, to_device(places, device), to_device(windows, device), blanks)
