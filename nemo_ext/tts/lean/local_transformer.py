"""The local transformer, which predicts a step's codes one codebook after another."""

import torch
from torch import Tensor

from nemo_ext.tts.lean.transformer import CausalPass
from nemo_ext.tts.stock import EasyMagpieTTSModel

_LARGEST_LOGIT = 100.0  # Stock's limit.


def teacher_forced_logits(
    model: EasyMagpieTTSModel, hidden: Tensor, codes: Tensor, recomputed_layers: int = 0
) -> Tensor:
    """`[steps, codebooks * tokens]`, from the decoder's `[steps, width]` and the true `[steps, codebooks]`."""
    # The last codebook is only a target, never an input.
    known = [_embedded(model, index, column) for index, column in enumerate(codes.long().unbind(dim=1)[:-1])]
    inputs = model.local_transformer_in_projection(torch.stack([hidden, *known], dim=1))
    outputs = CausalPass(model.local_transformer)(inputs, recomputed_layers)
    outputs = model.local_transformer_audio_out_projection(outputs)
    heads = zip(model.local_transformer_out_projections, outputs.unbind(dim=1), strict=True)
    return torch.cat([head(output) for head, output in heads], dim=1)


def sampled_codes(
    model: EasyMagpieTTSModel, hidden: Tensor, *, temperature: float, topk: int, guidance: float | None
) -> Tensor:
    """One step's codes, `[rows, codebooks]`. With `guidance`, the second half of `hidden` is the unconditional one."""
    copies = 1 if guidance is None else 2
    tokens = torch.arange(model.num_all_tokens_per_codebook, device=hidden.device)
    forbidden = (tokens >= model.codebook_size) & (tokens != model.audio_eos_id)
    transformer = CausalPass(model.local_transformer)
    codes: list[Tensor] = []
    for index, head in enumerate(model.local_transformer_out_projections):
        latest = _embedded(model, index - 1, codes[-1].repeat(copies)) if codes else hidden
        output = transformer(model.local_transformer_in_projection(latest[:, None]))
        logits = head(model.local_transformer_audio_out_projection(output[:, 0]))
        if guidance is not None:
            conditional, unconditional = logits.chunk(2)
            logits = guidance * conditional + (1.0 - guidance) * unconditional
        logits = logits.nan_to_num().clamp(-_LARGEST_LOGIT, _LARGEST_LOGIT).masked_fill(forbidden, -torch.inf)
        codes.append(_sample(logits, temperature, topk, copies) if temperature > 0 else logits.argmax(dim=1))
    return torch.stack(codes, dim=1)


def _embedded(model: EasyMagpieTTSModel, codebook: int, codes: Tensor) -> Tensor:
    return model.audio_in_projection(model.audio_embeddings[codebook](codes))


def _sample(logits: Tensor, temperature: float, topk: int, copies: int) -> Tensor:
    lowest_kept = logits.topk(topk).values[:, -1:]
    probabilities = (logits.masked_fill(logits < lowest_kept, -torch.inf) / temperature).softmax(dim=1)
    # Stock draws for the unconditional rows too. Draw as many, so that later random numbers match stock's.
    return torch.multinomial(probabilities.repeat(copies, 1), 1)[: len(logits), 0]
