"""The one reader of NeMo manifests. It has NeMo's meaning without its import time, and names the line of a mistake."""

import heapq
import json
import math
import os
import random
import re
import sys
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from nemo_ext.errors import InputError
from nemo_ext.formats.files import atomic_output, from_home
from nemo_ext.formats.json_lines import MAX_ENTRY_CHARACTERS, read_entries
from nemo_ext.plumbing.quiet_nemo import import_nemo_quietly

# Entries with one of these have something to train on, even with no transcript.
_OTHER_TARGETS = {"token_labels", "label", "labels"}
_RANGE = re.compile(r"(\d+)\.\.(\d+)")
_MAX_FILES = 1_000_000  # NeMo lists them all in memory
_PATTERN = re.compile(r"[{(\[<]|_OP_")  # any other name spares the wait for NeMo


@dataclass(frozen=True)
class Utterance:
    """One manifest entry.

    Attributes:
        extra: the keys that we do not read.
        origin: its file and line, for messages.
        other_channels: the files after the first, where each channel has its own.
        spans: the transcript as the manifest has it, where that is a list of `{"str": ..., "lang": ...}`.
    """

    audio: Path
    duration: float
    text: str = ""
    offset: float = 0.0
    extra: dict[str, Any] = field(default_factory=dict)
    origin: str = field(default="", compare=False)
    other_channels: tuple[Path, ...] = ()
    spans: list[dict[str, str]] | None = None

    @property
    def recordings(self) -> tuple[Path, ...]:
        return self.audio, *self.other_channels


def read_manifest(
    path: str | Path, *, need_text: bool = False, text_field: str = "text", skip_marked: bool = False
) -> Iterator[Utterance]:
    """Yield each entry with its audio path made absolute, or raise `InputError` with file, line and cause.

    Args:
        path: one file, or several in any spelling that `expand_paths` takes.
        need_text: refuse transcripts that are not text, and a manifest with none at all.
        skip_marked: leave out the entries with `_skipme`, as NeMo's lhotse loader does.
    """
    count, oddities = 0, _Oddities()
    for file in expand_paths(path):
        for origin, entry in read_entries(file):
            if not isinstance(entry, dict):
                raise InputError(
                    f"{origin}: expected a JSON object with audio_filepath and duration, found {entry!r:.40}."
                )
            if not (skip_marked and entry.get("_skipme")):
                count += 1
                yield _utterance(entry, origin, file.parent, text_field, need_text, oddities)
    if not count:
        raise InputError(f"{path} has no entries; a manifest has one JSON object a line.")
    if oddities.untranscribed == count:
        raise InputError(
            f"{oddities.first_untranscribed}: {text_field} is missing, here and in every other entry; "
            "add the transcripts."
        )
    oddities.warn(text_field)


def expand_paths(spelling: str | Path) -> Iterator[Path]:
    """The files of `a.json,b.json`, `m_{0..9}.json` or `m__OP_0..9_CL_.json`. A file of that very name comes first."""
    names = [name for name in str(spelling).split(",") if name]
    # `Path.exists` raises on a name that is too long.
    if os.path.exists(from_home(spelling)):  # noqa: PTH110
        return iter([from_home(spelling)])
    if all(os.path.exists(from_home(name)) or not _PATTERN.search(name) for name in names):  # noqa: PTH110
        return map(from_home, names)
    if any(_files_in_ranges(name) > _MAX_FILES for name in names):
        raise InputError(f"{spelling} names more than {_MAX_FILES:,} files; correct its range.")
    if "nemo" not in sys.modules:  # a training job keeps its log
        import_nemo_quietly()
    from nemo.collections.common.data.lhotse.nemo_adapters import expand_sharded_filepaths

    try:
        names = expand_sharded_filepaths(f"{{{spelling},}}")
    except ValueError:  # unbalanced braces
        names = [str(spelling)]
    return map(from_home, filter(None, names))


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


def _files_in_ranges(name: str) -> int:
    return math.prod(abs(int(last) - int(first)) + 1 for first, last in _RANGE.findall(name))


@dataclass
class _Oddities:
    """The places of entries that NeMo takes, though they may be mistakes."""

    untranscribed: int = 0
    first_untranscribed: str = ""
    first_odd_number: str = ""

    def warn(self, text_field: str) -> None:
        if self.untranscribed:
            warnings.warn(
                f"{self.first_untranscribed}: {text_field} is missing. As in NeMo, the entries without it "
                f"({self.untranscribed:,} in all) have an empty transcript.",
                stacklevel=1,
            )
        if self.first_odd_number:
            warnings.warn(f"{self.first_odd_number}, here and wherever else that is so.", stacklevel=1)


def _utterance(
    entry: dict[str, Any], origin: str, folder: Path, text_field: str, need_text: bool, oddities: _Oddities
) -> Utterance:
    audio, *other_channels = _recordings(entry, origin, folder)
    duration, offset = _extent(entry, origin, audio, oddities)
    try:
        transcript = _transcript(entry, origin, folder, text_field)
    except InputError:
        if need_text:
            raise
        transcript = None
    if need_text and transcript is None and not entry.keys() & _OTHER_TARGETS:
        oddities.untranscribed += 1
        oddities.first_untranscribed = oddities.first_untranscribed or origin
    spans = transcript if isinstance(transcript, list) else None
    text = " ".join(span["str"].strip() for span in transcript) if isinstance(transcript, list) else transcript
    return Utterance(audio, duration, text or "", offset, entry, origin, tuple(other_channels), spans)


