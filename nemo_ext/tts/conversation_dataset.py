"""Turning two-channel lhotse conversations into multi-turn EasyMagpieTTS batches."""

import io
import math
import random
import warnings
from typing import Any

import numpy as np
import soundfile
import torch
from lhotse import CutSet, Recording, SupervisionSegment
from lhotse.array import TemporalArray
from lhotse.cut import Cut
from lhotse.utils import compute_num_frames, fastcopy
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_ext.errors import InputError
from nemo_ext.tts import options
from nemo_ext.tts.batches import CROPPED_TURNS, USER_TURN_CODES, USER_TURN_LENGTHS, USER_TURN_PLACES, USER_TURNS
from nemo_ext.tts.contexts import MixedContextDataset
from nemo_ext.tts.conversations import (
    agent_audio,
    cached_user_turns,
    is_single_utterance,
    text_of,
    turns_of,
    user_turns,
)

_STOCK_SPEAKER = "| Language:en Dataset:conversations Speaker:agent |"  # NeMo's dataset insists on this form.

_OVERHANG = 0.05  # Seconds by which a rounded timestamp may stick out of a cut that nothing cropped.


class ConversationDataset(MixedContextDataset):
    """NeMo's dataset, for cuts whose supervisions name the speaker: user, agent or assistant.

    Either the cut's `recording` is the user's channel and `target_audio` (or `target_codes`) the agent's, or the
    recording has both channels and each supervision says which is its own. A single utterance in NeMo's usual form
    counts as one agent turn, so the two kinds of data can be mixed.

    A batch has stock's keys, with `text` laid out in time, and these:
        agent_mask, user_mask: `[batch, steps]`.
        cropped_turns: `[batch, 2]`, if any row starts or ends in the middle of an agent's turn.
        user_audio_turn_splitted: `[turns, samples]`, with `..._lens` `[turns]` and `..._indices` `[turns, 3]` (row,
            start sample, end sample). All three are None if no turn is left to encode.
        user_turn_codes: `[turns, codebooks, frames]`, with `..._lens` and `..._indices`, if any turn is cached.
        uncached_context_audio: `[rows, samples]`, with `..._lens` and `..._rows`, if only some rows need encoding.

    Args:
        frame_stacking_factor: codec frames in a step.
        load_user_audio: whether to read the user's channel at all.
    """

    def __init__(self, *, frame_stacking_factor: int = 1, load_user_audio: bool = True, **stock_options: Any) -> None:
        super().__init__(**stock_options)
        self.frame_stacking_factor = frame_stacking_factor
        self.load_user_audio = load_user_audio

    @classmethod
    def for_model(cls, model: Any, *, volume_norm: bool, mode: str) -> "ConversationDataset":
        from_config = ("load_cached_codes_if_available", "context_duration_min", "context_duration_max")
        from_model = (
            "sample_rate",
            "codec_model_samples_per_frame",
            "frame_stacking_factor",
            "text_conditioning_tokenizer_name",
            "add_language_to_context_text",
        )
        return cls(
            **{name: model.cfg[name] for name in from_config},
            **{name: getattr(model, name) for name in from_model},
            num_audio_codebooks=model.data_num_audio_codebooks,
            tokenizer_config=model.cfg.text_tokenizers,
            load_user_audio=options.multi_turn(model.cfg)["condition_on_user_speech"],
            volume_norm=volume_norm,
            dataset_type=mode,
            use_text_conditioning_tokenizer=True,
            load_16khz_audio=False,
        )

    def __getitem__(self, cuts: CutSet) -> dict[str, Any]:
        conversations = list(cuts)
        if self.load_cached_codes_if_available:
            for cut in conversations:
                _refuse_lost_codes(cut)
        # A batch holds codes for all of its rows or for none.
        cached = self.load_cached_codes_if_available and all(cut.has_custom("target_codes") for cut in conversations)
        batch = super().__getitem__([self._as_one_utterance(cut, cached) for cut in conversations])

        frames = batch["audio_codes_lens"] if cached else batch["audio_lens"] // self.codec_model_samples_per_frame
        steps = [math.ceil(count / self.frame_stacking_factor) for count in frames.tolist()]
        rows = list(zip(conversations, steps, strict=True))
        texts = [self._text_channel(cut, count) for cut, count in rows]
        batch["text"] = pad_sequence(texts, batch_first=True, padding_value=self.pad_id)
        batch["text_lens"] = torch.tensor([len(text) for text in texts], dtype=torch.int32)
        for role in ("agent", "user"):
            masks = [
                self._speaking(cut, role, count, len(text)) for (cut, count), text in zip(rows, texts, strict=True)
            ]
            batch[f"{role}_mask"] = pad_sequence(masks, batch_first=True)
        cropped = torch.tensor([[_is_mid_turn(cut, 0), _is_mid_turn(cut, cut.duration)] for cut in conversations])
        if cropped.any():
            batch[CROPPED_TURNS] = cropped
        return batch | self._user_turns(conversations if self.load_user_audio else [])

    def _as_one_utterance(self, cut: Cut, cached: bool) -> Cut:
        """The agent's side as a single utterance, so that NeMo's dataset can load it and the context."""
        turns = turns_of(cut, "agent")
        custom = {key: value for key, value in (cut.custom or {}).items() if key != "target_codes"}
        language = next((turn.language for turn in turns if turn.language), "en")
        custom.setdefault("lang", language)
        context = [{"context_text": turn.context_text} for turn in cut.supervisions if turn.has_custom("context_text")]
        summary = SupervisionSegment(
            id=cut.id,
            recording_id=cut.id,
            start=0,
            duration=cut.duration,
            text=" ".join(map(text_of, turns)),
            speaker=_STOCK_SPEAKER,
            custom=context[0] if context else None,
        )
        utterance = fastcopy(cut, supervisions=[summary], custom=custom)
        if cached:
            return utterance.attach_tensor("target_codes", self._agent_codes(cut))
        wave = io.BytesIO()
        soundfile.write(wave, agent_audio(cut, self.sample_rate), self.sample_rate, format="WAV", subtype="FLOAT")
        custom["target_audio"] = Recording.from_bytes(wave.getvalue(), cut.id)
        return utterance

    def _agent_codes(self, cut: Cut) -> np.ndarray:
        codes = cut.target_codes.load()
        rate = self.sample_rate / self.codec_model_samples_per_frame
        frames = math.ceil(round(cut.duration * rate, 3))
        if is_single_utterance(cut) or codes.shape[-1] <= frames + 1:
            return codes
        first = round((cut.start - getattr(cut.target_codes, "start", 0)) * rate)  # A window of a longer conversation.
        return codes[:, first : first + frames]

    def _step_at(self, seconds: float) -> int:
        """The nearest boundary between steps, with ties rounded up, as on NeMo's main branch."""
        step = self.codec_model_samples_per_frame * self.frame_stacking_factor / self.sample_rate
        return compute_num_frames(max(seconds, 0), step, self.sample_rate)

    def _text_channel(self, cut: Cut, steps: int) -> Tensor:
        """Each agent turn's tokens and an EOS from the step where it starts, and padding elsewhere."""
        tokenizer = random.choice(cut.tokenizer_names) if cut.has_custom("tokenizer_names") else "english_phoneme"
        tokens: list[int] = []
        for turn in turns_of(cut, "agent"):
            start = self._step_at(turn.start)
            if len(tokens) > start:
                warnings.warn(
                    "an agent turn has more text tokens than there are steps before the next one, whose text then "
                    "comes late. Use a tokenizer with longer tokens, or a smaller frame_stacking_factor.",
                    stacklevel=2,
                )
            tokens += [self.pad_id] * (start - len(tokens))
            tokens += [*self.text_tokenizer.encode(text_of(turn), tokenizer_name=tokenizer), self.eos_id]
        return torch.tensor(tokens + [self.pad_id] * (steps - len(tokens)), dtype=torch.int32)

    def _speaking(self, cut: Cut, role: str, steps: int, length: int) -> Tensor:
        mask = torch.zeros(length, dtype=torch.bool)
        for turn in turns_of(cut, role):
            runs_to_the_end = turn.end >= cut.duration - 1e-3  # The codec may have added a frame.
            mask[self._step_at(turn.start) : None if runs_to_the_end else min(self._step_at(turn.end), steps)] = True
        return mask

    def _user_turns(self, cuts: list[Cut]) -> dict[str, Tensor | None]:
        rate, frame = self.sample_rate, self.codec_model_samples_per_frame
        step = frame * self.frame_stacking_factor
        found: dict[str, list[tuple[Tensor, tuple[int, int, int]]]] = {USER_TURNS: [], USER_TURN_CODES: []}
        for row, cut in enumerate(cuts):
            turns = (
                cached_user_turns(cut, rate, samples_per_frame=frame) if self.load_cached_codes_if_available else None
            )
            key = USER_TURNS if turns is None else USER_TURN_CODES
            if turns is None:
                turns = user_turns(cut, rate, shortest=step, volume_norm=self.volume_norm)
            # Time first, which is the axis that `pad_sequence` pads.
            found[key] += [
                (torch.from_numpy(turn.T), (row, *span)) for span, turn in turns.items() if span[1] - span[0] >= step
            ]

        batch: dict[str, Tensor | None] = dict.fromkeys((USER_TURNS, USER_TURN_LENGTHS, USER_TURN_PLACES))
        for key, placed in found.items():
            if placed:
                batch[key] = pad_sequence([turn for turn, _ in placed], batch_first=True).movedim(1, -1)
                batch[f"{key}_lens"] = torch.tensor([len(turn) for turn, _ in placed])
                batch[f"{key}_indices"] = torch.tensor([place for _, place in placed])
        return batch


def _is_mid_turn(cut: Cut, edge: float) -> bool:
    """Whether one of the agent's turns lies across `edge`, which is the cut's start or its end."""
    across = [turn for turn in turns_of(cut, "agent") if turn.start < edge < turn.end]
    return any((turn.end - edge if edge else -turn.start) > _OVERHANG for turn in across)


def _refuse_lost_codes(cut: Cut) -> None:
    for field in ("target_codes", "context_codes"):
        codes = (cut.custom or {}).get(field)
        if isinstance(codes, TemporalArray) and codes.array is None:
            raise InputError(
                f"cut {cut.id} has lost its {field}, as happens when NeMo reads `cuts_path`. Export the cuts as lhotse "
                "Shar and use `shar_path`, or set model.load_cached_codes_if_available=false."
            )
