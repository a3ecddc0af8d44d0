"""The kernels in plain torch: their definition, and what a GPU runs."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from nemo_ext.ops.operator import needs_gradient
from nemo_ext.ops.packed.attention import attend_in_groups
from nemo_ext.ops.packed.groups import Rows
from nemo_ext.ops.packed.kernels import DROPPED, Affine, Relative
from nemo_ext.ops.packed.layout import Spacing, scattered


def draw(like: Tensor, rate: float) -> Tensor:
    return torch.empty_like(like, dtype=torch.bool).bernoulli_(1 - rate)


def drop(x: Tensor, record: Tensor, rate: float, factor: float) -> Tensor:
    return torch.ops.aten.native_dropout_backward(x, record, factor)


def add_dropped(residual: Tensor, x: Tensor, record: Tensor, rate: float, factor: float) -> Tensor:
    return torch.addcmul(residual, x, record, value=factor)


def swish(x: Tensor, rate: float) -> Tensor:
    if rate:
        x.masked_fill_(torch.empty_like(x, dtype=torch.bool).bernoulli_(rate), DROPPED)
    return F.silu(x)


def swish_backward(x: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return F.silu(x), torch.ops.aten.silu_backward(gradient, x)


def attend(qkv: Tensor, relative: Relative | None, rows: Rows, dropout: float) -> Tensor:
    return attend_in_groups(qkv, relative, rows.grouping, dropout)


def gated_depthwise(x: Tensor, convolution: Affine, spacing: Spacing) -> Tensor:
    weight, bias = convolution
    spaced = scattered(F.glu(x), spacing.places, spacing.size)
    return F.conv1d(spaced.T, weight, bias, groups=len(weight)).T.index_select(0, spacing.windows)


def stem(x: Tensor, first: Affine, second: Affine, gaps: Tensor, padding: int) -> Tensor:
    def both(x: Tensor) -> Tensor:
        return halve(rectify(halve(x[..., None], first, padding), gaps), second, padding)

    if needs_gradient(x, *first, *second):
        return checkpoint(both, x, use_reentrant=False, preserve_rng_state=False)
    return both(x)


def halve(x: Tensor, convolution: Affine, padding: int) -> Tensor:
    """A 3 x 3 convolution of stride 2 over `[time, bands, channels]`, where `time` is even."""
    (time, bands, channels), (weight, bias) = x.shape, convolution
    y = F.conv2d(x[None].permute(0, 3, 1, 2), weight, bias, 2, padding, groups=channels // weight.shape[1])
    y = y.squeeze(0).permute(1, 2, 0)
    # Causal padding is uneven. Padding evenly and cropping the result spares a copy of the larger input.
    return y if padding == 1 else y[: time // 2, : (bands + padding) // 2]


def rectify(x: Tensor, gaps: Tensor) -> Tensor:
    """ReLU, and zeros between the rows. It overwrites `x`."""
    # Autograd need not see this: the ReLU passes no gradient to a zero.
    x.detach().index_fill_(0, gaps, 0)
    return x.relu() if x.requires_grad else x.relu_()
