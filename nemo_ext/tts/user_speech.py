"""Multi-turn EasyMagpieTTS: the decoder hears the user while it speaks for the agent.

Time is counted in steps of `frame_stacking_factor` codec frames. The decoder slot that holds the agent's step `t`, and
predicts step `t + 1`, also gets the user's step `t`, embedded by the same audio embeddings. There are no new weights.
The target after each of the agent's turns is an EOS. Between its turns the decoder is fed the codec's silence, in
training as in generation: a codec looks ahead, so the recorded codes there would give the next turn away.

Stock's methods cannot pass our arguments down to the ones they call, so the current batch is kept in `_dialogue`.

NeMo's main branch gives the same options another meaning, with one more text token and its own reader. There they move
to a section of ours before NeMo sees them, so that it builds and runs the single-turn model that this one extends.
That branch ends a turn one step later. Unlike it, we hear each user turn whole, scale the user's channel only once,
keep the user in validation and under guidance dropout, feed silence between turns, end the conversation with an EOS
too, and never borrow a turn as the context.
"""

import copy
import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from lightning.pytorch import Trainer
from nemo.collections.common.data.lhotse import get_lhotse_dataloader_from_config
from omegaconf import DictConfig, open_dict
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.errors import InputError
from nemo_ext.tts import contexts, options, replies, similarity
from nemo_ext.tts.batches import CROPPED_TURNS, UNCACHED_CONTEXT, Batch
from nemo_ext.tts.conversation_dataset import ConversationDataset
from nemo_ext.tts.lean import LeanEasyMagpieTTSModel
from nemo_ext.tts.replies import Replies
from nemo_ext.tts.stock import EasyMagpieTTSModel, has_multi_turn
from nemo_ext.tts.timeline import (
    after_user_turn,
    at_steps,
    delayed,
    silenced,
    supervised_steps,
    turn_ends,
    uncropped_steps,
    within,
)
from nemo_ext.tts.user_audio import (
    has_context,
    samples_per_step,
    silent_frame,
    silent_step,
    target_steps,
    user_channel,
    with_all_contexts,
)


@dataclass
class _Dialogue:
    batch: Batch
    user_channel: Tensor | None  # [batch, steps, embedding]
    loss_mask: Tensor | None = None  # [batch, target steps]
    silence: Tensor | None = None  # The stacked codes of one silent step.
    target_lengths: Tensor | None = None
    replies: Replies | None = None  # Set by a generation in which the model ends its own turns.


