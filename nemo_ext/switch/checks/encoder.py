"""Which encoders the packed path serves. It reads the modules' weights and calls few, so it must know each one."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from nemo.collections.asr.parts.submodules import causal_convs, conformer_modules, multi_head_attention, subsampling
from nemo.collections.asr.parts.utils.activations import Swish
from nemo.collections.common.parts.adapter_modules import LinearAdapter
from nemo.collections.common.parts.utils import activation_registry
from nemo.core.classes.mixins.adapter_mixin_strategies import ResidualAddAdapterStrategy
from torch import Tensor, nn

from nemo_ext.ops.probe_tools import noise
from nemo_ext.switch.checks.rounding import GRADIENT, copy_for_comparing, expect_same, has_coarse_products
from nemo_ext.switch.guard import stock_twin
from nemo_ext.switch.watch import PEFT_STATE, Watch, full_name

_BATCH_NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm)
_LOCAL, _LOCAL_ATTENTION = "rel_pos_local_attn", multi_head_attention.RelPositionMultiHeadAttentionLongformer
_LORA = "peft.tuners.lora.layer.Linear"
_LENGTHS = (21, 16, 3)  # in output frames, less a few input frames; the batch is padded further
_LIVE = (
    *("p", "dropout_rate", "momentum", "layer_drop_probs", "max_audio_length", "interctc_capture_at_layers"),
    *(
        "att_context_size_all",
        "att_context_probs",
        "streaming_cfg",
        "cache_drop_size",
        "adapter_cfg",
        "adapter_strategy",
    ),
)

# The exact types allowed under each attribute name. In subsampling, `conv` is the stack of convolutions.
_KNOWN_TYPES: dict[str, tuple[type, ...]] = {
    "pre_encode": (subsampling.ConvSubsampling,),
    "pos_enc": (
        multi_head_attention.RelPositionalEncoding,
        multi_head_attention.PositionalEncoding,
        multi_head_attention.LocalAttRelPositionalEncoding,
    ),
    "adapter_layer": (nn.ModuleDict,),
    "layers": (nn.ModuleList,),
    "self_attn": (
        multi_head_attention.RelPositionMultiHeadAttention,
        multi_head_attention.MultiHeadAttention,
        _LOCAL_ATTENTION,
    ),
    "conv": (conformer_modules.ConformerConvolution, subsampling.MaskedConvSequential),
    "depthwise_conv": (causal_convs.CausalConv1D,),
    "batch_norm": (*_BATCH_NORMS, nn.LayerNorm),
    "activation": (Swish,),
    **dict.fromkeys(("feed_forward1", "feed_forward2"), (conformer_modules.ConformerFeedForward,)),
    **dict.fromkeys(("pointwise_conv1", "pointwise_conv2"), (nn.Conv1d,)),
    **dict.fromkeys(("dropout", "dropout_emb"), (nn.Dropout,)),
    **dict.fromkeys(("out", "out_proj", "linear1", "linear2", "base_layer"), (nn.Linear,)),
    **dict.fromkeys(("linear_q", "linear_k", "linear_v", "linear_pos", "linear_out"), (nn.Linear,)),
    **dict.fromkeys(("norm_feed_forward1", "norm_self_att", "norm_conv"), (nn.LayerNorm,)),
    **dict.fromkeys(("norm_feed_forward2", "norm_out"), (nn.LayerNorm,)),
}
_KNOWN_MEMBERS: dict[str, tuple[type, ...]] = {
    "layers": (conformer_modules.ConformerLayer,),
    "pre_encode.conv": (nn.Conv2d, causal_convs.CausalConv2D, nn.ReLU),
}


def watch(encoder: Any) -> Watch:
    # Local attention keeps its context in each layer too, and those must agree.
    context = () if encoder.self_attention_model == _LOCAL else ("att_context_size",)
    return Watch({"": encoder}, (*_LIVE, *PEFT_STATE, *context), serves_peft=True)


def unsupported_reason(encoder: Any, watch: Watch) -> str | None:
    if encoder.self_attention_model not in ("rel_pos", "abs_pos", _LOCAL):
        return f"self_attention_model is {encoder.self_attention_model}"
    if encoder.reduction_subsampling is not None:
        return "reduction is set"
    if (kind := getattr(encoder.pre_encode, "_subsampling", "striding")) not in ("striding", "dw_striding"):
        return f"subsampling is {kind}"
    if reason := next(filter(None, (_part_reason(*part) for part in watch.parts.items() if part[0])), None):
        return reason
    is_local = [isinstance(layer.self_attn, _LOCAL_ATTENTION) for layer in encoder.layers]
    if encoder.self_attention_model == _LOCAL:
        return _local_attention_reason(encoder) if all(is_local) else "only some layers have local attention"
    return "only some layers have local attention" if any(is_local) else None


def adapter_strategy_reason(encoder: Any) -> str | None:
    """Strategies are plain objects that a script may change, so this is asked at each call."""
    for layer in encoder.layers._modules.values():
        for name, adapter in layer._modules["adapter_layer"].items() if "adapter_layer" in layer._modules else ():
            if type(strategy := adapter.adapter_strategy) is not ResidualAddAdapterStrategy:
                return f"the strategy of the adapter {name} is a {full_name(type(strategy))}"
            if strategy.l2_lambda > 0:
                return f"the adapter {name} has an l2_lambda, whose penalty counts padded frames"
    return None


def _part_reason(path: str, module: nn.Module) -> str | None:
    *parents, name = path.split(".")
    if "adapter_layer" in parents:
        is_known = type(module) is LinearAdapter if parents[-1] == "adapter_layer" else _takes_single_frames(module)
    elif name.startswith("lora_") or (parents and parents[-1].startswith("lora_")):
        is_known = type(module) in (nn.ModuleDict, nn.ParameterDict, nn.Linear, nn.Dropout, nn.Identity)
    elif full_name(type(module)) == _LORA and _KNOWN_TYPES.get(name) == (nn.Linear,):
        return _lora_reason(path, module)
    else:  # A later NeMo may hold an option that is off as an Identity.
        is_known = type(module) in (_KNOWN_MEMBERS.get(".".join(parents)) or _KNOWN_TYPES.get(name, (nn.Identity,)))
    if not is_known:
        return f"{path} is a {full_name(type(module))}"
    tensors = (*module._parameters.values(), *module._buffers.values())
    if isinstance(module, (*_BATCH_NORMS, nn.LayerNorm)) and any(tensor is None for tensor in tensors):
        return f"{path} has no weights or no running statistics"
    return None


def _takes_single_frames(module: nn.Module) -> bool:
    return type(module) in (nn.Sequential, nn.LayerNorm, nn.Linear, nn.Dropout, *activation_registry.values())


def _lora_reason(path: str, lora: Any) -> str | None:
    if variants := [full_name(type(variant)) for variant in getattr(lora, "lora_variant", {}).values()]:
        return f"{path} has a {variants[0]}"
    if any(getattr(lora, "use_dora", {}).values()) or any(each.bias is not None for each in lora.lora_B.values()):
        return f"{path} is a {_LORA} with DoRA or lora_bias"
    return None


def _local_attention_reason(encoder: Any) -> str | None:
    context = [encoder.pos_enc.left_context, encoder.pos_enc.right_context]
    if any(layer.self_attn.global_tokens > 0 for layer in encoder.layers):
        return "its local attention has global tokens"
    if min(context) < 0 or any(list(layer.self_attn.att_context_size) != context for layer in encoder.layers):
        return "its local attention's context is unlimited, or differs between layers"
    return None


def kernel_failure(encoder: Any, device: torch.device) -> str | None:
    return encoder.kernel_failure()


def compare(encoder: Any, *, watch: Watch, device: torch.device, backend: str) -> None:
    """Outputs, and in training gradients and running statistics, of subsampling and one layer of each structure."""
    stock, is_coarse = stock_twin(encoder), has_coarse_products(device)
    stock.layers = nn.ModuleList({watch.describe(layer): layer for layer in reversed(encoder.layers)}.values())
    stock.att_context_size_all, stock.layer_drop_probs = [stock.att_context_size], [0.0] * len(stock.layers)
    stock.sync_max_audio_length = False

    def results(backend: str, dtype: torch.dtype) -> list[dict[str, Tensor]]:
        ours = functools.partial(encoder.packed_pass, backend=backend, recompute=False, zero_padding=False)
        return [_step(copy_for_comparing(stock, dtype), run) for run in (ours, _stock_pass)]

    expect_same(*results(backend, torch.float32), is_coarse=is_coarse, before_relu=("pre_encode.conv",))
    if is_coarse and device.type in ("cpu", "cuda"):  # The wide bounds could hide a setting that differs a little.
        with torch.no_grad():
            expect_same(*results("torch", torch.float64), is_coarse=False)


def _stock_pass(encoder: Any, features: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    return type(encoder).forward(encoder, audio_signal=features, length=length)


def _step(encoder: Any, run: Callable[..., tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    parameters, factor = dict(encoder.named_parameters()), encoder.subsampling_factor
    like = encoder.pre_encode.out.weight
    features = noise(len(_LENGTHS), encoder._feat_in, (_LENGTHS[0] + 2) * factor, device=like.device).to(like.dtype)
    length = torch.tensor([frames * factor - row for row, frames in enumerate(_LENGTHS)], device=like.device)
    output, encoded_length = run(encoder.train(torch.is_grad_enabled()), features, length)
    results = {"the length": encoded_length.to(like.dtype), "the output": output.detach()}
    if torch.is_grad_enabled():
        upstream = noise(*output.shape, device=like.device).to(output.dtype)
        gradients = torch.autograd.grad(output, list(parameters.values()), upstream, materialize_grads=True)
        results |= {GRADIENT + name: gradient for name, gradient in zip(parameters, gradients, strict=True)}
    return results | {name: buffer for name, buffer in encoder.named_buffers() if ".running_" in name}
