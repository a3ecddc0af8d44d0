"""The packed forward pass of a whole encoder: pack once in subsampling, and pad once at the end."""

import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from nemo.collections.asr.modules import ConformerEncoder
from nemo.collections.asr.parts.submodules.subsampling import ConvSubsampling
from nemo.utils import avoid_float16_autocast_context
from torch import Tensor, nn

from nemo_ext.asr.encoder.blocks import Seeds, describe_layer, subsampling_weights
from nemo_ext.asr.encoder.memory import blocks_to_recompute
from nemo_ext.asr.encoder.padded_frames import PaddedLayout
from nemo_ext.ops.activation_budget import ActivationBudget, Recompute
from nemo_ext.ops.packed import KERNEL_SET, Variant, choose_kernels
from nemo_ext.ops.packed.function import SharedCasts, run
from nemo_ext.ops.packed.layout import UNLIMITED, Layout, Strides, Window
from nemo_ext.ops.packed.operands import Precision
from nemo_ext.ops.packed.reference import REFERENCE, Kernels
from nemo_ext.ops.packed.subsampling import Subsampling

# Cells of subsampling's first activation in one piece. Above the GPU's limit, cuDNN overflows its indices.
_PIECE_ON_CPU, _PIECE_ON_GPU = 2**23, 2**30
_LOCAL = "rel_pos_local_attn"


def encode(
    encoder: ConformerEncoder,
    features: Tensor,
    length: Tensor | None,
    *,
    backend: str,
    recompute: Recompute,
    activation_budget: str | int | None = None,
    bypass_pre_encode: bool = False,
    zero_padding: bool = True,
    may_drop_out: bool = True,
) -> tuple[Tensor, Tensor]:
    """Stock's `forward` for an encoder that the packed path serves. With `zero_padding`, padded frames are zero.

    Modules that take one frame at a time, such as linear adapters and the projections at either end, are called on the
    packed frames as they are.
    """
    device, variant = features.device, _variant(encoder)
    kernels, precision = choose_kernels(backend, device, variant), variant.precision
    time = features.shape[1 if bypass_pre_encode else 2]
    lengths = _read_lengths(encoder, features, length, time)
    is_for_cpu = device.type == "cpu" and backend in ("auto", "numba")
    strides = Strides(0) if bypass_pre_encode else _strides(encoder.pre_encode, features, lengths, is_for_cpu)
    layout = Layout.plan(lengths, (len(features), time), strides, _draw_window(encoder), device)
    if not zero_padding:  # Frames that bypass subsampling bring padding of their own.
        reach = max(layer.conv.depthwise_conv._left_padding for layer in encoder.layers)
        varies_with_time = may_drop_out or not variant.is_relative
        layout = PaddedLayout.extending(layout, time if bypass_pre_encode else reach, varies_with_time)
    budget = ActivationBudget.from_options(recompute, activation_budget)
    recomputed = blocks_to_recompute(encoder, budget, layout, kernels, variant)
    encoded_length, seeds, captured_layers = layout.reported_lengths.clone(), Seeds(device), _captured_layers(encoder)

    if bypass_pre_encode:
        x = features.flatten(0, 1).index_select(0, layout.places)
    else:
        x = _subsample(encoder.pre_encode, features, layout, kernels, precision, recomputed > 0)
    x, positions = _encode_positions(encoder, x.to(precision.stream), layout, precision)
    casts = SharedCasts()
    for index, (layer, drop_probability) in enumerate(zip(encoder.layers, encoder.layer_drop_probs, strict=False)):
        block, weights = describe_layer(layer, layout, positions, precision, seeds)
        block = layout.masking(block) if isinstance(layout, PaddedLayout) else block
        before, x = x, run(block, kernels, x, weights, casts, recompute=index + 1 < recomputed)
        if "adapter_layer" in layer._modules and layer.is_adapter_available():
            x = layer.forward_enabled_adapters({"x": x, "loc": "post"})["x"].to(precision.stream)
        if _is_access_enabled(layer) and layer.access_cfg.get("save_encoder_tensors"):
            layer.register_accessible_tensor(name="encoder", tensor=layout.pad(x))
        if encoder.training and drop_probability > 0:
            # A dropped layer has still run, as stock's has: its statistics are updated, and its weights get zeros.
            is_dropped = bool(torch.rand(1) < drop_probability)
            x = before + (x - before) * (0.0 if is_dropped else 1 / (1 - drop_probability))
        if index in captured_layers:
            encoder.register_accessible_tensor(f"interctc/layer_output_{index}", _output(encoder, x, layout))
            encoder.register_accessible_tensor(f"interctc/layer_length_{index}", encoded_length)
    casts.release()
    return _output(encoder, x, layout), encoded_length


