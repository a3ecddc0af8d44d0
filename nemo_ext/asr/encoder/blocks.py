"""Stock's modules, described as the blocks of `ops.packed`. A description holds all that a backward pass will read."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from nemo.collections.asr.parts.submodules.conformer_modules import ConformerLayer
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
            for kind, tensor in zip(("weight", "bias"), _weight_and_bias(conv), strict=True):
                if tensor is not None:
                    weights.cast[f"pointwise{stage}.{kind}"] = [tensor], precision.products
        elif isinstance(conv, nn.Conv2d):
            stage += 1
            _add_plain(weights, f"strided{stage}", conv)
    return weights


def describe_layer(
    layer: ConformerLayer, layout: Layout, positions: Tensor | None, precision: Precision, seeds: Seeds
) -> tuple[Layer, Weights]:
    """The layer's blocks and weights. Dropouts take their seeds in the order in which stock calls them."""
    weights, parts = Weights({}, {}), _children(layer)

    def product(name: str, linears: list[Any], dtype: torch.dtype) -> tuple[Product, Sequence[Any]]:
        """One product for all of `linears`, with their weights concatenated, and their biases."""
        low_ranks = _add_low_ranks(weights, name, linears, dtype, seeds) if any(map(is_lora, linears)) else []
        matrices, biases = zip(*map(_weight_and_bias, linears), strict=True)
        weights.cast[name] = matrices, dtype
        return Product(name, low_ranks), biases

    def norm_linear(name: str, norm: nn.LayerNorm, linears: list[Any], dtype: torch.dtype) -> Product:
        _add_plain(weights, f"{name}.norm", norm)
        up, biases = product(f"{name}.up.weight", linears, dtype)
        if biases[0] is not None:
            weights.cast[f"{name}.up.bias"] = biases, dtype
        return up

    def branch(up: Product, middle: Middle, linear: Any, norm: nn.LayerNorm, factor: float = 1.0) -> Branch:
        down, (bias,) = product(f"{middle.name}.down.weight", [linear], weights.cast[up.weight][1])
        if bias is not None:
            weights.plain[f"{middle.name}.down.bias"] = bias  # The next kernel adds it.
        return Branch(up, middle, down, norm.eps, seeds.like(parts["dropout"]), factor)

    def feed_forward(name: str) -> Branch:
        own, norm = _children(parts[name]), parts[f"norm_{name}"]
        up = norm_linear(name, norm, [own["linear1"]], precision.products)
        return branch(up, FeedForward(name, seeds.like(own["dropout"])), own["linear2"], norm, layer.fc_factor)

    def attention(module: Any, norm: nn.LayerNorm) -> Branch:
        own, projection = _children(module), Product("positions")
        up = norm_linear("attention", norm, [own["linear_q"], own["linear_k"], own["linear_v"]], precision.attention)
        if positions is not None:
            projection, _ = product("positions", [own["linear_pos"]], precision.attention)
            weights.plain["u"], weights.cast["v"] = module.pos_bias_u, ([module.pos_bias_v], precision.attention)
        if module.use_pytorch_sdpa:
            dropout = seeds.dropout(module.dropout_rate, module.training)
        else:
            dropout = seeds.like(own["dropout"])
        keeps_context = is_lora(out := own["linear_out"]) or out.weight.requires_grad
        middle = Attention("attention", layout, module.h, dropout, positions, projection, keeps_context)
        return branch(up, middle, out, norm)

    def convolution(own: dict[str, Any], norm: nn.LayerNorm) -> Branch:
        _add_plain(weights, "depthwise", own["depthwise_conv"])
        _add_plain(weights, "depthwise.norm", own["batch_norm"])
        up = norm_linear("conv", norm, [own["pointwise_conv1"]], precision.products)
        middle = _convolution(own["depthwise_conv"]._left_padding, own["batch_norm"], layout)
        return branch(up, middle, own["pointwise_conv2"], norm)

    branches = [
        feed_forward("feed_forward1"),
        attention(parts["self_attn"], parts["norm_self_att"]),
        convolution(_children(parts["conv"]), parts["norm_conv"]),
        feed_forward("feed_forward2"),
    ]
    if not weights.cast["feed_forward2.up.weight"][0][0].requires_grad:
        # Frozen layers often mean that memory is short. Repeating this product saves a sixth of what a layer keeps.
        branches[-1] = branches[-1]._replace(repeats_up=True)
    _add_plain(weights, "out.norm", parts["norm_out"])
    return Layer(branches, parts["norm_out"].eps, getattr(branches[2].middle, "ranks", None) is not None), weights


def _children(module: Any) -> dict[str, Any]:
    """A module's attributes go through Python's `__getattr__`, which is slow enough to show in the host's time."""
    return module._modules


def _weight_and_bias(module: Any) -> tuple[Tensor, Tensor | None]:
    """From `_parameters`, which is faster, unless FSDP or LoRA keeps them elsewhere."""
    own = module._parameters
    return (own["weight"], own["bias"]) if "weight" in own and "bias" in own else (module.weight, module.bias)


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
    weights.plain[f"{name}.weight"], bias = _weight_and_bias(module)
    if bias is not None:
        weights.plain[f"{name}.bias"] = bias


def _convolution(left: int, norm: Any, layout: Layout) -> Middle:
    common = ("conv", layout, left, norm.eps)
    if isinstance(norm, nn.LayerNorm):
        return LayerNormConvolution(*common)
    mean, variance, batches = norm.running_mean, norm.running_var, norm.num_batches_tracked
    if not norm.training:
        inverse_deviation = (widened(variance) + norm.eps).rsqrt_()
        # The last cell is the count, which constant statistics never use.
        return BatchNormConvolution(*common, statistics=torch.cat([mean, inverse_deviation, inverse_deviation[:1]]))
    if not norm.track_running_stats:  # As NeMo leaves it for adapters. The kernels then update copies.
        mean, variance, batches = mean.clone(), variance.clone(), batches.clone()
    momentum = 1 / (int(batches) + 1) if norm.momentum is None else norm.momentum
    return BatchNormConvolution(*common, RunningStatistics(mean, variance, batches, momentum), _ranks_sharing(norm))


def _ranks_sharing(norm: nn.Module) -> dist.ProcessGroup | None:
    if not (isinstance(norm, nn.SyncBatchNorm) and dist.is_initialized()):
        return None
    ranks = norm.process_group or dist.group.WORLD
    return ranks if dist.get_world_size(ranks) > 1 else None
