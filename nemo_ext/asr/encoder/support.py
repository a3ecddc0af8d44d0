"""Which encoders the packed path serves. It reads the modules' weights and calls none, so it must know each one."""

import functools
import inspect

from nemo.collections.asr.modules import ConformerEncoder
from nemo.collections.asr.parts.submodules import causal_convs, conformer_modules, multi_head_attention, subsampling
from nemo.collections.asr.parts.utils.activations import Swish
from torch import nn

BATCH_NORMS = (nn.BatchNorm1d, nn.SyncBatchNorm)

_KNOWN_ARGUMENTS = {
    "self",
    *("feat_in", "feat_out", "n_layers", "d_model", "ff_expansion_factor", "use_bias", "sync_max_audio_length"),
    *("subsampling", "subsampling_factor", "subsampling_conv_chunking_factor", "subsampling_conv_channels"),
    *("causal_downsampling", "reduction", "reduction_position", "reduction_factor"),
    *("self_attention_model", "n_heads", "xscaling", "untie_biases", "pos_emb_max_len"),
    *("att_context_size", "att_context_probs", "att_context_style", "att_chunk_context_size"),
    *("global_tokens", "global_tokens_spacing", "global_attn_separate"),
    *("use_pytorch_sdpa", "use_pytorch_sdpa_backends"),
    *("conv_kernel_size", "conv_norm_type", "conv_context_size", "conv_context_style"),
    *("dropout", "dropout_pre_encoder", "dropout_emb", "dropout_att"),
    *("stochastic_depth_drop_prob", "stochastic_depth_mode", "stochastic_depth_start_layer"),
}

# The exact types allowed under each attribute name. In subsampling, `conv` is the stack of convolutions.
_KNOWN_TYPES: dict[str, tuple[type, ...]] = {
    "pre_encode": (subsampling.ConvSubsampling,),
    "pos_enc": (multi_head_attention.RelPositionalEncoding, multi_head_attention.PositionalEncoding),
    "layers": (nn.ModuleList,),
    "self_attn": (multi_head_attention.RelPositionMultiHeadAttention, multi_head_attention.MultiHeadAttention),
    "conv": (conformer_modules.ConformerConvolution, subsampling.MaskedConvSequential),
    "depthwise_conv": (causal_convs.CausalConv1D,),
    "batch_norm": (*BATCH_NORMS, nn.LayerNorm),
    "activation": (Swish,),
    **dict.fromkeys(("feed_forward1", "feed_forward2"), (conformer_modules.ConformerFeedForward,)),
    **dict.fromkeys(("pointwise_conv1", "pointwise_conv2"), (nn.Conv1d,)),
    **dict.fromkeys(("dropout", "dropout_emb"), (nn.Dropout,)),
    **dict.fromkeys(("out", "out_proj", "linear1", "linear2"), (nn.Linear,)),
    **dict.fromkeys(("linear_q", "linear_k", "linear_v", "linear_pos", "linear_out"), (nn.Linear,)),
    **dict.fromkeys(("norm_feed_forward1", "norm_self_att", "norm_conv"), (nn.LayerNorm,)),
    **dict.fromkeys(("norm_feed_forward2", "norm_out"), (nn.LayerNorm,)),
}
_KNOWN_MEMBERS: dict[type, tuple[type, ...]] = {
    nn.ModuleList: (conformer_modules.ConformerLayer,),
    subsampling.MaskedConvSequential: (nn.Conv2d, causal_convs.CausalConv2D, nn.ReLU),
}


def why_unsupported(encoder: ConformerEncoder) -> str | None:
    """What about `encoder`, as it is now, only stock's code can run."""
    if unknown := unknown_arguments():
        return f"this NeMo's ConformerEncoder has arguments that it does not know ({', '.join(unknown)})"
    if encoder.self_attention_model not in ("rel_pos", "abs_pos"):
        return f"self_attention_model is {encoder.self_attention_model}"
    if encoder.reduction_subsampling is not None:
        return "reduction is set"
    kind = getattr(encoder.pre_encode, "_subsampling", "striding")
    if kind not in ("striding", "dw_striding"):
        return f"subsampling is {kind}"
    if any(hasattr(layer, "adapter_layer") for layer in encoder.layers):
        return "it has adapters"
    return _why_foreign(encoder, "")


@functools.cache
def unknown_arguments() -> list[str]:
    return sorted(set(inspect.signature(ConformerEncoder.__init__).parameters) - _KNOWN_ARGUMENTS)


def _why_foreign(parent: nn.Module, prefix: str) -> str | None:
    members = _KNOWN_MEMBERS.get(type(parent))
    for name, module in parent._modules.items():
        if module is None:
            continue
        if type(module) not in (members or _KNOWN_TYPES.get(name, ())):
            return f"{prefix}{name} is a {type(module).__name__}"
        hooks = module._forward_hooks or module._forward_pre_hooks or module._backward_hooks
        if hooks or module._backward_pre_hooks or "forward" in vars(module):
            return f"{prefix}{name} has a hook, which the packed path would not call"
        if isinstance(module, BATCH_NORMS) and not (module.affine and module.track_running_stats):
            return f"{prefix}{name} has no weights or no running statistics"
        if module._modules and (reason := _why_foreign(module, f"{prefix}{name}.")):
            return reason
    return None