def unavailable_reason(encoder: ConformerEncoder, backend: str) -> str | None:
    """Why `auto` has no kernels for this encoder on its accelerator, where plain torch is slower than stock."""
    weight, variant = encoder.pre_encode.out.weight, _variant(encoder)
    if backend != "auto" or weight.is_cpu or choose_kernels(backend, weight.device, variant) is not REFERENCE:
        return None
    return KERNEL_SET.failure(backend, weight.device) or f"it has no kernels for {weight.dtype} on {weight.device.type}"


def _variant(encoder: ConformerEncoder) -> Variant:
    """What the kernels are compiled for."""
    layer = encoder.layers[0]
    depthwise, norm, linear = layer.conv.depthwise_conv, layer.conv.batch_norm, layer.feed_forward1.linear1
    return Variant(
        precision=_precision(encoder.pre_encode.out.weight),
        width=linear.in_features,
        hidden=linear.out_features,
        heads=layer.self_attn.h,
        taps=depthwise.kernel_size[0],
        left=depthwise._left_padding,
        mels=encoder._feat_in,
        channels=encoder.pre_encode.conv[0].out_channels,
        padding=2 if encoder.pre_encode.is_causal else 1,
        has_bias=linear.bias is not None,
        is_relative=encoder.self_attention_model != "abs_pos",
        has_dropout=layer.training,
        has_batch_statistics=norm.training and not isinstance(norm, nn.LayerNorm),
        needs_backward=torch.is_grad_enabled(),
    )


def _precision(weight: Tensor) -> Precision:
    device = weight.device.type
    is_cast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    if not is_cast or weight.dtype == torch.float64:
        return Precision(weight.dtype, weight.dtype, weight.dtype)
    products = torch.get_autocast_dtype(device)
    with avoid_float16_autocast_context():
        attention = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else torch.float32
    return Precision(weight.dtype, products, attention)


def _read_lengths(encoder: ConformerEncoder, features: Tensor, length: Tensor | None, time: int) -> np.ndarray:
    """The lengths on the host: the pass's only sync. It also grows all ranks' position tables alike, for DDP."""
    if length is None:
        length = torch.full((len(features),), features.shape[2])
    if encoder.sync_max_audio_length and dist.is_initialized():
        # Stock's own collective, so a rank that runs stock's code meets it too.
        longest = torch.full((1,), time, dtype=torch.float32, device=features.device)
        dist.all_reduce(longest, op=dist.ReduceOp.MAX)
        *lengths, time = torch.cat([length.to(longest.device, non_blocking=True).long(), longest.long()]).tolist()
    else:
        lengths = length.tolist()
    if time > encoder.max_audio_length:
        encoder.set_max_audio_length(time)
    return np.array(lengths, np.int64)


