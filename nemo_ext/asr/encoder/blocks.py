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
from nemo_ext.ops.packed.operands import Dropout, Precision, RunningStatistics, widened
from nemo_ext.ops.packed.products import LowRank, Product

_SEEDS_IN_A_DRAW = 512  # A layer has seven dropouts, and LoRA adds more.


class Seeds:
    """Hands out a pass's dropout seeds. They are drawn from the device's generator, many at once, when needed."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._used = device, 0
        self._seeds: Tensor | None = None

    def dropout(self, rate: float, is_training: bool) -> Dropout:
        if not (rate and is_training):
            return Dropout()
        if self._seeds is None or self._used == _SEEDS_IN_A_DRAW:
            self._seeds, self._used = torch.randint(2**62, (_SEEDS_IN_A_DRAW,), device=self._device), 0
        self._used += 1
        return Dropout.at_rate(rate, self._seeds, self._used - 1)

    def like(self, module: nn.Dropout | nn.Identity) -> Dropout:
        return Dropout() if isinstance(module, nn.Identity) else self.dropout(module.p, module.training)


def subsampling_weights(module: ConvSubsampling, precision: Precision) -> Weights:
    weights, stage = Weights({}, {}), -1
    for conv in module.conv:
        if isinstance(conv, nn.Conv2d) and conv.kernel_size == (1, 1):
            for kind, parameter in conv.named_parameters():
                weights.cast[f"pointwise{stage}.{kind}"] = [parameter], precision.products
        elif isinstance(conv, nn.Conv2d):
            stage += 1
            _add_plain(weights, f"strided{stage}", conv)
    return weights


def describe_layer(
    layer: ConformerLayer, layout: Layout, positions: Tensor | None, precision: Precision, seeds: Seeds
) -> tuple[Layer, Weights]:
    """Its dropouts take their seeds in the order in which stock's layer calls them."""
    weights, attention, conv, residual_dropout = Weights({}, {}), layer.self_attn, layer.conv, layer.dropout

    def product(name: str, linears: list[Any], dtype: torch.dtype) -> Product:
        """Of several `linears`, side by side."""
        low_ranks = _add_low_ranks(weights, name, linears, dtype, seeds)
        weights.cast[name] = [linear.weight for linear in linears], dtype
        return Product(name, low_ranks)

    def opening(name: str, norm: nn.LayerNorm, linears: list[Any], dtype: torch.dtype) -> Product:
        _add_plain(weights, f"{name}.norm", norm)
        if (biases := [linear.bias for linear in linears])[0] is not None:
            weights.cast[f"{name}.up.bias"] = biases, dtype
        return product(f"{name}.up.weight", linears, dtype)

    def branch(up: Product, middle: Middle, down: Any, norm: nn.LayerNorm, factor: float = 1.0) -> Branch:
        if (bias := down.bias) is not None:
            weights.plain[f"{middle.name}.down.bias"] = bias  # The next kernel adds it.
        closing = product(f"{middle.name}.down.weight", [down], weights.cast[up.weight][1])
        return Branch(up, middle, closing, norm.eps, seeds.like(residual_dropout), factor)

    def feed_forward(name: str, module: Any, norm: nn.LayerNorm) -> Branch:
        up = opening(name, norm, [module.linear1], precision.products)
        return branch(up, FeedForward(name, seeds.like(module.dropout)), module.linear2, norm, layer.fc_factor)

    def attend(norm: nn.LayerNorm) -> Branch:
        projections, out = [attention.linear_q, attention.linear_k, attention.linear_v], attention.linear_out
        up, projection = opening("attention", norm, projections, precision.attention), Product("positions")
        if positions is not None:
            projection = product("positions", [attention.linear_pos], precision.attention)
            weights.plain.update(u=attention.pos_bias_u, v=attention.pos_bias_v)
        if attention.use_pytorch_sdpa:
            dropout = seeds.dropout(attention.dropout_rate, attention.training)
        else:
            dropout = seeds.like(attention.dropout)
        keeps_context = is_lora(out) or out.weight.requires_grad
        middle = Attention("attention", layout, attention.h, dropout, positions, projection, keeps_context)
        return branch(up, middle, out, norm)

    def convolve(norm: nn.LayerNorm) -> Branch:
        _add_plain(weights, "depthwise", conv.depthwise_conv)
        _add_plain(weights, "depthwise.norm", conv.batch_norm)
        up = opening("conv", norm, [conv.pointwise_conv1], precision.products)
        return branch(up, _convolution(conv, layout), conv.pointwise_conv2, norm)

    branches = [
        feed_forward("feed_forward1", layer.feed_forward1, layer.norm_feed_forward1),
        attend(layer.norm_self_att),
        convolve(layer.norm_conv),
        feed_forward("feed_forward2", layer.feed_forward2, layer.norm_feed_forward2),
    ]
    _add_plain(weights, "out.norm", layer.norm_out)
    return Layer(branches, layer.norm_out.eps), weights


def is_lora(module: nn.Module) -> bool:
    """Whether it is one of peft's LoRA layers, whose `weight` and `bias` are those of the layer that it wraps."""
    return "lora_A" in module._modules


def _add_low_ranks(weights: Weights, name: str, linears: list[Any], dtype: torch.dtype, seeds: Seeds) -> list[LowRank]:
    """The adapters that peft's own `forward` would apply now."""
    terms: list[LowRank] = []
    for index, linear in enumerate(linears):
        if not is_lora(linear):
            continue
        if linear.disable_adapters and linear.merged:
            linear.unmerge()
        if linear.disable_adapters or linear.merged:
            continue
        columns = slice(index * linear.out_features, (index + 1) * linear.out_features)
        for adapter in filter(linear.lora_A.__contains__, linear.active_adapters):
            a, b = f"{name}.{len(terms)}.A", f"{name}.{len(terms)}.B"
            weights.cast[a], weights.cast[b] = (
                ([linear.lora_A[adapter].weight], dtype),
                ([linear.lora_B[adapter].weight], dtype),
            )
            terms.append(LowRank(a, b, columns, linear.scaling[adapter], seeds.like(linear.lora_dropout[adapter])))
    return terms


def _add_plain(weights: Weights, name: str, module: Any) -> None:
    weights.plain[f"{name}.weight"] = module.weight
    if (bias := module.bias) is not None:
        weights.plain[f"{name}.bias"] = bias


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
