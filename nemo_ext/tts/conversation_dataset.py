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
from lhotse.utils import fastcopy
from nemo.collections.tts.data.text_to_speech_dataset_lhotse import MagpieTTSLhotseDataset, check_speaker_format
from nemo.collections.tts.parts.utils.tts_dataset_utils import normalize_volume
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from nemo_ext.errors import InputError
from nemo_ext.tts.batches import USER_TURN_LENGTHS, USER_TURN_PLACES, USER_TURNS

_ROLES = {"user": "user", "agent": "agent", "assistant": "agent"}
_STOCK_SPEAKER = "| Language:en Dataset:conversations Speaker:agent |"  # NeMo's dataset insists on this form.


class ConversationDataset(MagpieTTSLhotseDataset):
    """NeMo's dataset, for cuts whose supervisions name the speaker: user, agent or assistant.

    Either the cut's `recording` is the user's channel and `target_audio` (or `target_codes`) the agent's, or the
    recording has both channels and each supervision says which is its own. A single utterance in NeMo's usual form
    counts as one agent turn, so the two kinds of data can be mixed.

    A batch has stock's keys, with `text` laid out in time, and these:
        agent_mask, user_mask: `[batch, steps]`.
        user_audio_turn_splitted: `[turns, samples]`, with `..._lens` `[turns]` and `..._indices` `[turns, 3]` (row,
            start sample, end sample). All three are None if the user never speaks.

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
            load_user_audio=bool(model.cfg.get("condition_on_user_speech")),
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
        return batch | self._user_turns(conversations if self.load_user_audio else [])

    def _as_one_utterance(self, cut: Cut, cached: bool) -> Cut:
        """The agent's side as NeMo's dataset expects it, which then loads it and the context."""
        turns = _turns(cut, "agent")
        custom = {key: value for key, value in (cut.custom or {}).items() if key != "target_codes"}
        language = next((turn.language for turn in turns if turn.language), "en")
        custom.setdefault("lang", language)
        context = [{"context_text": turn.context_text} for turn in cut.supervisions if turn.has_custom("context_text")]
        summary = SupervisionSegment(
            id=cut.id,
            recording_id=cut.id,
            start=0,
            duration=cut.duration,
            text=" ".join(map(_text_of, turns)),
            speaker=_STOCK_SPEAKER,
            custom=context[0] if context else None,
        )
        utterance = fastcopy(cut, supervisions=[summary], custom=custom)
        if cached:
            return utterance.attach_tensor("target_codes", self._agent_codes(cut))
        wave = io.BytesIO()
        soundfile.write(wave, self._agent_audio(cut), self.sample_rate, format="WAV", subtype="FLOAT")
        custom["target_audio"] = Recording.from_bytes(wave.getvalue(), cut.id)
        return utterance

    def _agent_codes(self, cut: Cut) -> np.ndarray:
        codes = cut.target_codes.load()
        rate = self.sample_rate / self.codec_model_samples_per_frame
        frames = math.ceil(round(cut.duration * rate, 3))
        if _is_single_utterance(cut) or codes.shape[-1] <= frames + 1:
            return codes
        first = round((cut.start - getattr(cut.target_codes, "start", 0)) * rate)  # A window of a longer conversation.
        return codes[:, first : first + frames]

    def _agent_audio(self, cut: Cut) -> np.ndarray:
        if not cut.has_custom("target_audio"):
            return self._channel(cut, "agent")
        target = cut.target_audio.resample(self.sample_rate)
        if _is_single_utterance(cut) or target.duration <= cut.duration + 1e-3:
            return target.load_audio()[0]
        return target.load_audio(offset=cut.start, duration=cut.duration)[0]

    def _channel(self, cut: Cut, role: str) -> np.ndarray:
        """One speaker's channel of the cut's own recording."""
        if cut.num_channels == 1 and role == "user":
            return cut.resample(self.sample_rate).load_audio()[0]
        channels = {
            name: {int(channel) for turn in _turns(cut, name) for channel in np.atleast_1d(turn.channel)}
            for name in ("user", "agent")
        }
        other = channels["user" if role == "agent" else "agent"]
        own = (channels[role] or set(np.atleast_1d(cut.channel).tolist())) - other
        if cut.num_channels == 1 or len(own) != 1:
            raise InputError(
                f"cut {cut.id} has no channel that is the {role}'s alone. Give it `target_audio` for the agent, or a "
                "two-channel recording with each supervision on its speaker's channel."
            )
        return cut.resample(self.sample_rate).load_audio(channel=own.pop())[0]

    def _step_at(self, seconds: float) -> int:
        return max(
            round(seconds * self.sample_rate / self.codec_model_samples_per_frame / self.frame_stacking_factor), 0
        )

    def _text_channel(self, cut: Cut, steps: int) -> Tensor:
        """Each agent turn's tokens and an EOS from the step where it starts, and padding elsewhere."""
        tokenizer = random.choice(cut.tokenizer_names) if cut.has_custom("tokenizer_names") else "english_phoneme"
        tokens: list[int] = []
        for turn in _turns(cut, "agent"):
            start = self._step_at(turn.start)
            if len(tokens) > start:
                warnings.warn(
                    "an agent turn has more text tokens than there are steps before the next one, whose text then "
                    "comes late. Use a tokenizer with longer tokens, or a smaller frame_stacking_factor.",
                    stacklevel=2,
                )
            tokens += [self.pad_id] * (start - len(tokens))
            tokens += [*self.text_tokenizer.encode(_text_of(turn), tokenizer_name=tokenizer), self.eos_id]
        return torch.tensor(tokens + [self.pad_id] * (steps - len(tokens)), dtype=torch.int32)

    def _speaking(self, cut: Cut, role: str, steps: int, length: int) -> Tensor:
        mask = torch.zeros(length, dtype=torch.bool)
        for turn in _turns(cut, role):
            runs_to_the_end = turn.end >= cut.duration - 1e-3  # The codec may have added a frame.
            mask[self._step_at(turn.start) : None if runs_to_the_end else min(self._step_at(turn.end), steps)] = True
        return mask

    def _user_turns(self, cuts: list[Cut]) -> dict[str, Tensor | None]:
        turns, places = [], []
        for row, cut in enumerate(cuts):
            if not _turns(cut, "user"):
                continue
            audio = self._channel(cut, "user")
            audio = normalize_volume(audio) if self.volume_norm else audio
            for start, end in self._user_spans(cut, len(audio)):
                turns.append(torch.from_numpy(audio[start:end]))
                places.append((row, start, end))
        if not turns:
            return dict.fromkeys((USER_TURNS, USER_TURN_LENGTHS, USER_TURN_PLACES))
        return {
            USER_TURNS: pad_sequence(turns, batch_first=True),
            USER_TURN_LENGTHS: torch.tensor([len(turn) for turn in turns]),
            USER_TURN_PLACES: torch.tensor(places),
        }

    def _user_spans(self, cut: Cut, samples: int) -> list[tuple[int, int]]:
        """Sample ranges inside the cut, with overlapping ones merged and those too short for a step left out."""
        spans: list[tuple[int, int]] = []
        for turn in _turns(cut, "user"):
            start, end = max(round(turn.start * self.sample_rate), 0), min(round(turn.end * self.sample_rate), samples)
            if spans and start < spans[-1][1]:
                spans[-1] = (spans[-1][0], max(spans[-1][1], end))
            else:
                spans.append((start, end))
        shortest = self.codec_model_samples_per_frame * self.frame_stacking_factor
        return [(start, end) for start, end in spans if end - start >= shortest]