class UserSpeechEasyMagpieTTSModel(LeanEasyMagpieTTSModel):
    """Adds `use_multiturn_dataset` and its companions. With that option off, it only lets contexts be missing."""

    _dialogue: _Dialogue | None = None
    _opening_turn: Tensor | None = None

    def __init__(self, cfg: DictConfig, trainer: Trainer | None = None) -> None:
        is_saved = self._is_model_being_restored()
        options.check_multi_turn_options(cfg, is_saved=is_saved)
        if options.is_multi_turn(cfg) and not is_saved:
            with open_dict(cfg := copy.deepcopy(cfg)):
                cfg.setdefault(options.ENDS_TURNS, True)
        if has_multi_turn(EasyMagpieTTSModel):
            cfg = _with_options_set_aside(cfg)
        super().__init__(cfg=cfg, trainer=trainer)
        if self._is_multi_turn:
            _ = self._silent_frame  # Now, so that no training step needs the codec for it.

    @functools.cached_property
    def _silent_frame(self) -> Tensor:
        return silent_frame(self)

    @property
    def _is_multi_turn(self) -> bool:
        return options.is_multi_turn(self.cfg)

    @property
    def _loss_mask(self) -> Tensor | None:
        return self._dialogue.loss_mask if self._dialogue else None

    def load_state_dict(self, state_dict: Mapping[str, Tensor], strict: bool = True) -> Any:
        table = state_dict.get("text_embedding.weight")
        if self._is_multi_turn and table is not None and len(table) == self.cfg_unk_token_id + 2:
            raise InputError(
                "these weights have one more text token, as NeMo's own multi-turn EasyMagpieTTS does, and that model "
                "hears and ends turns in another way. Load them into NeMo's EasyMagpieTTSModel."
            )
        return super().load_state_dict(state_dict, strict)

    def get_dataset(self, dataset_cfg: DictConfig, dataset_type: str) -> Any:
        dataset = super().get_dataset(dataset_cfg, dataset_type)
        contexts.let_manifest_dataset_mix_contexts(dataset)
        return dataset

    def get_lhotse_dataloader(self, dataset_cfg: DictConfig, mode: str = "train") -> Any:
        if not self._is_multi_turn:
            loader = super().get_lhotse_dataloader(dataset_cfg, mode)
            contexts.let_loader_mix_contexts(loader)
            return loader
        config = copy.deepcopy(dataset_cfg.dataset)
        parts = [
            part
            for part in config.values()
            if isinstance(part, DictConfig) and part is not config.get("sampler_weights")
        ]
        for part in parts if config.get("multi_config") else [config]:
            with open_dict(part):  # The loader's default would pass the user's channel through 16 kHz.
                part.setdefault("sample_rate", self.sample_rate)
        dataset = ConversationDataset.for_model(self, volume_norm=dataset_cfg.volume_norm, mode=mode)
        return get_lhotse_dataloader_from_config(config, self.global_rank, self.world_size, dataset)

    # Training and validation

    def on_train_start(self) -> None:
        if self._is_multi_turn and not self.cfg.get(options.ENDS_TURNS):  # An older model learns it from here on.
            with open_dict(self.cfg):
                self.cfg[options.ENDS_TURNS] = True
        super().on_train_start()

    def training_step(self, batch: Batch, batch_idx: int) -> Any:
        with self._conditioned_on_user(batch, target_steps(self, batch)) as batch:
            return super().training_step(batch, batch_idx)

    def validation_step(self, batch: Batch, batch_idx: int) -> Any:
        with self._conditioned_on_user(batch) as batch:
            output, dialogue = super().validation_step(batch, batch_idx), self._dialogue
        if dialogue and dialogue.replies and dialogue.target_lengths is not None:
            output |= dialogue.replies.counts(dialogue.target_lengths)
        if self.run_val_inference:
            folder, stem = Path(self.trainer.log_dir, "val_audios"), f"rank{self.global_rank}_batch{batch_idx}"
            reports = [folder / f"{stem}_idx{row}_metrics.json" for row in range(len(batch["text"]))]
            similarity.keep_scores_with_context(output, reports, has_context(self, batch))
        return output

    def on_validation_epoch_end(self) -> None:
        if self.run_val_inference:
            similarity.share_score(self, self.validation_step_outputs)
            if self._is_multi_turn:
                replies.log_endings(self, self.validation_step_outputs)
        super().on_validation_epoch_end()

    def prepare_text_channel_embeddings(self, text: Tensor, text_lens: Tensor, delay: Tensor, **rest: Any) -> Any:
        channel, lengths = super().prepare_text_channel_embeddings(text, text_lens, delay, **rest)
        if self._is_multi_turn:  # Padding fills the time between the agent's turns, and stands for no text.
            channel = channel * delayed(text != self.tokenizer.pad, delay, channel.shape[1]).unsqueeze(-1)
        return channel, lengths

    def prepare_audio_channel_embeddings(
        self, audio_codes: Tensor, audio_codes_lens: Tensor, delay: Tensor, **rest: Any
    ) -> Any:
        if self._dialogue:
            audio_codes = self._silenced(audio_codes, self._dialogue.batch)
        channel, lengths, targets, target_lengths, *more = super().prepare_audio_channel_embeddings(
            audio_codes, audio_codes_lens, delay, **rest
        )
        dialogue = self._dialogue
        if dialogue and dialogue.user_channel is not None:
            user_input = delayed(dialogue.user_channel, delay + 1, channel.shape[1])  # One more for the BOS slot.
            channel = channel + user_input * within(lengths, channel.shape[1])[..., None]
        if dialogue:
            dialogue.target_lengths, agent_mask = target_lengths, dialogue.batch.get("agent_mask")
            dialogue.loss_mask = self._targets_that_count(dialogue.batch, target_lengths, targets.shape[2])
            if agent_mask is not None:
                ends = turn_ends(agent_mask, target_lengths, targets.shape[2])
                targets = targets.masked_fill(ends[:, None], self.audio_eos_id)
        return channel, lengths, targets, target_lengths, *more

    def _targets_that_count(self, batch: Batch, target_lengths: Tensor, width: int) -> Tensor | None:
        """Which targets the loss counts, `[batch, width]`, or None if it counts all."""
        mask = None
        if options.multi_turn(self.cfg)["mask_user_on_loss"]:
            if batch.get("agent_mask") is None:
                raise InputError("model.mask_user_on_loss needs `agent_mask`, [batch, steps], in every batch.")
            mask = supervised_steps(batch["agent_mask"], target_lengths, width)
        if CROPPED_TURNS in batch:
            uncropped = uncropped_steps(batch["agent_mask"], batch[CROPPED_TURNS], target_lengths, width)
            mask = uncropped if mask is None else mask & uncropped
        return mask

    def compute_loss(self, logits: Tensor, audio_codes: Tensor, audio_codes_lens: Tensor, **rest: Any) -> Any:
        mask = self._loss_mask
        if mask is None or self._lean:  # The lean loss reads the mask itself.
            return super().compute_loss(logits, audio_codes, audio_codes_lens, **rest)
        # Stock's loss is a mean over steps, so the supervised ones can be given to it as one long row.
        loss, _ = super().compute_loss(logits[mask][None], audio_codes.transpose(0, 1)[:, mask][None], mask.sum()[None])
        return loss, mask.unsqueeze(1).expand_as(audio_codes)

    # Generation

    def do_tts(self, *args: Any, user_audio_file_path: str | None = None, **kwargs: Any) -> tuple[Tensor, Tensor]:
        """Stock's `do_tts`. Given `user_audio_file_path`, it speaks the transcript as the reply to that recording."""
        if user_audio_file_path is None:
            return super().do_tts(*args, **kwargs)
        if not options.conditions_on_user_speech(self.cfg):
            raise InputError(
                "user_audio_file_path needs a model trained with use_multiturn_dataset and condition_on_user_speech."
            )
        turn = self._load_audio_for_inference(user_audio_file_path, self.sample_rate)
        if turn.shape[1] < samples_per_step(self):
            raise InputError(f"{user_audio_file_path} is shorter than one step ({samples_per_step(self)} samples).")
        with overridden(self, "_opening_turn", turn):
            audio, lengths = super().do_tts(*args, **kwargs)
        waited = self._steps_of(turn) * samples_per_step(self) * self.output_sample_rate // self.sample_rate
        return audio[:, waited:], (lengths - waited).clamp(min=0)

    def infer_batch(self, batch: Batch, max_decoder_steps: int = 500, *args: Any, **kwargs: Any) -> Any:
        """Stock's `infer_batch`, hearing the batch's user turns and replying where `agent_mask` turns true."""
        is_validating = self._dialogue is not None
        if self._opening_turn is not None:
            steps = self._steps_of(self._opening_turn)
            batch = after_user_turn(batch, self._opening_turn, steps, pad_id=self.tokenizer.pad)
            max_decoder_steps += steps
        elif is_validating:
            # Validation's fixed limit suits one utterance and would cut a conversation short.
            max_decoder_steps += batch["text"].shape[1]
        with torch.no_grad(), self._conditioned_on_user(batch) as batch:
            if (dialogue := self._dialogue) and batch.get("agent_mask") is not None:
                if kwargs.get("use_teacher_forced") and "audio_codes" in batch:
                    batch = {**batch, "audio_codes": self._silenced(batch["audio_codes"], batch)}
                dialogue.silence = silent_step(self, batch["text"].device)
                # Validation never ends a turn for the model, or it would hide one that cannot stop.
                if is_validating or options.setting(self.cfg, options.ENDS_TURNS):
                    mask, steps = batch["agent_mask"], batch["text_lens"]
                    dialogue.replies = Replies(mask, steps, dialogue.silence, self.audio_eos_id)
            return super().infer_batch(batch, max_decoder_steps, *args, **kwargs)

    def _prepare_streaming_input(self, state: Any, text_tokens: Tensor | None, *args: Any, **kwargs: Any) -> Any:
        if self._is_multi_turn and text_tokens is not None:
            # Stock stops reading text at the first EOS, but here every turn ends with one.
            state.text_finished = text_tokens == self.tokenizer.pad
            if self._dialogue:
                state.text_finished = state.text_finished | (
                    state.text_tokens_seen >= self._dialogue.batch["text_lens"]
                )
        inputs, needs_context, needs_phoneme, needs_audio = super()._prepare_streaming_input(
            state, text_tokens, *args, **kwargs
        )
        if self._dialogue and self._dialogue.user_channel is not None:
            user_input = at_steps(self._dialogue.user_channel, state.audio_steps[:, None] - 1)
            user_input = user_input * needs_audio[:, None, None]
            # Guidance's unconditional half hears the user too, as it does in training.
            inputs = inputs + user_input.repeat(2 if state.config.use_cfg else 1, 1, 1)
        return inputs, needs_context, needs_phoneme, needs_audio

    def _predict_audio_codes(self, state: Any) -> tuple[Tensor, Tensor]:
        sampled, greedy = super()._predict_audio_codes(state)
        dialogue = self._dialogue
        if not dialogue or dialogue.silence is None or state.gt_audio_embeddings is not None:
            return sampled, greedy
        step = state.audio_steps - 1  # Stock has counted the current step already.
        if dialogue.replies:
            return dialogue.replies.next_codes(step, state.finished, sampled, greedy)
        # A model that never learnt to end its turns is silenced wherever the mask is false.
        waiting = at_steps(~dialogue.batch["agent_mask"].bool(), step[:, None])
        waiting = waiting & (step < dialogue.batch["text_lens"])[:, None]
        return torch.where(waiting, dialogue.silence, sampled), torch.where(waiting, dialogue.silence, greedy)

    @contextmanager
    def _conditioned_on_user(self, batch: Batch, steps: int | None = None) -> Iterator[Batch]:
        """Set `_dialogue` for `batch`. `steps` is the length of the user's channel, if it is known without a sync."""
        if UNCACHED_CONTEXT in batch:
            batch = with_all_contexts(self, batch)
        dialogue = self._dialogue
        # Validation generates from a copy of its batch, whose user is encoded already.
        if self._is_multi_turn and not (dialogue and dialogue.batch["text"] is batch["text"]):
            user_input = user_channel(self, batch, steps) if options.conditions_on_user_speech(self.cfg) else None
            dialogue = _Dialogue(batch, user_input)
        with overridden(self, "_dialogue", dialogue):
            yield batch

    def _silenced(self, codes: Tensor, batch: Batch) -> Tensor:
        if batch.get("agent_mask") is None or not options.setting(self.cfg, options.ENDS_TURNS):
            return codes
        return silenced(codes, batch["agent_mask"], self._silent_frame, self.frame_stacking_factor)

    def _steps_of(self, audio: Tensor) -> int:
        return -(-audio.shape[-1] // samples_per_step(self))


def _with_options_set_aside(cfg: DictConfig) -> DictConfig:
    cfg, chosen = copy.deepcopy(cfg), options.multi_turn(cfg)
    with open_dict(cfg):
        for key in chosen:
            cfg.pop(key, None)
        cfg[options.OWN_MULTI_TURN] = chosen
    return cfg
