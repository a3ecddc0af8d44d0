"""Replacements for the methods that stock's `process_batch` calls. They skip work that a training step discards."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from nemo_ext.attributes import overridden
from nemo_ext.tts.batches import Batch
from nemo_ext.tts.lean.inputs import LeanInputs
from nemo_ext.tts.lean.local_transformer import teacher_forced_logits
from nemo_ext.tts.lean.recompute import Recomputation
from nemo_ext.tts.timeline import at_steps, delayed, stacked, within

_TAKE_READY_MASKS = ("qwen2", "qwen3")  # Their `attention_mask` may be a mask for each type of layer.


@dataclass
class _Step:
    """State that the methods share within one training step, since stock cannot pass our arguments between them."""

    text_width: int
    recomputation: Recomputation
    frames: Tensor | None = None  # The batch's `audio_codes_lens`, if they were counted early.
    target_count: int | None = None  # How many audio targets those make.
    phonemes: Tensor | None = None  # The batch's `phoneme_tokens`, if they are to be stacked.
    first_phoneme: int | None = None
    latest_start: int = 0  # No channel starts later.
    phoneme_targets: int = 0
    audio_targets: int = 0
    audio_target_lengths: Tensor | None = None
    supervised: tuple[Tensor, ...] = ()  # The row and the step of each audio target that counts.


class LeanTraining(LeanInputs):
    """Within `training_step`, widths come from shapes, and the audio heads get one row of the supervised steps alone.

    Called from anywhere else, each method returns tensors of stock's shapes.
    """

    _step: _Step | None = None

    @property
    def _trims_context(self) -> bool:
        return self._step is None

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        recomputation = Recomputation(self.model)
        step = _Step(batch["text"].shape[1], recomputation)
        early = self._to_read_early(batch, step)
        with (
            recomputation,
            overridden(self, "_step", step),
            overridden(self.model, "_lt_helper", SimpleNamespace(compute_logits=self._local_logits)),
            overridden(self.model, "forward", functools.partial(self._decode, self.model.forward)),
            overridden(self.model, "log", functools.partial(_log_on_device, batch["text"].device, self.model.log)),
            self._chars_encoded_once(batch["text"], batch["context_text_tokens"], also_read=early) as read,
        ):
            step.target_count, step.first_phoneme = read.get("target_count"), read.get("first_phoneme")
            return self._stock("training_step")(batch, batch_idx)

    def prepare_context_tensors(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        prepared = super().prepare_context_tensors(*args, **kwargs)
        if self._step:
            mode = kwargs["training_mode"]
            wait = mode.streaming_speech_delay + (self._step.text_width if mode.text_input_mode == "full" else 0)
            self._step.latest_start = prepared[0].shape[1] + max(wait, mode.streaming_phonemes_delay)
        return prepared

    def prepare_text_channel_embeddings(
        self, text: Tensor, text_lens: Tensor, delay: Tensor, dropout_text_input: bool = False
    ) -> tuple[Tensor, Tensor]:
        return self._channel(self.model.embed_text_tokens(text, text_lens), text_lens, delay, dropout_text_input)

    def prepare_phoneme_channel_embeddings(
        self,
        phoneme_tokens: Tensor,
        phoneme_tokens_lens: Tensor,
        delay: Tensor,
        apply_corruption: bool = False,
        dropout_complete_phoneme_channel: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, str | None]:
        model = self.model
        clean, lengths = self._phoneme_steps(phoneme_tokens, phoneme_tokens_lens)
        fed, corruption = model.corrupt_stacked_phoneme_tokens(clean, lengths) if apply_corruption else (clean, None)
        if self._step:
            self._step.phoneme_targets = clean.shape[2] - 1
        channel = self._channel(model.embed_phoneme_tokens(fed), lengths, delay, dropout_complete_phoneme_channel)
        return *channel, fed, lengths, clean, corruption

    def prepare_audio_channel_embeddings(
        self, audio_codes: Tensor, audio_codes_lens: Tensor, delay: Tensor
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        model = self.model
        codes, steps = self._audio_steps(audio_codes, audio_codes_lens, model.audio_bos_id, model.audio_eos_id)
        targets, lengths = codes[:, :, 1:], steps - 1
        if self._step:
            self._step.audio_targets, self._step.audio_target_lengths = targets.shape[2], lengths
            if audio_codes_lens is not self._step.frames:
                self._step.target_count = None
        return *self._channel(model.embed_audio_tokens(codes[:, :, :-1]), lengths, delay), targets, lengths

    def slice_sequence_embeddings(
        self, sequence_embeddings: Tensor, context_lens: Tensor, target_lens: Tensor
    ) -> Tensor:
        step = self._step
        if step is None:
            return self._stock("slice_sequence_embeddings")(sequence_embeddings, context_lens, target_lens)
        if target_lens is not step.audio_target_lengths:
            offsets = torch.arange(step.phoneme_targets, device=context_lens.device)
            return at_steps(sequence_embeddings, context_lens[:, None] + offsets)
        rows, steps = step.supervised
        return sequence_embeddings[rows, context_lens[rows] + steps][None]

    def compute_loss(self, logits: Tensor, audio_codes: Tensor, audio_codes_lens: Tensor) -> tuple[Tensor, Tensor]:
        mask = self._audio_mask(audio_codes_lens, audio_codes.shape[2])
        if self._step:
            loss = self._step_losses(logits, self._supervised(audio_codes)).mean()
        else:
            loss = self._masked_loss(logits, audio_codes, mask)
        return loss, mask[:, None].expand_as(audio_codes)

    def compute_phoneme_loss(
        self, logits: Tensor, phoneme_tokens: Tensor, phoneme_tokens_lens: Tensor
    ) -> tuple[Tensor, Tensor]:
        mask = within(phoneme_tokens_lens, phoneme_tokens.shape[2])
        return self._masked_loss(logits, phoneme_tokens, mask), mask

    def _decode(self, forward: Callable[..., Any], inputs_embeds: Tensor, attention_mask: Tensor) -> Any:
        step = self._step
        assert step is not None and step.audio_target_lengths is not None
        if step.target_count is not None and getattr(self.model, "_loss_mask", None) is None:
            step.supervised = _valid_indices(step.audio_target_lengths, step.target_count)
        else:
            step.supervised = self._audio_mask(step.audio_target_lengths, step.audio_targets).nonzero(as_tuple=True)
        # The channels are as wide as they could be; the decoder gets only the steps that some row uses.
        inputs = inputs_embeds[:, : attention_mask.shape[1]].contiguous()
        heads = {"audio_steps": len(step.supervised[0]), "phoneme_steps": len(inputs) * step.phoneme_targets}
        with step.recomputation.in_decoder(**heads):
            return forward(inputs_embeds=inputs, attention_mask=_mask_for(self.model.decoder, attention_mask))

    def _to_read_early(self, batch: Batch, step: _Step) -> dict[str, Tensor]:
        """Scalars that would each cost a sync later, and can share one now, with the character encoder's tokens."""
        model, scalars = self.model, {}
        if model.phoneme_tokenizer is not None and model.phoneme_stacking_factor > 1 and "phoneme_tokens" in batch:
            step.phonemes = batch["phoneme_tokens"]
            scalars["first_phoneme"] = batch["phoneme_tokens"][0, 0]
        if (scalars or model.use_bpe_char_tokenizer) and "audio_codes" in batch:
            step.frames = batch["audio_codes_lens"]
            scalars["target_count"] = (batch["audio_codes_lens"] // model.frame_stacking_factor + 1).sum()
        return scalars

    def _phoneme_steps(self, tokens: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Stock's `stack_codes`, which syncs to see whether the tokens open with a BOS, and gives that a whole step."""
        ids, factor, step = self.model.phoneme_tokenizer, self.model.phoneme_stacking_factor, self._step
        if step and tokens is step.phonemes and step.first_phoneme == ids.bos_token_id:
            with_whole_bos = pad(tokens[:, None, 1:], (factor, 0), value=ids.bos_token_id)
            return stacked(with_whole_bos, lengths + factor - 1, factor, fill=ids.eos_token_id)
        return self.model.stack_codes(tokens[:, None], lengths, ids.bos_token_id, ids.eos_token_id, factor, 1)

    def _channel(
        self, embedded: Tensor, lengths: Tensor, delay: Tensor, dropped: bool = False
    ) -> tuple[Tensor, Tensor]:
        ends = delay.long() + lengths
        width = self._step.latest_start + embedded.shape[1] if self._step else int(ends.max())
        # Dropped by a product, so that its weights get gradients of zero as in stock, and the optimizer decays them.
        kept = within(lengths * (not dropped), embedded.shape[1])
        return delayed(embedded * kept[..., None], delay, width).to(torch.get_default_dtype()), ends

    def _audio_mask(self, lengths: Tensor, width: int) -> Tensor:
        chosen = getattr(self.model, "_loss_mask", None)  # A multi-turn model may leave out the user's steps.
        return within(lengths, width) if chosen is None else chosen

    def _supervised(self, codes: Tensor) -> Tensor:
        assert self._step is not None
        return codes.transpose(1, 2)[self._step.supervised]

    def _local_logits(self, hidden: Tensor, codes: Tensor, targets_offset_by_one: bool) -> Tensor:
        assert self._step is not None
        recomputed = self._step.recomputation.local_layers
        return teacher_forced_logits(self.model, hidden.squeeze(0), self._supervised(codes), recomputed)[None]

    def _masked_loss(self, logits: Tensor, codes: Tensor, mask: Tensor) -> Tensor:
        return (self._step_losses(logits, codes.transpose(1, 2)) * mask).sum() / mask.sum()

    def _step_losses(self, logits: Tensor, codes: Tensor) -> Tensor:
        """The mean over the last axis of `codes`. One call, since each slice of `logits` costs a whole gradient."""
        losses = self.model.cross_entropy_loss(logits.reshape(codes.numel(), -1), codes.flatten().long())
        return losses.view(codes.shape).mean(dim=-1)


def _log_on_device(
    device: torch.device, log: Callable[..., None], name: str, value: Any, *args: Any, **kwargs: Any
) -> None:
    """Lightning would copy a Python number to the device, and a copy waits for all the work before it."""
    if isinstance(value, int | float):
        value = torch.full((), value, dtype=torch.float32, device=device)
    log(name, value, *args, **kwargs)


def _valid_indices(lengths: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The row and the step of each position within its row's length. Given their `total`, this needs no sync."""
    lengths = lengths.long()
    rows = torch.repeat_interleave(lengths, output_size=total)
    row_starts = lengths.cumsum(dim=0) - lengths
    return rows, torch.arange(total, device=lengths.device) - row_starts[rows]


def _mask_for(decoder: Any, padding_mask: Tensor) -> Tensor | dict[str, None]:
    """Under a causal mask, padding on the right reaches no valid step, so the mask is dropped if the decoder allows.

    That spares the host syncs with which Transformers inspects one, and lets a GPU use flash attention.
    """
    config = decoder.config
    is_plainly_causal = (
        getattr(config, "model_type", None) in _TAKE_READY_MASKS
        and set(getattr(config, "layer_types", None) or ()) == {"full_attention"}
        and config._attn_implementation == "sdpa"
        and getattr(config, "is_causal", True)
    )
    return {"full_attention": None} if is_plainly_causal else padding_mask
