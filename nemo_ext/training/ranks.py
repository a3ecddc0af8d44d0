"""Splitting work between the ranks, and gathering their results."""

from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from torch import distributed

if TYPE_CHECKING:
    from lightning.pytorch import Trainer

Value = TypeVar("Value")


def rank_slice(indices: NDArray[np.int64], rank: int, world_size: int) -> NDArray[np.int64]:
    """The rank's contiguous part of `indices`. Low ranks take the remainder, so rank 0 is the last to be left empty."""
    size, extra = divmod(len(indices), world_size)
    start = rank * size + min(rank, extra)
    return indices[start : start + size + (rank < extra)]


def all_gather(trainer: "Trainer", value: Value) -> list[Value]:
    """Each rank's `value`, in rank order. Every rank must call this."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size
    distributed.all_gather_object(values, value)
    return values
