"""What the kernels take besides activations."""

from typing import NamedTuple

import torch
from torch import Tensor

from nemo_ext.ops.dropout import BITS, keep_mask, line_keys


class Precision(NamedTuple):
    """The dtypes that autocast would give stock. Between the products, arithmetic is at least float32.

    Attributes:
        stream: of the residual stream, which is the weights' dtype.
        products: of matrix products and convolutions.
        attention: of attention's products, which NeMo keeps out of float16 on CUDA.
    """

    stream: torch.dtype = torch.float32
    products: torch.dtype = torch.float32
    attention: torch.dtype = torch.float32


class Affine(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor
    eps: float


class Dropout(NamedTuple):
    """Its mask follows from `seeds[site]`, which stays on the device. Without seeds it drops nothing.

    Attributes:
        threshold: a cell is dropped if its random bits are a smaller number.
        scale: multiplies the other cells.
    """

    seeds: Tensor | None = None
    site: int = 0
    threshold: int = 0
    scale: float = 1.0

    @classmethod
    def at_rate(cls, rate: float, seeds: Tensor, site: int) -> "Dropout":
        return cls(seeds, site, round(rate * 2**BITS), 1 / (1 - rate) if rate < 1 else 0.0)

    def keep_mask(self, lines: Tensor, columns: Tensor) -> Tensor:
        """`[*lines.shape, len(columns)]`, true in the cells that it keeps."""
        assert self.seeds is not None
        return keep_mask(line_keys(self.seeds[self.site], lines), columns, self.threshold)


class Epilogue(NamedTuple):
    """How a product of this `dtype` joins the residual stream: as `factor * dropout(product + bias)`."""

    bias: Tensor | None
    dropout: Dropout
    factor: float
    dtype: torch.dtype


class Relative(NamedTuple):
    """The terms of Transformer-XL's attention (Dai et al., 2019).

    Attributes:
        positions: projected, `[layout.offsets, width]`. A query reads row `layout.centre + key - query`.
        content_bias: the paper's u, `[heads, head size]`.
        position_bias: its v.
    """

    positions: Tensor
    content_bias: Tensor
    position_bias: Tensor


class AttentionSums(NamedTuple):
    """Where the partial sums go for the gradients of the biases that an attention has."""

    qkv_bias: Tensor | None
    content_bias: Tensor | None
    position_bias: Tensor | None


class RunningStatistics(NamedTuple):
    """Batch norm's buffers, and the momentum for this batch."""

    mean: Tensor
    variance: Tensor
    batches: Tensor
    momentum: float


class BatchNormGradient(NamedTuple):
    """What the backward pass of batch norm needs.

    Attributes:
        conv_out: the norm's input.
        statistics: the moments that normalized it.
        totals: what `norm_swish_backward` gave, summed over the ranks. None if the statistics were constants.
    """

    conv_out: Tensor
    statistics: Tensor
    weight: Tensor
    totals: Tensor | None


def widened(x: Tensor) -> Tensor:
    """In at least float32."""
    return x if x.dtype in (torch.float32, torch.float64) else x.float()


class PartialSums(dict[str, Tensor]):
    """Gradients that are sums over the frames, such as a bias's. Kernels write parts, and one launch adds them up.

    Each weight has a view, `[parts, weight.numel()]`, of one buffer. A kernel must write every part.
    """

    def __init__(self, weights: dict[str, Tensor], parts: int) -> None:
        self._sizes = [weight.numel() for weight in weights.values()]
        like = next(iter(weights.values()))
        self._buffer = like.new_empty(parts, sum(self._sizes), dtype=torch.promote_types(like.dtype, torch.float32))
        super().__init__(zip(weights, self._buffer.split_with_sizes(self._sizes, 1), strict=True))

    def totals(self, dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Each weight's gradient, flat."""
        return dict(zip(self, self._buffer.sum(0).to(dtype).split_with_sizes(self._sizes), strict=True))