def _recordings(entry: dict[str, Any], origin: str, folder: Path) -> list[Path]:
    given = entry.pop("audio_filename", None), entry.pop("audio_filepath", None), entry.get("context")
    named = next(filter(None, given), None)
    names: list[Any] = named if isinstance(named, list) else [named]
    if not all(isinstance(name, str) for name in names):
        raise InputError(f"{origin}: audio_filepath is missing or is not a path; add it.")
    found = [_locate(name, (folder, Path())) for name in names]
    if None not in found:
        return [path for path in found if path]
    missing = f"{origin}: no audio file {names[found.index(None)]!r:.200}"
    if "shard_id" in entry:
        raise InputError(f"{missing}; the set is tarred, so it needs a recipe whose train_ds names its tar files.")
    raise InputError(f"{missing}; give an absolute path or one relative to the manifest.")


def _extent(entry: dict[str, Any], origin: str, audio: Path, oddities: _Oddities) -> tuple[float, float]:
    """The duration and the offset. NeMo ignores either unless it is above 0."""
    if not entry.keys() & {"duration", "context_duration"}:
        raise InputError(f"{origin}: duration is missing; give it in seconds, or null for the whole file.")
    stated = {"duration": entry.pop("duration", entry.get("context_duration")), "offset": entry.pop("offset", None)}
    seconds = {key: _seconds(value, key, origin) for key, value in stated.items()}
    for key, meaning in (("duration", "to its end"), ("offset", "from its start")):
        if not seconds[key] >= 0:
            oddity = f"{origin}: {key} is {stated[key]!r}. As in NeMo, the recording is read {meaning}"
            oddities.first_odd_number, seconds[key] = oddities.first_odd_number or oddity, 0.0
    if stated["offset"] not in (None, "") and not seconds["offset"]:
        entry["offset"] = 0.0  # lhotse obeys the duration only where there is an offset, so it must be written back
    return seconds["duration"] or _remainder(audio, seconds["offset"], origin), seconds["offset"]


def _seconds(value: Any, key: str, origin: str) -> float:
    if value is None or (value == "" and key == "offset"):
        return 0.0
    try:
        seconds = math.inf if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.inf
    if seconds == math.inf:
        raise InputError(f"{origin}: {key} is {value!r:.40}; give a number of seconds, such as 2.5.")
    return seconds


def _remainder(audio: Path, offset: float, origin: str) -> float:
    """The seconds from `offset` to the end, rounded up so that NeMo's `int(duration * rate)` keeps the last sample."""
    import soundfile

    try:
        header = soundfile.info(bytes(audio))
    except soundfile.SoundFileError:
        raise InputError(f"{origin}: cannot read the length of {audio}; use WAV, FLAC, OGG or MP3.") from None
    if offset >= header.duration:
        raise InputError(f"{origin}: {audio} ends at {header.duration:.2f} s, before offset {offset:g}.")
    samples = header.frames - int(offset * header.samplerate)
    seconds: float = samples / header.samplerate
    return seconds if int(seconds * header.samplerate) == samples else math.nextafter(seconds, math.inf)


def _transcript(entry: dict[str, Any], origin: str, folder: Path, text_field: str) -> str | list[Any] | None:
    value = entry.pop("text", None)
    if text_field != "text":
        value = entry.get(text_field)
    elif value is None and (name := entry.get("text_filepath")):
        if not (file := _locate(str(name), (Path(), folder))):
            raise InputError(f"{origin}: no text file {name!r:.200}; correct text_filepath.")
        try:
            with file.open(encoding="utf-8-sig") as stream:
                value = stream.read(MAX_ENTRY_CHARACTERS + 1)
        except UnicodeError:
            raise InputError(f"{origin}: {file} is not UTF-8 text; save it as UTF-8.") from None
        if len(value) > MAX_ENTRY_CHARACTERS:
            raise InputError(f"{origin}: {file} is longer than {MAX_ENTRY_CHARACTERS:,} characters; shorten it.")
        return value.replace("\n", "")
    elif value is None:
        value = entry.get("normalized_text")
    is_spans = isinstance(value, list) and all(
        isinstance(each, dict) and type(each.get("str")) is str for each in value
    )
    if not (value is None or isinstance(value, str) or is_spans):
        raise InputError(f"{origin}: {text_field} is {value!r:.40}, not a string; put the transcript in quotes.")
    return value


def _locate(name: str, folders: tuple[Path, Path]) -> Path | None:
    # The file system holds UTF-8 names even where the locale says ASCII.
    spellings = dict.fromkeys([os.fsdecode(name.encode(errors="replace")), name.replace("\\", "/")])
    for spelling in spellings:
        for folder in folders:
            try:
                candidate = folder / from_home(spelling)
                if candidate.is_file():
                    return candidate.absolute()
            except (OSError, ValueError):
                continue
    return None
