"""Which encoders the packed path serves. It reads the modules' weights and calls few, so it must know each one."""

import functools
import re
from collections.abc import Callable
from typing import Any

import torch
from nemo.collections.asr.parts.submodules import causal_convs, subsampling
from nemo.collections.asr.parts.submodules import conformer_modules as layers
from nemo.collections.asr.parts.submodules import multi_head_attention as attention
from nemo.collections.asr.parts.utils.activations import Swish
from nemo.collections.common.parts.adapter_modules import LinearAdapter
from nemo.collections.common.parts.utils import activation_registry
from nemo.core.classes.mixins.adapter_mixin_strategies import ResidualAddAdapterStrategy
from torch import Tensor, nn

from nemo_ext.ops.backend import noise
from nemo_ext.switch.checks.rounding import copy_for_comparing, expect_same, gradients, has_coarse_products
from nemo_ext.switch.guard import stock_twin
from nemo_ext.switch.watch import PEFT_STATE, Watch, full_name

_BATCH_NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm)
_LOCAL, _LOCAL_ATTENTION = "rel_pos_local_attn", attention.RelPositionMultiHeadAttentionLongformer
_LORA = "peft.tuners.lora.layer.Linear"
_DROPOUTS = re.compile(r"\.(dropout|dropout_emb|lora_dropout\.[^.]+)$")
_LENGTHS = (21, 16, 3)  # in output frames, less a few input frames; the batch is padded further
_LIVE = (
    *("p", "dropout_rate", "momentum", "layer_drop_probs", "max_audio_length", "interctc_capture_at_layers"),
    *("att_context_size_all", "att_context_probs", "streaming_cfg", "cache_drop_size"),
    *("adapter_cfg", "adapter_strategy"),
)
# The comparison checks that each class is in its usual place. It could miss an unknown one: ReLU6 differs only above 6.
_KINDS = {
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.ReLU, Swish, nn.Identity, nn.LayerNorm, *_BATCH_NORMS),
    *(nn.ModuleList, nn.ModuleDict, nn.ParameterDict, causal_convs.CausalConv1D, causal_convs.CausalConv2D),
    *(subsampling.ConvSubsampling, subsampling.MaskedConvSequential),
    *(layers.ConformerLayer, layers.ConformerConvolution, layers.ConformerFeedForward),
    *(attention.MultiHeadAttention, attention.RelPositionMultiHeadAttention, _LOCAL_ATTENTION),
    *(attention.PositionalEncoding, attention.RelPositionalEncoding, attention.LocalAttRelPositionalEncoding),
}
# Adapters are called as they are, on packed frames.
_KINDS_IN_ADAPTERS = {LinearAdapter, nn.Sequential, nn.LayerNorm, nn.Linear, nn.Dropout, *activation_registry.values()}


def watch(encoder: Any) -> Watch:
    # Local attention keeps its context in each layer too, and those must agree.
    context = () if encoder.self_attention_model == _LOCAL else ("att_context_size",)
    return Watch({"": encoder}, (*_LIVE, *PEFT_STATE, *context), serves_peft=True)


def unsupported_reason(encoder: Any, watch: Watch) -> str | None:
    if type(encoder.pre_encode) is not subsampling.ConvSubsampling:
        return f"pre_encode is a {full_name(type(encoder.pre_encode))}"
    if encoder.pre_encode._subsampling not in ("striding", "dw_striding"):
        return f"subsampling is {encoder.pre_encode._subsampling}"
    reasons = (_part_reason(path, part) for path, part in watch.parts.items() if path)
    return next(filter(None, reasons), None) or _local_attention_reason(encoder)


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
    kind, tensors = type(module), (*module._parameters.values(), *module._buffers.values())
    if full_name(kind) == _LORA:
        return _lora_reason(path, module)
    is_known_dropout = kind is nn.Dropout and _DROPOUTS.search(path)  # The comparison runs without them.
    if kind not in (_KINDS_IN_ADAPTERS if ".adapter_layer." in path else _KINDS) and not is_known_dropout:
        return f"{path} is a {full_name(kind)}"
    if kind in (*_BATCH_NORMS, nn.LayerNorm) and any(tensor is None for tensor in tensors):
        return f"{path} has no weights or no running statistics"
    return None


def _lora_reason(path: str, lora: Any) -> str | None:
    if variants := [full_name(type(variant)) for variant in getattr(lora, "lora_variant", {}).values()]:
        return f"{path} has a {variants[0]}"
    if any(getattr(lora, "use_dora", {}).values()) or any(each.bias is not None for each in lora.lora_B.values()):
        return f"{path} is a {_LORA} with DoRA or lora_bias"
    return None


def _local_attention_reason(encoder: Any) -> str | None:
    is_local = encoder.self_attention_model == _LOCAL
    if any(isinstance(layer.self_attn, _LOCAL_ATTENTION) != is_local for layer in encoder.layers):
        return "only some layers have local attention"
    if not is_local:
        return None
    context = [encoder.pos_enc.left_context, encoder.pos_enc.right_context]
    if any(layer.self_attn.global_tokens > 0 for layer in encoder.layers):
        return "its local attention has global tokens"
    if min(context) < 0 or any(list(layer.self_attn.att_context_size) != context for layer in encoder.layers):
        return "its local attention's context is unlimited, or differs between layers"
    return None


def kernel_failure(encoder: Any, device: torch.device) -> str | None:
    return encoder.kernel_failure()


def compare(encoder: Any, *, watch: Watch, device: torch.device, backend: str) -> None:
    """Compare subsampling and one layer of each structure: outputs, and in training gradients and statistics."""
    stock, is_coarse = stock_twin(encoder), has_coarse_products(device)
    stock.layers = nn.ModuleList({watch.describe(layer): layer for layer in reversed(encoder.layers)}.values())
    stock.att_context_size_all, stock.layer_drop_probs = [stock.att_context_size], [0.0] * len(stock.layers)
    stock.sync_max_audio_length = False

    def results(backend: str, reference: Any) -> list[dict[str, Tensor]]:
        ours = functools.partial(encoder.packed_pass, backend=backend, recompute=False, zero_padding=False)
        return [_step(copy_for_comparing(reference), run) for run in (ours, _stock_pass)]

    expect_same(*results(backend, stock), is_coarse=is_coarse, before_relu=("pre_encode.conv",))
    if is_coarse:  # The wide bounds could hide a setting that differs a little.
        exact = copy_for_comparing(stock).to("cpu", torch.float64)  # A device's kernels need not take float64.
        with torch.no_grad():
            expect_same(*results("torch", exact), is_coarse=False)


def _stock_pass(encoder: Any, features: Tensor, length: Tensor) -> tuple[Tensor, Tensor]:
    return type(encoder).forward(encoder, audio_signal=features, length=length)


def _step(encoder: Any, run: Callable[..., tuple[Tensor, Tensor]]) -> dict[str, Tensor]:
    like, factor = encoder.pre_encode.out.weight, encoder.subsampling_factor
    features = noise(len(_LENGTHS), encoder._feat_in, (_LENGTHS[0] + 2) * factor, device=like.device).to(like.dtype)
    length = torch.tensor([frames * factor - row for row, frames in enumerate(_LENGTHS)], device=like.device)
    output, encoded_length = run(encoder.train(torch.is_grad_enabled()), features, length)
    results = {"the length": encoded_length.to(like.dtype), "the output": output.detach()}
    results |= gradients((output * noise(*output.shape, device=like.device)).sum(), dict(encoder.named_parameters()))
    return results | {name: buffer for name, buffer in encoder.named_buffers() if ".running_" in name}
