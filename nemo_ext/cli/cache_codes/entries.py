"""One entry of the input: its cut for the output, and the audio that NeMo's lhotse loader would encode for it."""

import hashlib
import io
import math
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from lhotse import MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.cut import Cut
from lhotse.shar.utils import to_shar_placeholder
from lhotse.utils import fastcopy

from nemo_ext.cli.audio import with_readable_audio
from nemo_ext.cli.cache_codes.output import FIELDS
from nemo_ext.errors import InputError
from nemo_ext.files import from_home
from nemo_ext.quiet_nemo import explained
from nemo_ext.training.manifests.manifest import Utterance
from nemo_ext.training.manifests.shards import name_of
from nemo_ext.tts.codec_record import CODEC_FIELD
from nemo_ext.tts.conversations import USER_CODE_SPANS, Span, agent_audio, turns_of, user_turns
from nemo_ext.tts.stock import check_speaker_format, normalize_volume

# NeMo reads these from the cut, and the rest from its supervision.
_CUT_KEYS = ("tokenizer_names", "validation_status")


@dataclass
class Audio:
    """One entry's cut, without codes yet, and the recordings that will give them."""

    cut: Cut
    whole: dict[str, np.ndarray]  # By the field that its codes go to.
    user_turns: dict[Span, np.ndarray] = field(default_factory=dict)


class CutEntry:
    def __init__(self, cut: Any) -> None:
        if not isinstance(cut, MonoCut | MultiCut):
            raise InputError(f"cut {cut.id} is a {type(cut).__name__}; save its audio first, with CutSet.save_audios.")
        if not cut.supervisions:
            raise InputError(f"cut {cut.id} has no supervision; give it its text and speaker.")
        _refuse_lost_context(cut)
        turns_of(cut, "agent")  # Raises on a speaker name that training would refuse.
        self._cut, self._bare = cut, _without_data(cut)
        recordings = (value for value in (cut.recording, *(cut.custom or {}).values()) if isinstance(value, Recording))
        sources = [source.source for recording in recordings for source in recording.sources]
        self.identity = ascii((cut.start, self._bare.to_dict(), _stamps(sources)))

    def load(self, rate: int, samples_per_frame: int, volume_norm: bool) -> Audio:
        cut = self._cut
        with explained(f"cut {name_of(cut)}: cannot load its audio", "repair or remove it"):
            whole = {"target_codes": agent_audio(cut, rate)}
            if cut.has_custom("context_audio"):
                whole["context_codes"] = cut.context_audio.resample(rate).load_audio().mean(axis=0)
            turns = user_turns(cut, rate, shortest=samples_per_frame, volume_norm=volume_norm)
        _check_samples([*whole.values(), *turns.values()], f"cut {name_of(cut)}")
        return Audio(self._bare, _as_encoded(whole, samples_per_frame, volume_norm), turns)


class ManifestEntry:
    def __init__(self, utterance: Utterance, index: int, manifest: Path) -> None:
        if utterance.other_channels:
            raise InputError(f"{utterance.origin}: audio_filepath lists several files; give one.")
        names = utterance.extra.get("tokenizer_names", ["any"])
        if not (names and isinstance(names, list) and all(isinstance(name, str) for name in names)):
            raise InputError(f"{utterance.origin}: tokenizer_names is {names!r:.40}; give a list of names.")
        self._utterances = {"target_codes": utterance}
        if context := _context_of(utterance, manifest.parent):
            self._utterances["context_codes"] = context
        self._id, self._dataset = f"{utterance.audio.stem}-{index}", manifest.name.partition(".")[0]
        described = [vars(each) | {"origin": None} for each in self._utterances.values()]
        self.identity = ascii((self._id, described, _stamps(each.audio for each in self._utterances.values())))

    def load(self, rate: int, samples_per_frame: int, volume_norm: bool) -> Audio:
        whole = {name: _loaded_as_in_shar(utterance, rate) for name, utterance in self._utterances.items()}
        return Audio(self._cut(len(whole["target_codes"]) / rate), _as_encoded(whole, samples_per_frame, volume_norm))

    def _cut(self, duration: float) -> Cut:
        utterance = self._utterances["target_codes"]
        extra = dict(utterance.extra)
        speaker = str(extra.pop("speaker", "unknown"))
        in_speaker = re.match(r"\| Language:(\w+) ", speaker)
        named = (extra.pop("lang", None), extra.pop("language", None), in_speaker and in_speaker[1], "en")
        language = str(next(filter(None, named)))
        if not check_speaker_format(speaker):
            tag, dataset = (re.sub(r"\W", "_", word) or "_" for word in (language, self._dataset))
            speaker = f"| Language:{tag} Dataset:{dataset} Speaker:{speaker or 'unknown'} |"
        custom = {"lang": language} | {key: extra.pop(key) for key in _CUT_KEYS if key in extra}
        recording = Recording.from_file(utterance.audio, self._id)
        supervision = SupervisionSegment(
            self._id, self._id, 0, duration, text=utterance.text, language=language, speaker=speaker, custom=extra
        )
        return _without_data(
            MonoCut(self._id, utterance.offset, duration, 0, [supervision], recording=recording, custom=custom)
        )


