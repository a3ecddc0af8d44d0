"""Stock's modules, described as the blocks of `ops.packed`. A description holds all that a backward pass will read."""

from typing import Any

import torch
import torch.distributed as dist
from nemo.collections.asr.parts.submodules.conformer_modules import ConformerConvolution, ConformerLayer
from nemo.collections.asr.parts.submodules.subsampling import ConvSubsampling
from torch import Tensor, nn

from nemo_ext.ops.packed.convolution import BatchNormConvolution, LayerNormConvolution
from nemo_ext.ops.packed.function import Weights
from nemo_ext.ops.packed.layer import Attention, Branch, FeedForward, Layer, Middle
from nemo_ext.ops.packed.layout import Layout
from nemo_ext.ops.packed.operands import Dropout, Precision, RunningStatistics
from nemo_ext.ops.packed.reference import widened

_DROPOUTS_IN_A_LAYER = 7


class Seeds:
    """Hands out a pass's dropout seeds. They are one draw from the device's generator, made only if any is used."""

    def __init__(self, layers: int, device: torch.device) -> None:
        self._count, self._device, self._used = layers * _DROPOUTS_IN_A_LAYER, device, 0
        self._seeds: Tensor | None = None

    def dropout(self, rate: float, is_training: bool) -> Dropout:
        if not (rate and is_training):
            return Dropout()
        if self._seeds is None:
            self._seeds = torch.randint(2**62, (self._count,), device=self._device)
        self._used += 1
        return Dropout.at_rate(rate, self._seeds, self._used - 1)

    def like(self, module: nn.Dropout) -> Dropout:
        return self.dropout(module.p, module.training)


def subsampling_weights(module: ConvSubsampling, precision: Precision) -> Weights:
    weights, stage = Weights({}, {}), -1
    _add_product(weights, "out", [module.out], precision.products)
    for conv in module.conv:
        if isinstance(conv, nn.Conv2d) and conv.kernel_size == (1, 1):
            _add_product(weights, f"pointwise{stage}", [conv], precision.products)
        elif isinstance(conv, nn.Conv2d):
            stage += 1
            _add_plain(weights, f"strided{stage}", conv)
    return weights


def layer_weights(layer: ConformerLayer, precision: Precision, is_relative: bool) -> Weights:
    first, attention, conv, second = layer.feed_forward1, layer.self_attn, layer.conv, layer.feed_forward2
    weights, projections = Weights({}, {}), [attention.linear_q, attention.linear_k, attention.linear_v]
    for name, norm, ups, down, dtype in (
        ("feed_forward1", layer.norm_feed_forward1, [first.linear1], first.linear2, precision.products),
        ("attention", layer.norm_self_att, projections, attention.linear_out, precision.attention),
        ("conv", layer.norm_conv, [conv.pointwise_conv1], conv.pointwise_conv2, precision.products),
        ("feed_forward2", layer.norm_feed_forward2, [second.linear1], second.linear2, precision.products),
    ):
        _add_plain(weights, f"{name}.norm", norm)
        _add_product(weights, f"{name}.up", ups, dtype)
        weights.cast[f"{name}.down.weight"] = (down.weight,), dtype
        if (bias := down.bias) is not None:
            weights.plain[f"{name}.down.bias"] = bias  # The next kernel adds it.
    _add_plain(weights, "depthwise", conv.depthwise_conv)
    _add_plain(weights, "depthwise.norm", conv.batch_norm)
    _add_plain(weights, "out.norm", layer.norm_out)
    if is_relative:
        weights.cast["positions"] = (attention.linear_pos.weight,), precision.attention
        weights.plain.update(u=attention.pos_bias_u, v=attention.pos_bias_v)
    return weights


def _add_plain(weights: Weights, name: str, module: Any) -> None:
    weights.plain[f"{name}.weight"] = module.weight
    if (bias := module.bias) is not None:
        weights.plain[f"{name}.bias"] = bias


def _add_product(weights: Weights, name: str, modules: list[Any], dtype: torch.dtype) -> None:
    weights.cast[f"{name}.weight"] = [module.weight for module in modules], dtype
    if (biases := [module.bias for module in modules])[0] is not None:
        weights.cast[f"{name}.bias"] = biases, dtype


def layer_block(layer: ConformerLayer, layout: Layout, positions: Tensor | None, seeds: Seeds) -> Layer:
    """Its dropouts take their seeds in the order in which stock's layer calls them."""
    attention, residual_dropout = layer.self_attn, layer.dropout

    def branch(middle: Middle, norm: nn.LayerNorm, factor: float = 1.0) -> Branch:
        return Branch(middle, norm.eps, seeds.like(residual_dropout), factor)

    def feed_forward(name: str, module: Any, norm: nn.LayerNorm) -> Branch:
        return branch(FeedForward(name, seeds.like(module.dropout)), norm, layer.fc_factor)

    branches = [feed_forward("feed_forward1", layer.feed_forward1, layer.norm_feed_forward1)]
    if attention.use_pytorch_sdpa:
        dropout = seeds.dropout(attention.dropout_rate, attention.training)
    else:
        dropout = seeds.like(attention.dropout)
    branches.append(branch(Attention("attention", layout, attention.h, positions, dropout), layer.norm_self_att))
    branches.append(branch(_convolution(layer.conv, layout), layer.norm_conv))
    branches.append(feed_forward("feed_forward2", layer.feed_forward2, layer.norm_feed_forward2))
    return Layer(branches, layer.norm_out.eps)


def _convolution(module: ConformerConvolution, layout: Layout) -> Middle:
    norm = module.batch_norm
    common = ("conv", layout, module.depthwise_conv._left_padding, norm.eps)
    if isinstance(norm, nn.LayerNorm):
        return LayerNormConvolution(*common)
    mean, variance, batches = norm.running_mean, norm.running_var, norm.num_batches_tracked
    if not norm.training:
        inverse_deviation = (widened(variance) + norm.eps).rsqrt_()
        # The last cell is the count, which constant statistics never use.
        return BatchNormConvolution(*common, statistics=torch.cat([mean, inverse_deviation, inverse_deviation[:1]]))
    momentum = 1 / (int(batches) + 1) if norm.momentum is None else norm.momentum
    return BatchNormConvolution(*common, RunningStatistics(mean, variance, batches, momentum), _ranks_sharing(norm))


def _ranks_sharing(norm: nn.Module) -> dist.ProcessGroup | None:
    if not (isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized()):
        return None
    ranks = norm.process_group or dist.group.WORLD
    return ranks if dist.get_world_size(ranks) > 1 else None
