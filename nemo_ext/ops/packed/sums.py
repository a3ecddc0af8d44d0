"""Gradients that are sums over the frames, such as a bias's. Kernels write parts, and one launch adds them."""

import torch
from torch import Tensor


class PartialSums(dict[str, Tensor]):
    """For each weight, `[parts, weight.numel()]`, all within one buffer. A kernel must write every part."""

    def __init__(self, weights: dict[str, Tensor], parts: int) -> None:
        self._sizes = [weight.numel() for weight in weights.values()]
        like = next(iter(weights.values()))
        self._buffer = like.new_empty(parts, sum(self._sizes), dtype=torch.promote_types(like.dtype, torch.float32))
        super().__init__(zip(weights, self._buffer.split_with_sizes(self._sizes, 1), strict=True))

    def totals(self, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Each weight's gradient, flat."""
        return dict(zip(self, self._buffer.sum(0).to(dtype).split_with_sizes(self._sizes), strict=True))
