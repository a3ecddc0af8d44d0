"""Batch norm with the statistics of the padded batch, from the frames that differ.

Past a row's tail, a padded frame holds only the convolution's bias. Leave the bias out, which shifts nothing but the
mean, and those blank frames are zeros: they add to the count, and to no sum.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from nemo_ext.ops.packed.kernels import Affine


class Moments(NamedTuple):
    """Of each channel, over this many `frames`. The variance is the biased one."""

    mean: Tensor
    variance: Tensor
    frames: Tensor


@torch.no_grad()
def padded_moments(seen: Tensor, blanks: int, ranks: dist.ProcessGroup | None) -> Moments:
    """The moments of `seen` and `blanks` frames of zeros, over all of `ranks`. The host waits for nothing."""
    seen = seen.to(torch.promote_types(seen.dtype, torch.float32))
    # Centred first, then combined in float64, so that a large mean costs the variance no digits.
    centre = seen.sum(0) / max(len(seen), 1)
    spread, centre = (seen - centre).square_().sum(0).double(), centre.double()
    total = centre * len(seen)
    sums = torch.stack([total, spread.addcmul_(total, centre), torch.full_like(total, len(seen) + blanks)])
    if ranks is not None:
        dist.all_reduce(sums, group=ranks)
    mean, mean_square = sums[:2] / sums[2]
    return Moments(*torch.stack([mean, mean_square - mean.square(), sums[2]]).to(seen.dtype))


def normalize_frames(
    seen: Tensor,
    frames: int,
    moments: Moments,
    affine: Affine,
    eps: float,
    omitted_bias: Tensor | None,
    ranks: dist.ProcessGroup | None,
) -> Tensor:
    """Normalize the first `frames` of `seen`. The tails after them get a gradient too, through the moments.

    Args:
        omitted_bias: gets its gradient, which is zero, since DDP waits for every parameter's.
    """
    return _Normalize.apply(seen, *affine, omitted_bias, frames, moments, eps, ranks)


class _Normalize(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        seen: Tensor,
        gain: Tensor,
        shift: Tensor,
        omitted_bias: Tensor | None,
        frames: int,
        moments: Moments,
        eps: float,
        ranks: dist.ProcessGroup | None,
    ) -> Tensor:
        ctx.eps, ctx.ranks = eps, ranks
        ctx.save_for_backward(seen, gain, *moments)
        mean, variance, _ = moments
        return F.batch_norm(seen[:frames], mean, variance, gain.to(mean.dtype), shift.to(mean.dtype), eps=eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        seen, gain, mean, variance, count = ctx.saved_tensors
        frames, inverse_deviation = len(gradient), (variance + ctx.eps).rsqrt_()
        normalized = (seen - mean).mul_(inverse_deviation)
        own_sums = torch.stack([(gradient * normalized[:frames]).sum(0), gradient.sum(0, dtype=mean.dtype)])
        means = own_sums / count
        if ctx.ranks is not None:
            dist.all_reduce(means, group=ctx.ranks)
        # gain / deviation * (gradient - mean(gradient) - normalized * mean(gradient * normalized))
        of_seen = torch.addcmul(means[1], normalized, means[0])
        of_seen[:frames].sub_(gradient)
        of_seen.mul_(inverse_deviation.mul_(gain).neg_())
        of_bias = torch.zeros_like(gain) if ctx.needs_input_grad[3] else None
        return of_seen, *own_sums, of_bias, None, None, None, None
