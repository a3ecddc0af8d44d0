"""The random numbers that stock's encoder would draw for a batch. On a CPU the loader shuffles with that generator."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor, nn

from nemo_ext.asr.encoder.blocks import is_lora
from nemo_ext.ops.packed.layout import Strides
from nemo_ext.ops.stock_draws import in_place_of, must_draw_as_stock


def drawing_as_stock(encoder: Any, features: Tensor, is_subsampled: bool) -> AbstractContextManager[None]:
    """A context for a switched encoder's packed pass, which leaves the generator where stock's pass would."""
    if not (encoder.is_switched and must_draw_as_stock(features.device, encoder.backend)):
        return nullcontext()
    if is_subsampled:
        frames = features.shape[1]
    else:
        subsampling = encoder.pre_encode
        frames = Strides(subsampling._sampling_num, 2 if subsampling.is_causal else 1).lengths(features.shape[2])
    dropouts = [cells for cells in _dropout_cells(encoder, len(features), int(frames)) if cells]
    drop_probabilities = encoder.layer_drop_probs[: len(encoder.layers)] if encoder.training else ()
    return in_place_of(dropouts, uniforms=sum(probability > 0 for probability in drop_probabilities))


def _dropout_cells(encoder: Any, rows: int, frames: int) -> Iterator[int]:
    """The size of each dropout mask in stock's pass, padding included; 0 for a dropout that is off."""
    positions, queries, keys = _attention_sizes(encoder, frames)
    width, stream = encoder.d_model, rows * frames * encoder.d_model
    yield from (stream * _is_on(encoder.pos_enc.dropout), positions * width * _is_on(encoder.pos_enc.dropout_emb))
    for layer in encoder.layers:
        yield from [stream * _is_on(layer.dropout)] * 4
        for part in (layer.feed_forward1, layer.feed_forward2):
            yield rows * frames * part.linear1.out_features * _is_on(part.dropout)
        attention = layer.self_attn
        is_sdpa = attention.use_pytorch_sdpa and encoder.self_attention_model != "rel_pos_local_attn"
        has_dropout = attention.training and 0 < attention.dropout_rate < 1 if is_sdpa else _is_on(attention.dropout)
        yield rows * attention.h * queries * keys * has_dropout
        for name in layer.get_enabled_adapters() if "adapter_layer" in layer._modules else ():
            adapter = layer.adapter_layer[name]
            yield stream * _is_on(adapter.dropout)
            yield int(layer.training and adapter.adapter_strategy.stochastic_depth > 0)
    for path, linear in encoder.named_modules():
        if is_lora(linear) and not (linear.disable_adapters or linear.merged):
            cells = (positions if path.endswith("linear_pos") else rows * frames) * linear.in_features
            for name in filter(linear.lora_A.__contains__, linear.active_adapters):
                yield cells * _is_on(linear.lora_dropout[name])


def _attention_sizes(encoder: Any, frames: int) -> tuple[int, int, int]:
    """How many encodings of positions there are, and each head's queries and keys."""
    if encoder.self_attention_model != "rel_pos_local_attn":
        return frames if encoder.self_attention_model == "abs_pos" else 2 * frames - 1, frames, frames
    left, right = encoder.pos_enc.left_context, encoder.pos_enc.right_context
    chunk = 2 * max(left, right)
    return left + right + 1, frames + -frames % chunk, chunk + 1


def _is_on(dropout: nn.Module | None) -> bool:
    return isinstance(dropout, nn.Dropout) and dropout.training and 0 < dropout.p < 1