def _strides(module: ConvSubsampling, features: Tensor, lengths: np.ndarray, is_for_cpu: bool) -> Strides:
    padding = 2 if module.is_causal else 1
    cells_per_frame = module.conv[0].out_channels * (features.shape[1] + padding) / 4
    piece_frames = int((_PIECE_ON_CPU if is_for_cpu else _PIECE_ON_GPU) / cells_per_frame)
    if module.subsampling_conv_chunking_factor > 1:
        piece_frames = min(piece_frames, int(lengths.sum()) // module.subsampling_conv_chunking_factor + 1)
    return Strides(module._sampling_num, padding, piece_frames)


def _draw_window(encoder: ConformerEncoder) -> Window:
    context = encoder.att_context_size
    if encoder.training and len(encoder.att_context_size_all) > 1:
        context = random.choices(encoder.att_context_size_all, weights=encoder.att_context_probs)[0]
    if encoder.self_attention_model == _LOCAL:
        return Window(encoder.pos_enc.left_context, encoder.pos_enc.right_context)
    return _window(encoder.att_context_style, context)


def _window(style: str, context: Sequence[int]) -> Window:
    """What stock's attention mask lets a query see."""
    if style == "chunked_limited_with_rc" and sum(context) != -3:
        left, chunk, right = context
        if chunk < 1:
            raise AssertionError(f"the chunk size in att_context_size={list(context)} must be at least 1.")
        return Window(left, right, chunk)
    if style not in ("regular", "chunked_limited"):
        return Window()
    left, right = (UNLIMITED if size < 0 else size for size in context[:2])
    if style == "regular" or right == UNLIMITED:
        return Window(left, right)
    chunk = right + 1
    return Window(min((10_000 if left == UNLIMITED else left // chunk) * chunk, UNLIMITED), 0, chunk)


def _subsample(
    module: ConvSubsampling, features: Tensor, layout: Layout, kernels: Kernels, precision: Precision, recompute: bool
) -> Tensor:
    weights, frames = subsampling_weights(module, precision), features.mT.flatten(0, 1)
    parts, casts = [], SharedCasts()
    for piece in layout.pieces:
        x = frames.index_select(0, piece.sources).to(precision.products).index_fill_(0, piece.gaps[0].times, 0)
        x = run(Subsampling(piece, layout.strides.padding), kernels, x, weights, casts, recompute=recompute)
        parts.append(module.out(x.relu_().flatten(1)))
    casts.release()
    real = parts[0] if len(parts) == 1 else torch.cat(parts)
    if isinstance(layout, PaddedLayout):
        return layout.with_padded_frames(real, module.out(x.new_zeros(1, module.out.in_features)))
    return real


def _encode_positions(
    encoder: ConformerEncoder, x: Tensor, layout: Layout, precision: Precision
) -> tuple[Tensor, Tensor | None]:
    """The first layer's input, and the relative position encodings, which are None for absolute positions."""
    module, is_relative = encoder.pos_enc, encoder.self_attention_model != "abs_pos"
    table = _local_positions(module) if encoder.self_attention_model == _LOCAL else module.pe[0]
    centre, time = len(table) // 2, layout.padded_length
    positions = table[centre - layout.centre : centre + layout.ahead + 1] if is_relative else table[:time]
    if module.dropout_emb is not None:
        positions = module.dropout_emb(positions)
    if module.xscale:
        x = x * module.xscale
    if is_relative:
        return module.dropout(x), F.pad(positions.to(precision.attention), (0, 0, 0, layout.offsets - len(positions)))
    return module.dropout(x + positions.index_select(0, layout.places % time).to(x.dtype)), None


def _local_positions(module: Any) -> Tensor:
    """The encoding that stock's local attention gives each offset, with offset 0 in the middle.

    Stock lines its encodings up with the two ends of the wider context. If the contexts differ, that shifts those of
    the narrower side, and leaves some offsets with none. Trained models expect it.
    """
    left, right = module.left_context, module.right_context
    behind, ahead = module.pe[0, :left], module.pe[0, left : left + right + 1]
    return torch.cat([behind, behind.new_zeros(abs(left - right), behind.shape[1]), ahead])


def _is_access_enabled(module: ConformerEncoder | nn.Module) -> bool:
    return module.is_access_enabled(vars(module).get("model_guid"))  # type: ignore[operator]


def _captured_layers(encoder: ConformerEncoder) -> list[int]:
    """The layers whose outputs InterCTC, or a multi-layer feature extractor, has asked for."""
    if not _is_access_enabled(encoder):
        return []
    if encoder.interctc_capture_at_layers is None:
        encoder.interctc_capture_at_layers = encoder.access_cfg.get("interctc", {}).get("capture_layers", [])
    return encoder.interctc_capture_at_layers


def _output(encoder: ConformerEncoder, x: Tensor, layout: Layout) -> Tensor:
    return layout.pad(x if encoder.out_proj is None else encoder.out_proj(x)).mT
