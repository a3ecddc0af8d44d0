"""Building the decoder's input without a host sync for each token or row."""

import functools
import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.tts.lean.char_embeddings import CharEmbeddings
from nemo_ext.tts.stock import EasyMagpieTTSModel
from nemo_ext.tts.timeline import bracketed_steps, joined, within


class LeanInputs:
    """Replacements for the methods of `model` that training and generation share. They return what stock's do.

    Args:
        wrappers: by name, wrappers of stock methods that were set on the instance. They are called in stock's place.
    """

    def __init__(self, model: EasyMagpieTTSModel, wrappers: Mapping[str, Callable[..., Any]] | None = None) -> None:
        self.model = model
        self._wrappers = wrappers or {}
        self._char_table: CharEmbeddings | None = None

    @property
    def _trims_context(self) -> bool:
        return True

    def embed_text_tokens(
        self, text_tokens: Tensor, text_lens: Tensor | None = None, disable_cas_embedding: bool = False
    ) -> Tensor:
        model = self.model
        if disable_cas_embedding and model.disable_subword_embedding:
            raise ValueError("disable_cas_for_context_text leaves no embedding under disable_subword_embedding.")
        subwords = None if model.disable_subword_embedding else model.decoder.get_input_embeddings()(text_tokens)
        if subwords is not None and (disable_cas_embedding or not model.use_bpe_char_tokenizer):
            return subwords
        table = self._char_table or CharEmbeddings.of(
            model.cas_encoder, text_tokens.flatten().tolist(), text_tokens.device
        )
        chars = table[text_tokens].to(torch.get_default_dtype())
        if text_lens is not None:
            chars = chars * within(text_lens, text_tokens.shape[1])[..., None]
        return chars if subwords is None else subwords + chars

    def prepare_context_tensors(
        self,
        context_text_tokens: Tensor,
        context_text_tokens_lens: Tensor,
        context_audio_codes: Tensor | None = None,
        context_audio_codes_lens: Tensor | None = None,
        context_audio: Tensor | None = None,
        context_audio_lens: Tensor | None = None,
        training_mode: Any = None,
        dropout_conditional_input: bool = False,
    ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        model = self.model
        if context_audio_codes is None or context_audio_codes_lens is None:
            if context_audio is None:
                raise ValueError("give context_audio_codes with their lengths, or context_audio.")
            context_audio_codes, context_audio_codes_lens = model._codec_helper.audio_to_codes(
                context_audio, context_audio_lens
            )
        codes, steps = self._audio_steps(
            context_audio_codes, context_audio_codes_lens, model.context_audio_bos_id, model.context_audio_eos_id
        )
        without_chars = model.disable_cas_for_context_text
        voice = self._embed_context_audio(codes, steps)
        text = model.embed_text_tokens(context_text_tokens, context_text_tokens_lens, without_chars)
        parts = [(voice, steps), (text, context_text_tokens_lens)]
        ones = torch.ones(len(codes), 1, dtype=torch.long, device=codes.device)
        if model.task_embedding is not None:
            mode = training_mode or model.training_modes[0]
            parts.insert(0, (model.task_embedding(ones * mode.mode_idx), ones[:, 0]))
        context, lengths = joined(parts, trim=self._trims_context)
        if dropout_conditional_input:
            # Stock fills every row as far as the longest one goes.
            filled = within(lengths.max().expand_as(lengths), context.shape[1])
            context = model.embed_text_tokens(ones * model.cfg_unk_token_id, None, without_chars) * filled[..., None]
        return context, lengths, codes, steps

    def _stock(self, name: str) -> Callable[..., Any]:
        return self._wrappers.get(name) or functools.partial(getattr(EasyMagpieTTSModel, name), self.model)

    def _embed_context_audio(self, codes: Tensor, steps: Tensor) -> Tensor:
        model, rows = self.model, len(codes)
        embedded = model.embed_audio_tokens(codes)
        if not model.use_speaker_encoder:
            return embedded
        chance = model.train_shuffle_context_embedding_prob if model.training and rows > 1 else 0
        if chance > 0 and random.random() < chance:
            return embedded.roll(random.randint(1, rows - 1), dims=0)
        return model.encode_context_audio_embeddings(embedded, steps)

    def _audio_steps(self, codes: Tensor, lengths: Tensor, bos_id: int, eos_id: int) -> tuple[Tensor, Tensor]:
        if self.model._codec_converter is not None:
            codes = self.model._codec_converter.convert_original_to_new(audio_tokens=codes, audio_lens=lengths).long()
        return bracketed_steps(codes, lengths, bos_id, eos_id, self.model.frame_stacking_factor)

    @contextmanager
    def _chars_encoded_once(
        self, *texts: Tensor, also_read: Mapping[str, Tensor] | None = None
    ) -> Iterator[dict[str, int]]:
        """Run the character encoder once, on all of a batch's tokens and the two that stock adds by itself.

        That takes one sync, which also reads the scalars `also_read`. Their values are yielded.
        """
        model, table, scalars = self.model, None, also_read or {}
        wanted = [*scalars.values(), *(texts if model.use_bpe_char_tokenizer else ())]
        values = torch.cat([each.flatten().long() for each in wanted]).tolist() if wanted else []
        if model.use_bpe_char_tokenizer:
            tokens = (*values[len(scalars) :], model.eos_id, model.cfg_unk_token_id)
            table = CharEmbeddings.of(model.cas_encoder, tokens, texts[0].device)
        with overridden(self, "_char_table", table):
            yield dict(zip(scalars, values, strict=False))
