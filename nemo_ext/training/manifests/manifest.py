"""Reading NeMo manifests as NeMo interprets them, without importing it. An error names the file and the line."""

import heapq
import json
import math
import os
import random
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import soundfile

from nemo_ext.errors import InputError
from nemo_ext.files import atomic_output, expand_paths, from_home
from nemo_ext.training.manifests.json_lines import MAX_ENTRY_CHARACTERS, check_length, read_entries

_OTHER_TARGETS = {"token_labels", "label", "labels"}  # an entry can train on these, with no transcript
_NO_TEXT = "the transcript is empty"


@dataclass(frozen=True)
class Utterance:
    audio: Path
    duration: float
    text: str = ""
    offset: float = 0.0
    extra: dict[str, Any] = field(default_factory=dict)  # the keys that we do not read
    origin: str = field(default="", compare=False)  # its file and line
    other_channels: tuple[Path, ...] = ()  # if each channel has its own file
    spans: list[dict[str, str]] | None = None  # the transcript, where it is a list of `{"str": ..., "lang": ...}`

    @property
    def recordings(self) -> tuple[Path, ...]:
        return self.audio, *self.other_channels


def read_manifest(
    path: str | Path, *, need_text: bool = False, text_field: str = "text", skip_marked: bool = False
) -> Iterator[Utterance]:
    """Yield each entry with its audio path made absolute, or raise `InputError` with file, line and cause.

    Args:
        path: one file, or several in any form that `expand_paths` takes.
        need_text: refuse transcripts that are not text, and a manifest with none at all.
        skip_marked: leave out the entries with `_skipme`, as NeMo's lhotse loader does.
    """
    total, counts, first_seen = 0, Counter[str](), dict[str, str]()
    for file in expand_paths(path):
        for origin, values in read_entries(file):
            entry = _Entry(values, origin, file.parent)
            if not (skip_marked and values.get("_skipme")):
                yield entry.utterance(text_field, need_text)
                total += 1
                counts.update(entry.oddities.keys())
                first_seen = entry.oddities | first_seen
    if not total:
        raise InputError(f"{path} has no entries; a manifest has one JSON object a line.")
    if counts[_NO_TEXT] == total:
        raise InputError(f"{first_seen[_NO_TEXT]}, here and in every other entry; add transcripts.")
    for meaning, oddity in first_seen.items():
        warnings.warn(f"{oddity}. As in NeMo, {meaning} in such entries ({counts[meaning]:,} in all).", stacklevel=1)


def sample_of(utterances: Iterable[Utterance], count: int) -> list[Utterance]:
    """Up to `count` utterances in a random order that is the same every time, holding no more than that in memory."""
    rng = random.Random(0)
    return heapq.nsmallest(count, utterances, key=lambda _: rng.random())


def write_manifest(path: str | Path, utterances: Iterable[Utterance]) -> Path:
    """Write plain ASCII JSON lines, which NeMo's own loaders read under any locale."""
    with atomic_output(path) as partial, partial.open("w", encoding="ascii") as manifest:
        for utterance in utterances:
            names = [os.fsencode(each).decode(errors="surrogateescape") for each in utterance.recordings]
            entry = {"audio_filepath": names if names[1:] else names[0], "duration": utterance.duration}
            offset = {"offset": utterance.offset} if utterance.offset else {}
            print(json.dumps(entry | {"text": utterance.text} | utterance.extra | offset), file=manifest)
    return Path(path)