Entry = CutEntry | ManifestEntry


def _refuse_lost_context(cut: Any) -> None:
    """A cut that refers to a context must have its audio, or the context would be silently dropped."""
    if cut.has_custom("context_audio"):
        return
    references = [name for name in ("context_codes", "context_recording") if cut.has_custom(name)]
    for supervision in cut.supervisions:
        if supervision.has_custom("context_recording_id") and not supervision.has_custom("context_text"):
            references.append("context_recording_id")
    if references:
        raise InputError(
            f"cut {name_of(cut)} has {references[0]}, but no context_audio to encode; add that field or its folder, or "
            f"drop {references[0]}."
        )


def _without_data(cut: Any) -> Cut:
    """A copy without in-memory data or old codes. Shar starts every cut at 0, so a later one loses its audio paths."""

    def stays(value: Any) -> bool:
        return not hasattr(value, "is_in_memory") or (cut.start == 0 and not value.is_in_memory)

    stale = (*FIELDS, USER_CODE_SPANS, CODEC_FIELD, "shard_origin", "shar_epoch")
    custom = {key: value for key, value in (cut.custom or {}).items() if key not in stale and stays(value)}
    recording = cut.recording if stays(cut.recording) else to_shar_placeholder(cut.recording, cut)
    return fastcopy(cut, start=0, recording=recording, features=None, custom=custom)


def _context_of(utterance: Utterance, folder: Path) -> Utterance | None:
    extra, origin = utterance.extra, utterance.origin
    if not (name := extra.get("context_audio_filepath")):
        if extra.get("context_audio_codes_path"):
            raise InputError(
                f"{origin}: nothing says which codec made context_audio_codes_path; add context_audio_filepath, "
                "which will be encoded in its place."
            )
        return None
    path = next((path for path in (folder / from_home(str(name)), Path(str(name))) if path.is_file()), None)
    if path is None:
        raise InputError(f"{origin}: no context audio {name!r:.200}; give a path relative to the manifest.")
    duration, offset = (_seconds(utterance, f"context_audio_{key}") for key in ("duration", "offset"))
    return Utterance(path.absolute(), duration, offset=offset, origin=origin)


def _seconds(utterance: Utterance, key: str) -> float:
    """The value of `key`, or 0 if it is absent. A duration of 0 reads to the end."""
    value = utterance.extra.get(key) or 0
    with suppress(TypeError, ValueError):
        if 0 <= float(value) < math.inf:
            return float(value)
    raise InputError(f"{utterance.origin}: {key} is {value!r:.40}; give a number of seconds.")


def _loaded_as_in_shar(utterance: Utterance, rate: int) -> np.ndarray:
    """NeMo's converter cuts the segment out at the file's own rate, and its loader then resamples that with lhotse."""
    (utterance,) = with_readable_audio([utterance])
    with explained(f"{utterance.origin}: cannot load {utterance.audio}", "repair or remove it"):
        recording = Recording.from_file(utterance.audio)
        rest = recording.duration - utterance.offset
        samples = recording.load_audio(offset=utterance.offset, duration=min(utterance.duration or rest, rest))
        if recording.sampling_rate != rate:
            segment = io.BytesIO()
            soundfile.write(segment, samples.T, recording.sampling_rate, format="WAV", subtype="FLOAT")
            samples = Recording.from_bytes(segment.getvalue(), recording.id).resample(rate).load_audio()
    _check_samples([mono := samples.mean(axis=0)], f"{utterance.origin}: {utterance.audio}")
    return mono


def _check_samples(recordings: list[np.ndarray], name: str) -> None:
    if not all(len(audio) and np.isfinite(audio).all() for audio in recordings):
        raise InputError(f"{name} has no samples, or samples that are not finite; repair or remove it.")


def _as_encoded(recordings: dict[str, np.ndarray], samples_per_frame: int, volume_norm: bool) -> dict[str, np.ndarray]:
    recordings = {name: normalize_volume(audio) if volume_norm else audio for name, audio in recordings.items()}
    # NeMo's datasets pad a target to the next frame, so one that ends on a frame gains a whole one.
    target = recordings["target_codes"]
    return recordings | {"target_codes": np.pad(target, (0, samples_per_frame - len(target) % samples_per_frame))}


def _stamps(sources: Iterable[str | bytes | Path]) -> list[object]:
    """What tells a later run that the audio has changed: a digest if it is in memory, or a file's size and time."""
    stamps: list[object] = []
    for source in sources:
        if isinstance(source, bytes):
            stamps.append(hashlib.sha256(source).hexdigest())
        else:
            with suppress(OSError):  # A URL, or the original of audio that a Shar holds.
                status = Path(source).stat()
                stamps.append((status.st_size, status.st_mtime_ns))
    return stamps
