"""Encoding and embedding the audio that we add to a batch: the user's turns, uncached contexts and silence.

Raw turns are encoded in one padded batch, so their last codes can differ from those that `cache-codes` writes.
"""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_ext.tts.batches import UNCACHED_CONTEXT, USER_TURN_CODES, USER_TURNS, Batch, holds_user_turn
from nemo_ext.tts.stock import EasyMagpieTTSModel
from nemo_ext.tts.timeline import place_turns, stacked

_SILENCE_STEPS = 16  # Enough for the middle one to be clear of the codec's edge effects.


def samples_per_step(model: EasyMagpieTTSModel) -> int:
    return model.codec_model_samples_per_frame * model.frame_stacking_factor


def user_channel(model: EasyMagpieTTSModel, batch: Batch, steps: int | None = None) -> Tensor | None:
    """The user's turns, cached or not, embedded and laid out in time: `[batch, steps, embedding]`."""
    channels = []
    for key in (USER_TURNS, USER_TURN_CODES):
        if holds_user_turn(batch, key):
            turns = batch[key], batch[f"{key}_lens"]
            codes, lengths = _as_steps(model, *(_encoded(model, *turns) if key == USER_TURNS else turns))
            placed = place_turns(
                model.embed_audio_tokens(codes),
                lengths,
                batch[f"{key}_indices"],
                rows=len(batch["text"]),
                samples_per_step=samples_per_step(model),
                steps=steps,
            )
            channels.append(placed)
    if not channels:
        return None
    steps = max(channel.shape[1] for channel in channels)
    return functools.reduce(torch.add, (pad(channel, (0, 0, 0, steps - channel.shape[1])) for channel in channels))


def target_steps(model: EasyMagpieTTSModel, batch: Batch) -> int:
    """An upper bound on the longest target's steps, from shapes alone, so without a host sync."""
    if "audio_codes" in batch:
        return batch["audio_codes"].shape[-1] // model.frame_stacking_factor + 1
    return batch["audio"].shape[-1] // samples_per_step(model) + 1


def silent_step(model: EasyMagpieTTSModel, device: torch.device) -> Tensor:
    """The stacked codes of one step of silence, `[1, codebooks]`."""
    samples = _SILENCE_STEPS * samples_per_step(model)
    quiet = torch.zeros(1, samples, device=device), torch.full((1,), samples, device=device)
    return _as_steps(model, *_encoded(model, *quiet))[0][:, :, _SILENCE_STEPS // 2]


def silent_frame(model: EasyMagpieTTSModel) -> Tensor:
    """The codec's own codes for a frame of silence, `[codebooks, 1]`, on the host."""
    samples, device = _SILENCE_STEPS * samples_per_step(model), model._codec_model.device
    codes, _ = _encoded(model, torch.zeros(1, samples, device=device), torch.full((1,), samples, device=device))
    return codes[0, :, [codes.shape[2] // 2]].cpu()


def with_all_contexts(model: EasyMagpieTTSModel, batch: Batch) -> Batch:
    """`batch` with its uncached contexts encoded and put in their rows."""
    codes, lengths = _encoded(model, batch[UNCACHED_CONTEXT], batch[f"{UNCACHED_CONTEXT}_lens"])
    cached, cached_lengths = batch["context_audio_codes"], batch["context_audio_codes_lens"]
    frames, rows = max(codes.shape[2], cached.shape[2]), (batch[f"{UNCACHED_CONTEXT}_rows"],)
    cached, codes = (pad(part, (0, frames - part.shape[2])).long() for part in (cached, codes))
    return {key: value for key, value in batch.items() if not key.startswith(UNCACHED_CONTEXT)} | {
        "context_audio_codes": cached.index_put(rows, codes),
        "context_audio_codes_lens": cached_lengths.index_put(rows, lengths.to(cached_lengths.dtype)),
    }


def has_context(model: EasyMagpieTTSModel, batch: Batch) -> list[bool]:
    if "context_audio_codes" in batch:
        return (batch["context_audio_codes_lens"] > 0).tolist()
    # NeMo's datasets give a row that has none one frame of silence, or one sample more.
    return (batch["context_audio_lens"] > model.codec_model_samples_per_frame + 1).tolist()


def _encoded(model: EasyMagpieTTSModel, audio: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    return model._codec_helper.audio_to_codes(audio.to(model._codec_model.dtype), lengths)


def _as_steps(model: EasyMagpieTTSModel, codes: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    if model._codec_converter is not None:
        codes = model._codec_converter.convert_original_to_new(audio_tokens=codes, audio_lens=lengths)
    return stacked(codes.long(), lengths, model.frame_stacking_factor, fill=model.audio_eos_id)
