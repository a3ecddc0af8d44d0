"""What every layer shares in one forward pass: the rows' lengths, their layouts and the precision."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from nemo.utils import avoid_float16_autocast_context
from torch import Tensor

from nemo_ext.ops.packed.casting import cast_together
from nemo_ext.ops.packed.groups import Rows
from nemo_ext.ops.packed.kernels import Affine, Kernels
from nemo_ext.ops.packed.layout import Spacing, plan_spacing, runs, scattered, to_device

# A GPU never gets more launches than from stock. Only the casts that we save pay for a second group of attention.
_GROUPS_UNDER_AUTOCAST, _GROUPS_OTHERWISE = 2, 1


class Precision(NamedTuple):
    """The dtypes that autocast would give stock. Our passes are written by hand, so they cast for themselves.

    Attributes:
        stream: of the residual stream and the norms: the weights'.
        products: of matrix products and convolutions.
        attention: of attention's products, which NeMo keeps out of float16 on CUDA.
    """

    stream: torch.dtype
    products: torch.dtype
    attention: torch.dtype

    @classmethod
    def under_autocast(cls, weight: Tensor) -> "Precision":
        device = weight.device.type
        is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
        if not is_cast or weight.dtype == torch.float64:
            return cls(weight.dtype, weight.dtype, weight.dtype)
        products = torch.get_autocast_dtype(device)
        with avoid_float16_autocast_context():
            attention = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
        return cls(weight.dtype, products, attention)


class PackedBatch:
    """A batch after subsampling.

    Args:
        lengths: of the rows.
        padded_length: of stock's batch.
        hidden: what limited context hides, as `Rows` takes it.
        on_cpu_path: whether to spend calls to save arithmetic. The other path suits a GPU, and bounds its launches.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        padded_length: int,
        hidden: Tensor | None,
        *,
        precision: Precision,
        kernels: Kernels,
        on_cpu_path: bool,
        device: torch.device,
    ) -> None:
        self.lengths, self.padded_length, self.device = lengths, padded_length, device
        self.precision, self.kernels, self.on_cpu_path = precision, kernels, on_cpu_path
        self._places = to_device(runs(np.arange(len(lengths)) * padded_length, lengths), device)
        most_groups = _GROUPS_UNDER_AUTOCAST if precision.products != precision.stream else _GROUPS_OTHERWISE
        # Planned for the first layer that asks.
        self.rows = functools.cache(
            lambda heads: Rows(
                lengths, heads, hidden, None if on_cpu_path else most_groups, precision.attention, device
            )
        )
        self.spacing: Callable[[int, int, bool], Spacing] = functools.cache(
            lambda left, right, tails: plan_spacing(lengths, left, right, padded_length if tails else None, device)
        )

    def times(self) -> Tensor:
        """Each frame's index within its row."""
        return self._places % self.padded_length

    def unpack(self, frames: Tensor) -> Tensor:
        """To stock's `[batch, width, time]`, with zeros for padding."""
        shape = (len(self.lengths), self.padded_length)
        return scattered(frames, self._places, shape[0] * shape[1]).unflatten(0, shape).mT


def weights_of(modules: Sequence[Any], dtype: torch.dtype) -> list[Affine]:
    """The weight and the bias of each module, in `dtype`."""
    cast = iter(cast_together([each for m in modules for each in (m.weight, m.bias) if each is not None], dtype))
    return [Affine(next(cast), None if module.bias is None else next(cast)) for module in modules]
