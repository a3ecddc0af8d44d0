"""Reading a lhotse cut as a conversation: who speaks when, and on which channel."""

import re

import numpy as np
from lhotse import SupervisionSegment
from lhotse.cut import Cut
from lhotse.utils import fastcopy

from nemo_ext.errors import InputError
from nemo_ext.tts.stock import check_speaker_format, normalize_volume

USER_CODES = "user_codes"  # A cut's field: the codes of its user's turns, end to end, [codebooks, frames].
USER_CODE_SPANS = "user_code_spans"  # The start sample, end sample and frames of each of those turns.

Span = tuple[int, int]

_ROLES = {"user": "user", "agent": "agent", "assistant": "agent"}
_TIMESTAMP = re.compile(r"<\|\d+\|>")


def is_single_utterance(cut: Cut) -> bool:
    return len(cut.supervisions) == 1 and check_speaker_format(cut.supervisions[0].speaker or "")


def turns_of(cut: Cut, role: str) -> list[SupervisionSegment]:
    if is_single_utterance(cut):
        return [fastcopy(cut.supervisions[0], start=0, duration=cut.duration)] if role == "agent" else []
    for turn in cut.supervisions:
        if (turn.speaker or "").lower() not in _ROLES:
            raise InputError(
                f"cut {cut.id}: supervision {turn.id} has the speaker {turn.speaker!r}; use {', '.join(_ROLES)}, or "
                "for a single utterance NeMo's form, '| Language:en Dataset:name Speaker:name |'."
            )
    return sorted(
        (turn for turn in cut.supervisions if _ROLES[turn.speaker.lower()] == role), key=lambda turn: turn.start
    )


def text_of(turn: SupervisionSegment) -> str:
    text = turn.normalized_text if turn.has_custom("normalized_text") else turn.text
    if text is None:
        raise InputError(f"supervision {turn.id} is the agent's and has no text; give it its transcript.")
    return " ".join(_TIMESTAMP.sub("", text).split()) if _TIMESTAMP.search(text) else text


def agent_audio(cut: Cut, rate: int) -> np.ndarray:
    if not cut.has_custom("target_audio"):
        return _channel(cut, "agent", rate)
    target = cut.target_audio.resample(rate)
    if is_single_utterance(cut) or target.duration <= cut.duration + 1e-3:
        return target.load_audio().mean(axis=0)
    return target.load_audio(offset=cut.start, duration=cut.duration).mean(axis=0)


def user_turns(cut: Cut, rate: int, *, shortest: int, volume_norm: bool) -> dict[Span, np.ndarray]:
    """The audio of each of `user_spans`."""
    if not turns_of(cut, "user"):
        return {}
    audio = _channel(cut, "user", rate)
    audio = normalize_volume(audio) if volume_norm else audio
    return {(start, end): audio[start:end] for start, end in user_spans(cut, rate, len(audio), shortest)}


def user_spans(cut: Cut, rate: int, samples: int, shortest: int) -> list[Span]:
    """Sample ranges inside the cut, with overlapping ones merged and those shorter than `shortest` left out."""
    spans: list[Span] = []
    for turn in turns_of(cut, "user"):
        start, end = max(round(turn.start * rate), 0), min(round(turn.end * rate), samples)
        if spans and start < spans[-1][1]:
            spans[-1] = (spans[-1][0], max(spans[-1][1], end))
        else:
            spans.append((start, end))
    return [(start, end) for start, end in spans if end - start >= shortest]


def cached_user_turns(cut: Cut, rate: int, *, samples_per_frame: int) -> dict[Span, np.ndarray] | None:
    """The codes of each of `user_spans`. None if they are not cached, or the cut was cropped since."""
    if not cut.has_custom(USER_CODES):
        return None
    stored = cut.custom[USER_CODE_SPANS]
    spans = [(start, end) for start, end, _ in stored]
    wanted = user_spans(cut, rate, round(cut.duration * rate), samples_per_frame)
    # Resampling may round a recording's last sample either way.
    if len(wanted) != len(spans) or not np.allclose(wanted, spans, rtol=0, atol=1):
        return None
    ends = np.cumsum([frames for _, _, frames in stored])
    return dict(zip(spans, np.split(cut.custom[USER_CODES].load(), ends[:-1], axis=1), strict=True))


def _channel(cut: Cut, role: str, rate: int) -> np.ndarray:
    """One speaker's channel of the cut's own recording."""
    if not cut.has_recording or any(source.type == "shar" for source in cut.recording.sources):
        raise InputError(
            f"cut {cut.id} has no audio, and the {role}'s is needed here. Cached cuts must be read whole, with "
            "model.load_cached_codes_if_available=true, and in batches of cached cuts."
        )
    if cut.num_channels == 1 and (role == "user" or is_single_utterance(cut)):
        return cut.resample(rate).load_audio()[0]
    channels = {
        name: {int(channel) for turn in turns_of(cut, name) for channel in np.atleast_1d(turn.channel)}
        for name in ("user", "agent")
    }
    other = channels["user" if role == "agent" else "agent"]
    own = (channels[role] or set(np.atleast_1d(cut.channel).tolist())) - other
    if cut.num_channels == 1 or len(own) != 1:
        raise InputError(
            f"cut {cut.id} has no channel that is the {role}'s alone. Give it `target_audio` for the agent, or a "
            "two-channel recording with each supervision on its speaker's channel."
        )
    return cut.resample(rate).load_audio(channel=own.pop())[0]
