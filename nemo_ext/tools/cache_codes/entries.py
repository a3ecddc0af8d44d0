"""The input's entries, whichever form it has: each one's cut for the output, and the audio to encode for it."""

import json
import re
import tarfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from lhotse import CutSet, MonoCut, MultiCut, Recording, SupervisionSegment
from lhotse.cut import Cut
from lhotse.shar.utils import to_shar_placeholder
from lhotse.utils import fastcopy

from nemo_ext.errors import InputError
from nemo_ext.formats.files import open_binary
from nemo_ext.formats.manifest import MAX_ENTRY_CHARACTERS, Utterance, read_manifest
from nemo_ext.tools.audio import load_audio
from nemo_ext.tools.cache_codes.output import FIELDS
from nemo_ext.tts.conversations import USER_CODE_SPANS, Span, agent_audio, turns_of, user_turns
from nemo_ext.tts.stock import check_speaker_format, normalize_volume

# What lhotse raises on a damaged file or a line that is not a cut.
_UNREADABLE = (AssertionError, EOFError, KeyError, OSError, TypeError, ValueError, tarfile.TarError, zlib.error)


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
        if cut.has_custom("context_codes") and not cut.has_custom("context_audio"):
            raise InputError(f"cut {cut.id} has context_codes, but no context_audio to encode; add it, or drop them.")
        turns_of(cut, "agent")  # Refuses a speaker that training would.
        self._cut, self._bare = cut, _without_data(cut)
        self.identity = ascii((cut.start, self._bare.to_dict()))

    def load(self, rate: int, samples_per_frame: int, volume_norm: bool) -> Audio:
        cut = self._cut
        try:
            whole = {"target_codes": agent_audio(cut, rate)}
            if cut.has_custom("context_audio"):
                whole["context_codes"] = cut.context_audio.resample(rate).load_audio()[0]
            turns = user_turns(cut, rate, shortest=samples_per_frame, volume_norm=volume_norm)
        except InputError:
            raise
        except Exception as error:  # Each of lhotse's audio backends raises its own.
            raise InputError(f"cut {cut.id}: cannot load its audio ({_brief(error)}); mend or remove it.") from None
        if not all(len(audio) and np.isfinite(audio).all() for audio in (*whole.values(), *turns.values())):
            raise InputError(f"cut {cut.id} has no samples, or samples that are not finite; mend or remove it.")
        return Audio(self._bare, _at_volume(whole, volume_norm), turns)


class ManifestEntry:
    def __init__(self, utterance: Utterance, index: int, manifest: Path) -> None:
        self._utterances = {"target_codes": utterance}
        if name := utterance.extra.get("context_audio_filepath"):
            self._utterances["context_codes"] = _context_of(utterance, str(name), manifest.parent)
        self._id, self._dataset = f"{utterance.audio.stem}-{index}", manifest.name.partition(".")[0]
        self.identity = ascii((self._id, [vars(each) | {"origin": None} for each in self._utterances.values()]))

    def load(self, rate: int, samples_per_frame: int, volume_norm: bool) -> Audio:
        whole = {name: load_audio(utterance, rate).numpy() for name, utterance in self._utterances.items()}
        return Audio(self._cut(len(whole["target_codes"]) / rate), _at_volume(whole, volume_norm))

    def _cut(self, duration: float) -> Cut:
        utterance = self._utterances["target_codes"]
        extra = dict(utterance.extra)
        language, speaker = str(extra.pop("language", "en")), str(extra.pop("speaker", "unknown"))
        if not check_speaker_format(speaker):
            tag, dataset = (re.sub(r"\W", "_", word) or "_" for word in (language, self._dataset))
            speaker = f"| Language:{tag} Dataset:{dataset} Speaker:{speaker or 'unknown'} |"
        custom = {"lang": language}
        if "tokenizer_names" in extra:
            custom["tokenizer_names"] = extra.pop("tokenizer_names")
        recording = Recording.from_file(utterance.audio, self._id)
        said = SupervisionSegment(
            self._id, self._id, 0, duration, text=utterance.text, language=language, speaker=speaker, custom=extra
        )
        return _without_data(
            MonoCut(self._id, utterance.offset, duration, 0, [said], recording=recording, custom=custom)
        )


Entry = CutEntry | ManifestEntry


def read_entries(source: Path) -> Iterator[Entry]:
    if not source.is_dir() and not _holds_cuts(source):
        utterances = enumerate(read_manifest(source, need_text=True))
        yield from (ManifestEntry(utterance, index, source) for index, utterance in utterances)
        return
    number = 0
    try:
        cuts = CutSet.from_shar(in_dir=source) if source.is_dir() else CutSet.from_jsonl_lazy(source)
        for cut in cuts:
            yield CutEntry(cut)
            number += 1
    except InputError:
        raise
    except _UNREADABLE as error:
        raise InputError(f"{source}: cannot read cut number {number + 1} ({_brief(error)}); export it again.") from None


def count_entries(source: Path) -> int:
    """Also finds a malformed entry before any is encoded, except in Shar, where that would read all of the audio."""
    if not source.is_dir():
        return sum(1 for _ in read_entries(source))
    count = 0
    for path in source.glob("cuts.*jsonl*"):
        with open_binary(path) as lines:
            try:
                count += sum(1 for _ in lines)
            except _UNREADABLE as error:
                raise InputError(f"{path} is damaged ({_brief(error)}); copy it again.") from None
    if not count:
        raise InputError(f"{source} holds no cuts.*.jsonl.gz; give a Shar folder, a NeMo manifest or lhotse cuts.")
    return count


def _holds_cuts(path: Path) -> bool:
    try:
        with open_binary(path) as stream:
            first = json.loads(stream.readline(100 * MAX_ENTRY_CHARACTERS))
    except _UNREADABLE:
        return False  # The manifest reader will say what is wrong.
    return isinstance(first, dict) and str(first.get("type")).endswith("Cut")


def _without_data(cut: Any) -> Cut:
    """Shar starts every cut at 0, so only one that does already can go on naming its audio files."""

    def stays(value: Any) -> bool:
        return not hasattr(value, "is_in_memory") or (cut.start == 0 and not value.is_in_memory)

    stale = (*FIELDS, USER_CODE_SPANS, "shard_origin", "shar_epoch")
    custom = {key: value for key, value in (cut.custom or {}).items() if key not in stale and stays(value)}
    recording = cut.recording if stays(cut.recording) else to_shar_placeholder(cut.recording, cut)
    return fastcopy(cut, start=0, recording=recording, features=None, custom=custom)


def _context_of(utterance: Utterance, name: str, folder: Path) -> Utterance:
    path = next((path for path in (folder / name, Path(name)) if path.is_file()), None)
    if path is None:
        raise InputError(f"{utterance.origin}: no context audio {name!r:.200}; give a path relative to the manifest.")
    seconds = utterance.extra.get("context_audio_duration") or 0  # 0 reads all of it.
    if not isinstance(seconds, int | float) or seconds < 0:
        raise InputError(f"{utterance.origin}: context_audio_duration is {seconds!r:.40}; give a number of seconds.")
    return Utterance(path.absolute(), seconds, origin=utterance.origin)


def _at_volume(recordings: dict[str, np.ndarray], volume_norm: bool) -> dict[str, np.ndarray]:
    return {name: normalize_volume(audio) if volume_norm else audio for name, audio in recordings.items()}


def _brief(error: Exception) -> str:
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]:.200}"
