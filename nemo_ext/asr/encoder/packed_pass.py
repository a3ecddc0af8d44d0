"""The packed forward pass of a whole encoder: pack once in subsampling, and unpack once at the end."""

import functools
import random
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from nemo.collections.asr.modules import ConformerEncoder
from nemo.collections.asr.parts.submodules.subsampling import ConvSubsampling
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from nemo_ext.asr.encoder.batch import PackedBatch, Precision, weights_of
from nemo_ext.asr.encoder.layer import PackedLayer
from nemo_ext.ops.packed import choose_kernels
from nemo_ext.ops.packed.layout import joined, to_device
from nemo_ext.ops.packed.subsampling import Stage, halved, pieces, subsample

# Cells of subsampling's first activation in one piece. Beyond the second, a GPU's convolutions overflow their indices.
_PIECE_ON_CPU, _PIECE_ON_GPU = 2**23, 2**30


def encode(
    encoder: ConformerEncoder, features: Tensor, length: Tensor | None, *, backend: str, recompute: bool
) -> tuple[Tensor, Tensor]:
    """What stock's `forward` returns for an encoder that `why_unsupported` has passed, with zeros for padding."""
    given = _read_lengths(encoder, features, length)
    # Stock's masks broadcast, so one length may stand for every row.
    lengths, device = np.broadcast_to(given, len(features)).clip(0, features.shape[2]), features.device
    shorten = functools.partial(halved, padding=_padding(encoder.pre_encode), times=encoder.pre_encode._sampling_num)
    precision = Precision.under_autocast(encoder.pre_encode.out.weight)
    longest = max(int(shorten(lengths).max()), 1)
    batch = PackedBatch(
        shorten(lengths),
        int(shorten(np.array(features.shape[2]))),
        _hidden_by_context(encoder, longest, device),
        precision=precision,
        kernels=choose_kernels(backend, device, precision.products),
        on_cpu_path=device.type == "cpu" and backend != "torch",
        device=device,
    )
    run = _recomputed if recompute and torch.is_grad_enabled() else _called
    encoded_length = to_device(shorten(given), device)
    with _without_autocast(device):
        x = _subsample(encoder.pre_encode, features, lengths, batch, run)
        x, positions = _encode_positions(encoder, x, batch, longest)
        for index, (layer, drop_probability) in enumerate(zip(encoder.layers, encoder.layer_drop_probs, strict=False)):
            before, x = x, run(PackedLayer(layer, batch, positions), x)
            if layer.is_access_enabled(getattr(layer, "model_guid", None)) and layer.access_cfg.get(
                "save_encoder_tensors"
            ):
                layer.register_accessible_tensor(name="encoder", tensor=batch.unpack(x).mT)
            if encoder.training and drop_probability > 0:
                # A dropped layer has still run, as stock's has: its statistics move, and its weights get zeros.
                is_dropped = bool(torch.rand(1) < drop_probability)
                x = torch.lerp(before, x, 0.0 if is_dropped else 1 / (1 - drop_probability))
            if index in _captured_layers(encoder):
                encoder.register_accessible_tensor(f"interctc/layer_output_{index}", _output(encoder, x, batch))
                encoder.register_accessible_tensor(f"interctc/layer_length_{index}", encoded_length)
        return _output(encoder, x, batch), encoded_length


def _read_lengths(encoder: ConformerEncoder, features: Tensor, length: Tensor | None) -> np.ndarray:
    """The pass's one wait for the device. It also keeps the ranks' position tables of one size, as DDP needs."""
    rows, _, time = features.shape
    if length is None:
        length = torch.full((rows,), time)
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


def _hidden_by_context(encoder: ConformerEncoder, longest: int, device: torch.device) -> Tensor | None:
    context = encoder.att_context_size
    if encoder.training and len(encoder.att_context_size_all) > 1:
        context = random.choices(encoder.att_context_size_all, weights=encoder.att_context_probs)[0]
    if all(size == -1 for size in context):
        return None
    # What a frame may see depends on positions alone, so stock's mask for the longest row serves every row.
    _, hidden = encoder._create_masks(context, torch.full((1,), longest, device=device), longest, None, device)
    return hidden[0]


def _subsample(
    module: ConvSubsampling, features: Tensor, lengths: np.ndarray, batch: PackedBatch, run: Callable[..., Tensor]
) -> Tensor:
    padding, layers = _padding(module), [each for each in module.conv if isinstance(each, nn.Conv2d)]
    *convolutions, out = weights_of([*layers, module.out], batch.precision.products)
    stages: list[Stage] = []
    for convolution in convolutions:
        if convolution.weight.shape[2] == 1:
            stages[-1] = stages[-1]._replace(pointwise=convolution)
        else:
            stages.append(Stage(convolution, None))
    cells_per_frame = len(stages[0].strided.weight) * (features.shape[1] + padding) / 4
    most_frames = int((_PIECE_ON_CPU if batch.on_cpu_path else _PIECE_ON_GPU) / cells_per_frame)
    if module.subsampling_conv_chunking_factor > 1:
        most_frames = min(most_frames, int(lengths.sum()) // module.subsampling_conv_chunking_factor + 1)

    def subsample_and_project(features: Tensor) -> Tensor:
        parts = [
            subsample(features[rows], lengths[rows], stages, padding, batch.kernels)
            for rows in pieces(lengths, most_frames)
        ]
        return F.linear(joined(parts), *out).to(batch.precision.stream)

    return run(subsample_and_project, features)


def _encode_positions(
    encoder: ConformerEncoder, x: Tensor, batch: PackedBatch, longest: int
) -> tuple[Tensor, Tensor | None]:
    """The layers' input, and the relative encodings for the offsets that the longest row has."""
    module, is_relative = encoder.pos_enc, encoder.self_attention_model == "rel_pos"
    table, centre = module.pe[0], module.pe.shape[1] // 2
    positions = table[centre - longest + 1 : centre + longest] if is_relative else table[:longest]
    if module.dropout_emb is not None:
        positions = module.dropout_emb(positions)
    if module.xscale:
        x = x * module.xscale
    if is_relative:
        return module.dropout(x), positions.to(batch.precision.attention)
    return module.dropout(x + positions.index_select(0, batch.times()).to(x.dtype)), None


def _captured_layers(encoder: ConformerEncoder) -> list[int]:
    """Those whose outputs InterCTC, or a multi-layer feature extractor, has asked for."""
    if not encoder.is_access_enabled(getattr(encoder, "model_guid", None)):
        return []
    if encoder.interctc_capture_at_layers is None:
        encoder.interctc_capture_at_layers = encoder.access_cfg.get("interctc", {}).get("capture_layers", [])
    return encoder.interctc_capture_at_layers


def _output(encoder: ConformerEncoder, x: Tensor, batch: PackedBatch) -> Tensor:
    if encoder.out_proj is not None:
        x = F.linear(x.to(batch.precision.products), *weights_of([encoder.out_proj], batch.precision.products)[0])
    return batch.unpack(x)


def _padding(module: ConvSubsampling) -> int:
    return 2 if module.is_causal else 1


def _without_autocast(device: torch.device) -> AbstractContextManager[object]:
    return torch.autocast(device.type, enabled=False) if torch.amp.is_autocast_available(device.type) else nullcontext()


def _called(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x)


def _recomputed(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return checkpoint(function, x, use_reentrant=False)