class _Entry:
    """One manifest entry being parsed. Keys are popped from `values` as they are read, which leaves the extra ones."""

    def __init__(self, values: Any, origin: str, folder: Path) -> None:
        self.values, self.origin, self.folder = values, origin, folder
        self.oddities: dict[str, str] = {}  # each likely mistake's description, keyed by how NeMo treats it
        if not isinstance(values, dict):
            raise self._error(f"expected a JSON object with audio_filepath and duration, found {values!r:.40}.")

    def utterance(self, text_field: str, need_text: bool) -> Utterance:
        audio, *channels = self._recordings()
        if not self.values.keys() & {"duration", "context_duration"}:
            raise self._error("duration is missing; give it in seconds, or null for the whole file.")
        duration = self._seconds("duration", self.values.pop("duration", self.values.get("context_duration")))
        stated_offset = self.values.pop("offset", None)
        offset = self._seconds("offset", None if stated_offset == "" else stated_offset)
        if stated_offset not in (None, "") and not offset:
            self.values["offset"] = 0.0  # lhotse obeys the duration only where there is an offset
        try:
            text, spans = self._transcript(text_field)
        except InputError:
            if need_text:
                raise
            text, spans = None, None
        if need_text and text is None and not self.values.keys() & _OTHER_TARGETS:
            self.oddities[_NO_TEXT] = f"{self.origin}: {text_field} is missing"
        duration = duration or self._remainder(audio, offset)
        return Utterance(audio, duration, text or "", offset, self.values, self.origin, tuple(channels), spans)

    def _recordings(self) -> list[Path]:
        given = [self.values.pop(key, None) for key in ("audio_filename", "audio_filepath")]
        named = next(filter(None, given), self.values.get("context"))
        names = named if isinstance(named, list) and named else [named]
        if not all(isinstance(name, str) for name in names):
            raise self._error("audio_filepath is missing or is not a path; add it.")
        return [self._file(name, "audio", self.folder, Path()) for name in names]

    def _seconds(self, key: str, value: Any) -> float:
        try:
            seconds = math.inf if isinstance(value, bool) else float(0 if value is None else value)
        except (TypeError, ValueError, OverflowError):
            seconds = math.inf
        if seconds == math.inf:
            raise self._error(f"{key} is {value!r:.40}; give a number of seconds, such as 2.5.")
        if seconds >= 0:
            return seconds
        self.oddities[f"the {key} is ignored"] = f"{self.origin}: {key} is {value!r}"
        return 0.0

    def _remainder(self, audio: Path, offset: float) -> float:
        """The seconds after `offset`, rounded up so that NeMo's `int(duration * rate)` keeps the last sample."""
        try:
            header = soundfile.info(bytes(audio))
        except soundfile.SoundFileError:
            raise self._error(f"cannot read the length of {audio}; use WAV, FLAC, OGG or MP3.") from None
        if offset >= header.duration:
            raise self._error(f"{audio} ends at {header.duration:.2f} s, before offset {offset:g}.")
        samples = header.frames - int(offset * header.samplerate)
        seconds: float = samples / header.samplerate
        return seconds if int(seconds * header.samplerate) == samples else math.nextafter(seconds, math.inf)

    def _transcript(self, key: str) -> tuple[str | None, list[dict[str, str]] | None]:
        value = self.values.pop("text", None)
        if key != "text":
            value = self.values.get(key)
        elif value is None:
            name = self.values.get("text_filepath")
            value = self._text_in(str(name)) if name else self.values.get("normalized_text")
        if value is None or isinstance(value, str):
            return value, None
        if isinstance(value, list):
            with suppress(TypeError, KeyError, AttributeError):
                return " ".join(span["str"].strip() for span in value), value
        raise self._error(f"{key} is {value!r:.40}, not a string; put the transcript in quotes.")

    def _text_in(self, name: str) -> str:
        try:
            with self._file(name, "text", Path(), self.folder).open(encoding="utf-8-sig") as file:
                check_length(text := file.read(MAX_ENTRY_CHARACTERS + 1), f"{self.origin}: {name}")
        except UnicodeError:
            raise self._error(f"{name} is not UTF-8 text; save it as UTF-8.") from None
        return text.replace("\n", "")

    def _file(self, name: str, kind: str, *folders: Path) -> Path:
        # The file system holds UTF-8 names even where the locale says ASCII.
        variants = os.fsdecode(name.encode(errors="replace")), name.replace("\\", "/")
        for path in filter(os.path.isfile, (folder / from_home(each) for each in variants for folder in folders)):
            return path.absolute()
        if "shard_id" in self.values:
            raise self._error(f"no {kind} file {name!r:.200}; the set is tarred, so name its tar files in train_ds.")
        raise self._error(f"no {kind} file {name!r:.200}; give an absolute path or one relative to the manifest.")

    def _error(self, cause: str) -> InputError:
        return InputError(f"{self.origin}: {cause}")
