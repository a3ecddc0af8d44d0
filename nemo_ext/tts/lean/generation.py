"""One step of generation with one host sync: masks select each row's phase, where stock reads it and branches."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.tts.batches import Batch
from nemo_ext.tts.lean.inputs import LeanInputs
from nemo_ext.tts.lean.local_transformer import sampled_codes
from nemo_ext.tts.stock import LocalTransformerType, StreamingState
from nemo_ext.tts.timeline import at_steps

# All that NeMo's `EasyMagpieTTSInferenceModel` needs replaced. It has no training or validation step.
GENERATION_METHODS = (
    "infer_batch",
    "prepare_context_tensors",
    "embed_text_tokens",
    "streaming_step",
    "_prepare_streaming_input",
    "_predict_audio_codes",
)


class _Phases(NamedTuple):
    """Which rows read their context, predict a phoneme, and predict audio at this step."""

    context: Tensor
    phoneme: Tensor
    audio: Tensor

    @classmethod
    def of(cls, state: StreamingState) -> "_Phases":
        mode, seen = state.config.training_mode, state.text_tokens_seen
        context = state.context_position < state.full_context_lens
        return cls(
            context=context,
            phoneme=~context & ~state.phoneme_stream_ended & (seen >= mode.streaming_phonemes_delay),
            audio=~context & ~state.finished & (seen >= mode.streaming_speech_delay),
        )


class LeanGeneration(LeanInputs):
    """The lean generation methods. After every step, `StreamingState` is as stock would leave it."""

    def validation_step(self, batch: Batch, batch_idx: int) -> dict[str, Any]:
        if "context_audio_codes" not in batch:  # The loss and generation would each encode it.
            codes, lengths = self.model._codec_helper.audio_to_codes(
                batch["context_audio"], batch["context_audio_lens"]
            )
            batch = {**batch, "context_audio_codes": codes, "context_audio_codes_lens": lengths}
        return self._stock("validation_step")(batch, batch_idx)

    def infer_batch(self, batch: Batch, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad(), self._chars_encoded_once(batch["text"], batch["context_text_tokens"]):
            return self._stock("infer_batch")(batch, *args, **kwargs)

    def streaming_step(
        self,
        state: StreamingState,
        text_tokens: Tensor | None = None,
        force_dropout_text: bool = False,
        use_inference_mode: bool = True,
    ) -> tuple[StreamingState, Tensor | None, Tensor | None]:
        model, phases = self.model, _Phases.of(state)
        is_running, has_phoneme, has_audio = (
            torch.stack([~state.finished, phases.phoneme, phases.audio]).any(1).tolist()
        )
        if not is_running:
            return state, None, None
        with torch.inference_mode() if use_inference_mode else torch.no_grad():
            inputs, *_ = model._prepare_streaming_input(state, text_tokens, force_dropout_text)
            position = torch.full((1,), state.cache_seq_len, device=inputs.device)
            output = model.forward(inputs, None, True, state.past_key_values, position)
            state.last_hidden, state.past_key_values = output.last_hidden_state, output.past_key_values
            _count_step(state, phases)
            phonemes = self._next_phonemes(state, phases.phoneme) if has_phoneme and model.phoneme_tokenizer else None
            return state, self._next_codes(state, phases.audio) if has_audio else None, phonemes

    def _prepare_streaming_input(
        self, state: StreamingState, text_tokens: Tensor | None, force_dropout_text: bool
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        model, phases = self.model, _Phases.of(state)
        inputs = at_steps(state.full_context_embedding, state.context_position[:, None])
        inputs = _only(phases.context, inputs.to(torch.get_default_dtype()))
        if text_tokens is None:
            state.text_finished = state.text_finished | ~phases.context
        else:
            reading = ~phases.context & ~state.text_finished
            if not force_dropout_text:
                inputs = inputs + _only(reading, model.embed_text_tokens(text_tokens[:, None]))
            state.text_finished = state.text_finished | (reading & (text_tokens == model.eos_id))
        if model.phoneme_tokenizer is not None:
            inputs = inputs + _only(phases.phoneme, self._phoneme_input(state))
        audio = _only(phases.audio, self._audio_input(state))
        inputs = inputs + audio
        if state.config.use_cfg:
            unconditional = _only(phases.context, state.config.dummy_context_embedding_unconditional) + audio
            inputs = torch.cat([inputs, unconditional])
        return inputs, *phases

    def _predict_audio_codes(self, state: StreamingState) -> tuple[Tensor, Tensor]:
        config = state.config
        if not config.use_local_transformer or self.model.local_transformer_type != LocalTransformerType.AR:
            return self._stock("_predict_audio_codes")(state)
        guidance = config.cfg_scale if config.use_cfg else None
        hidden = state.last_hidden[:, -1]
        codes = sampled_codes(self.model, hidden, temperature=config.temperature, topk=config.topk, guidance=guidance)
        return codes, codes

    def _phoneme_input(self, state: StreamingState) -> Tensor:
        model, steps = self.model, state.phoneme_steps
        if state.config.phoneme_input_type == "gt" and state.gt_phoneme_embeddings is not None:
            return _forced(state.gt_phoneme_embeddings, state.gt_phoneme_lens, steps)
        state.phoneme_stream_ended = state.phoneme_stream_ended | state.phoneme_eos_detected
        bos = steps.new_full((len(steps), model.phoneme_stacking_factor), model.phoneme_tokenizer.bos_token_id)
        return model.embed_phoneme_tokens(_fed_back(state.last_phoneme_tokens, bos, steps))

    def _audio_input(self, state: StreamingState) -> Tensor:
        model, steps = self.model, state.audio_steps
        if state.gt_audio_embeddings is not None:
            return _forced(state.gt_audio_embeddings, state.gt_audio_lens, steps)
        bos = steps.new_full((len(steps), len(model.audio_embeddings)), model.audio_bos_id)
        return model.embed_audio_tokens(_fed_back(state.last_audio_codes, bos, steps))

    def _next_phonemes(self, state: StreamingState, active: Tensor) -> Tensor:
        done = len(state.all_phoneme_predictions)
        tokens = state.last_phoneme_tokens = self._predicted_phonemes(state)
        state.all_phoneme_predictions.append(tokens)
        ended = active & (tokens == self.model.phoneme_tokenizer.eos_token_id).any(dim=1)
        state.phoneme_eos_detected = state.phoneme_eos_detected | ended
        state.phoneme_prediction_start_idx = _set_once(state.phoneme_prediction_start_idx, active, done)
        state.phoneme_prediction_end_idx = _set_once(state.phoneme_prediction_end_idx, ended, done + 1)
        return tokens

    def _predicted_phonemes(self, state: StreamingState) -> Tensor:
        model, ids, threshold = self.model, self.model.phoneme_tokenizer, self.model.phoneme_confidence_unk_threshold
        with overridden(model, "phoneme_confidence_unk_threshold", 0.0):  # Stock's test of it syncs.
            tokens = model._predict_phoneme_tokens(state)
        if threshold <= 0 or state.config.phoneme_input_type == "gt" or not hasattr(ids, "unk_token_id"):
            return tokens
        logits = model.phoneme_final_proj(state.last_hidden[: len(tokens), -1]).view(*tokens.shape, -1)
        unsure = (logits.softmax(dim=2).amax(dim=2) < threshold).any(dim=1) & (tokens != ids.eos_token_id).all(dim=1)
        return tokens.masked_fill(unsure[:, None], ids.unk_token_id)

    def _next_codes(self, state: StreamingState, active: Tensor) -> Tensor:
        model = self.model
        frames_done = len(state.all_predictions) * model.frame_stacking_factor
        state.audio_prediction_start_idx = _set_once(state.audio_prediction_start_idx, active, frames_done)
        codes, greedy = model._predict_audio_codes(state)
        before = codes if state.last_audio_codes is None else state.last_audio_codes
        state.last_audio_codes = torch.where(active[:, None], codes, before)

        shape = (len(codes), model.num_audio_codebooks, model.frame_stacking_factor)
        if state.gt_audio_embeddings is None:
            is_eos = ((codes == model.audio_eos_id) | (greedy == model.audio_eos_id)).view(shape).any(dim=1)
            ended = active & is_eos.any(dim=1)
            end = frames_done + is_eos.int().argmax(dim=1)
            state.audio_prediction_end_idx = _set_once(state.audio_prediction_end_idx, ended, end)
        else:
            ended = active & (state.audio_steps >= state.gt_audio_lens)
        state.finished = state.finished | ended
        state.all_predictions.append(codes.view(shape))
        return state.all_predictions[-1]


def _count_step(state: StreamingState, phases: _Phases) -> None:
    state.cache_seq_len += 1
    state.context_position = state.context_position + phases.context
    state.text_tokens_seen = state.text_tokens_seen + ~phases.context
    state.phoneme_steps = state.phoneme_steps + phases.phoneme
    state.audio_steps = state.audio_steps + phases.audio


def _only(rows: Tensor, embedded: Tensor) -> Tensor:
    return embedded * rows[:, None, None]


def _forced(embedded: Tensor, lengths: Tensor, steps: Tensor) -> Tensor:
    return _only(steps < lengths, at_steps(embedded, steps[:, None]))


def _fed_back(latest: Tensor | None, bos: Tensor, steps: Tensor) -> Tensor:
    return (bos if latest is None else torch.where(steps[:, None] == 0, bos, latest))[..., None]


def _set_once(indices: Tensor, rows: Tensor, value: Tensor | int) -> Tensor:
    """Stock marks an index that is not yet known with -1."""
    return torch.where(rows & (indices == -1), value, indices)
