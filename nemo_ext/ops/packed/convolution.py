"""The middle of a layer's convolution branch, with a layer norm, a batch norm or a synchronized batch norm."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from nemo_ext.ops.packed.function import Saved, Tensors, pop
from nemo_ext.ops.packed.layer import AFTER_BATCH_NORM, Backward, norm_of
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.operands import (
    Affine,
    BatchNormGradient,
    Dropout,
    RunningStatistics,
)
from nemo_ext.ops.packed.reference import Kernels, split_moments


@dataclass
class _Convolution:
    """The middle of the convolution branch: GLU, the depthwise convolution, a norm and Swish.

    Its own weights are the `.weight` and `.bias` of `depthwise` and of `depthwise.norm`.
    """

    name: str
    layout: Layout
    left: int
    eps: float

    def _convolve(
        self, kernels: Kernels, x: Tensor, weights: Tensors, with_moments: bool
    ) -> tuple[Tensor, Tensor | None]:
        return kernels.gated_depthwise(
            x, _depthwise(weights), self.left, self.layout, self.eps if with_moments else None
        )

    def _convolve_backward(
        self, backward: Backward, grad: Tensor, x: Tensor, batch_norm: BatchNormGradient | None
    ) -> Tensor:
        sums = backward.affine_sums("depthwise"), backward.sums.get(f"{self.name}.up.bias")
        return backward.kernels.gated_depthwise_backward(
            grad, x, _depthwise(backward.weights), self.left, self.layout, batch_norm, *sums
        )


def _depthwise(weights: Tensors) -> Affine:
    return Affine(weights["depthwise.weight"], weights.get("depthwise.bias"))


class LayerNormConvolution(_Convolution):
    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        conv_out, _ = self._convolve(kernels, x, weights, False)
        if saved is not None:
            saved += [x, conv_out]
        return kernels.swish(self._normed(kernels, conv_out, weights), Dropout())

    def backward(self, backward: Backward, grad: Tensor, saved: Saved) -> tuple[Tensor, Tensor]:
        conv_out, x, kernels, weights = pop(saved), pop(saved), backward.kernels, backward.weights
        grad, hidden = kernels.swish_backward(grad, self._normed(kernels, conv_out, weights), Dropout(), None)
        norm, sums = norm_of(weights, "depthwise", self.eps), backward.affine_sums("depthwise.norm")
        grad, _, _ = kernels.residual_norm_backward(grad, None, conv_out, None, norm, sums, None, False)
        return self._convolve_backward(backward, grad, x, None), hidden

    def _normed(self, kernels: Kernels, conv_out: Tensor, weights: Tensors) -> Tensor:
        return kernels.residual_norm(conv_out, None, None, norm_of(weights, "depthwise", self.eps), conv_out.dtype)[1]


@dataclass
class BatchNormConvolution(_Convolution):
    """With `ranks`, it makes the same collectives as torch's `SyncBatchNorm`, so other ranks may run that instead.

    Attributes:
        running: given in training. The first forward pass updates them, and a recomputation does not.
        statistics: the moments to normalize by. In training, the first forward pass computes them.
        own_statistics: this rank's part of them.
    """

    running: RunningStatistics | None = None
    ranks: dist.ProcessGroup | None = None
    statistics: Tensor | None = None
    own_statistics: Tensor | None = None

    def forward(self, kernels: Kernels, x: Tensor, weights: Tensors, saved: Saved | None) -> Tensor:
        conv_out, parts = self._convolve(kernels, x, weights, self.running is not None)
        if saved is not None:
            saved += [x, conv_out]
        statistics = self._statistics(kernels, parts)
        return kernels.norm_swish(conv_out, len(x), statistics, norm_of(weights, "depthwise", self.eps))

    def backward(self, backward: Backward, grad: Tensor, saved: Saved) -> tuple[Tensor | Callable[[], Tensor], Tensor]:
        conv_out, x, norm = pop(saved), pop(saved), norm_of(backward.weights, "depthwise", self.eps)
        assert self.statistics is not None
        grad, hidden, own_totals = backward.kernels.norm_swish_backward(
            grad, conv_out, self.statistics, norm, backward.affine_sums("depthwise.norm")
        )
        batch_norm = BatchNormGradient(
            conv_out, self.statistics, norm.weight, None if self.running is None else own_totals
        )
        if self.ranks is None:
            return self._convolve_backward(backward, grad, x, batch_norm), hidden

        def across_ranks() -> Tensor:
            totals = own_totals.clone()
            # Torch reduces only if something before the norm needs a gradient.
            if not all(name.startswith(("depthwise.norm.", *AFTER_BATCH_NORM)) for name in backward.needed):
                dist.all_reduce(totals, group=self.ranks)
            grad_x = self._convolve_backward(backward, grad, x, batch_norm._replace(totals=totals))
            if "depthwise.bias" in backward.needed:
                backward.sums["depthwise.bias"][0] = self._own_bias_gradient(own_totals, totals) * norm.weight
            return grad_x

        return across_ranks, hidden

    def _statistics(self, kernels: Kernels, parts: Tensor | None) -> Tensor:
        if parts is not None and parts.requires_grad:
            if self.ranks is not None:
                raise RuntimeError(
                    "SyncBatchNorm has no second derivative, so a gradient with create_graph=True would be wrong. Use "
                    "sync_batchnorm=false; or, to run stock's code all the same, NEMO_EXT=-encoder."
                )
            return kernels.merge_moments(parts, self.eps, None)
        if self.statistics is None:
            assert parts is not None
            if self.ranks is not None:
                self.own_statistics = kernels.merge_moments(parts, self.eps, None)
                parts = _gather(self.own_statistics, self.ranks)
            self.statistics = kernels.merge_moments(parts, self.eps, self.running)
        return self.statistics

    def _own_bias_gradient(self, own_totals: Tensor, totals: Tensor) -> Tensor:
        """This rank's gradient of the convolution's bias, not yet multiplied by the norm's weight.

        Batch norm cancels that bias, but only the sum over the ranks is zero.
        """
        assert self.statistics is not None and self.own_statistics is not None
        mean, inverse_deviation, count = split_moments(self.statistics)
        own_mean, _, own_count = split_moments(self.own_statistics)
        sum_dy, sum_dy_xmu = totals.view(2, -1)
        through_statistics = torch.addcmul(sum_dy, own_mean - mean, sum_dy_xmu * inverse_deviation.square())
        return (own_totals[: len(mean)] - through_statistics * (own_count / count)) * inverse_deviation


def _gather(moments: Tensor, ranks: dist.ProcessGroup) -> Tensor:
    gathered = moments.new_empty(ranks.size(), len(moments))
    if ranks._get_backend_name() == "gloo":
        dist.all_gather(list(gathered), moments, ranks)
    else:
        # Torch 2.13 renamed it, and warns of the old name.
        getattr(dist, "all_gather_single", dist.all_gather_into_tensor)(gathered.view(1, -1), moments, ranks)
    return gathered
