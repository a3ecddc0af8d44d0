"""The middle of a layer's convolution block: the gate, the depthwise convolution and its norm."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from nemo.collections.asr.parts.submodules.conformer_modules import ConformerConvolution
from torch import Tensor, nn

from nemo_ext.asr.encoder.batch import PackedBatch
from nemo_ext.ops.packed.batch_norm import Moments, normalize_frames, padded_moments
from nemo_ext.ops.packed.kernels import Affine


class NormalizedConvolution:
    """`block` for one batch. Only its first call updates batch norm's statistics, or asks other ranks for theirs."""

    def __init__(self, block: ConformerConvolution, batch: PackedBatch) -> None:
        self.depthwise, self.norm, self.batch = block.depthwise_conv, block.batch_norm, batch
        self.has_run = False
        self.moments: Moments | None = None

    def __call__(self, x: Tensor, convolution: Affine) -> Tensor:
        norm, batch = self.norm, self.batch
        takes_statistics = norm.training and not isinstance(norm, nn.LayerNorm)
        spacing = batch.spacing(self.depthwise._left_padding, self.depthwise._right_padding, takes_statistics)
        if not takes_statistics:
            return self._normalize_each_frame(batch.kernels.gated_depthwise(x, convolution, spacing))
        ranks = _ranks_sharing(norm)
        is_one_frame = len(batch.lengths) * batch.padded_length == 1  # which torch's batch norm refuses
        if batch.on_cpu_path or ranks is not None or is_one_frame:
            seen = batch.kernels.gated_depthwise(x, Affine(convolution.weight, None), spacing)
            y = self._normalize_counting_blanks(seen, len(x), spacing.blanks, ranks)
        else:
            seen = batch.kernels.gated_depthwise(x, convolution, spacing)
            y = self._normalize_with_blanks(seen, len(x), spacing.blanks, convolution.bias)
        self.has_run = True
        return y

    def _normalize_each_frame(self, y: Tensor) -> Tensor:
        norm = self.norm
        if isinstance(norm, nn.LayerNorm):
            return norm(y.to(norm.weight.dtype)).to(y.dtype)
        return F.batch_norm(y, norm.running_mean, norm.running_var, norm.weight, norm.bias, eps=norm.eps)

    def _normalize_with_blanks(self, seen: Tensor, frames: int, blanks: int, bias: Tensor | None) -> Tensor:
        """Torch's batch norm on the frames that stock has, in another order: a few launches, for some wasted bytes."""
        norm, mean, variance = self.norm, self.norm.running_mean, self.norm.running_var
        if blanks:
            seen = F.pad(seen, (0, 0, 0, blanks)) if bias is None else torch.cat([seen, bias.expand(blanks, -1)])
        if self.has_run:
            mean, variance = mean.clone(), variance.clone()
        momentum = 0.0 if self.has_run else _step(norm)
        y = F.batch_norm(seen, mean, variance, norm.weight, norm.bias, True, momentum, norm.eps)
        return y if frames == len(y) else y[:frames].clone()  # A view would keep the blanks for backward.

    def _normalize_counting_blanks(
        self, seen: Tensor, frames: int, blanks: int, ranks: dist.ProcessGroup | None
    ) -> Tensor:
        norm, bias = self.norm, self.depthwise.bias
        if self.moments is None:
            self.moments = padded_moments(seen, blanks, ranks)
            _update_running_statistics(norm, self.moments, bias)
        return normalize_frames(seen, frames, self.moments, Affine(norm.weight, norm.bias), norm.eps, bias, ranks)


@torch.no_grad()
def _update_running_statistics(norm: nn.BatchNorm1d, moments: Moments, omitted_bias: Tensor | None) -> None:
    mean, variance, count = moments
    if omitted_bias is not None:
        mean = mean + omitted_bias
    unbiased, momentum = variance + variance / (count - 1).clamp_(min=1), _step(norm)
    for name, current in (("running_mean", mean), ("running_var", unbiased)):
        running = norm.get_buffer(name)
        # Through `.data`, as torch's kernel does: an earlier pass in evaluation mode may still wait for its backward.
        running.data.lerp_(current.to(running.dtype), momentum)


def _step(norm: nn.BatchNorm1d) -> float:
    """Count a batch, and give its weight in the running statistics."""
    batches = norm.get_buffer("num_batches_tracked").add_(1)
    return 1 / float(batches) if norm.momentum is None else norm.momentum


def _ranks_sharing(norm: nn.Module) -> dist.ProcessGroup | None:
    if not (isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized()):
        return None
    ranks = norm.process_group or dist.group.WORLD
    return ranks if dist.get_world_size(ranks) > 1 else None