def _refuse_lost_codes(cut: Cut) -> None:
    for field in ("target_codes", "context_codes"):
        codes = (cut.custom or {}).get(field)
        if isinstance(codes, TemporalArray) and codes.array is None:
            raise InputError(
                f"cut {cut.id} has lost its {field}, as happens when NeMo reads `cuts_path`. Export the cuts as lhotse "
                "Shar and use `shar_path`, or set model.load_cached_codes_if_available=false."
            )


def _is_single_utterance(cut: Cut) -> bool:
    return len(cut.supervisions) == 1 and check_speaker_format(cut.supervisions[0].speaker or "")


def _turns(cut: Cut, role: str) -> list[SupervisionSegment]:
    if _is_single_utterance(cut):
        return [fastcopy(cut.supervisions[0], start=0, duration=cut.duration)] if role == "agent" else []
    for turn in cut.supervisions:
        if (turn.speaker or "").lower() not in _ROLES:
            raise InputError(
                f"cut {cut.id}: supervision {turn.id} has the speaker {turn.speaker!r}; use {', '.join(_ROLES)}."
            )
    return sorted(
        (turn for turn in cut.supervisions if _ROLES[turn.speaker.lower()] == role), key=lambda turn: turn.start
    )


def _text_of(turn: SupervisionSegment) -> str:
    text = turn.normalized_text if turn.has_custom("normalized_text") else turn.text
    if text is None:
        raise InputError(f"supervision {turn.id} is the agent's and has no text; give it its transcript.")
    return text
