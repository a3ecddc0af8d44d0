"""The one reader of NeMo manifests: JSON lines or a JSON array, plain or gzipped."""

import gzip
import heapq
import io
import itertools
import json
import math
import os
import random
import re
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from nemo_ext.errors import InputError
from nemo_ext.formats.files import atomic_output, open_binary

MAX_ENTRY_CHARACTERS = 1_000_000

_BLANK = " \t\r\n\ufeff\x1a"  # joined files keep their byte-order marks, and DOS ends one with Ctrl-Z
_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*")
_UNDECODED = re.compile("[\udc80-\udcff]")


@dataclass(frozen=True)
class Utterance:
    """One manifest entry. `origin` is its file and line, for messages; `extra` holds the keys we do not read."""

    audio: Path
    duration: float
    text: str = ""
    offset: float = 0.0
    extra: dict[str, Any] = field(default_factory=dict)
    origin: str = field(default="", compare=False)


def read_manifest(path: str | Path, *, need_text: bool = False) -> Iterator[Utterance]:
    """Yield each entry with its audio path made absolute, or raise `InputError` with file, line and cause."""
    path = Path(path)
    is_empty = True
    try:
        with open_binary(path) as stream:
            text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape")
            for origin, entry in _entries(text, path):
                is_empty = False
                yield _utterance(entry, origin, path.parent, need_text)
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeError) as error:
        raise InputError(f"{path} is damaged or cut short ({error}); copy it again.") from None
    if is_empty:
        raise InputError(f"{path} has no entries; a manifest has one JSON object a line.")


def sample_of(utterances: Iterable[Utterance], count: int) -> list[Utterance]:
    """Up to `count` utterances in a random order that is the same every time, holding no more than that in memory."""
    rng = random.Random(0)
    return heapq.nsmallest(count, utterances, key=lambda _: rng.random())


def write_manifest(path: str | Path, utterances: Iterable[Utterance]) -> Path:
    """Write plain ASCII JSON lines, which NeMo's own loaders read under any locale."""
    with atomic_output(path) as partial, partial.open("w", encoding="ascii") as manifest:
        for utterance in utterances:
            name = os.fsencode(utterance.audio).decode(errors="surrogateescape")
            entry = {"audio_filepath": name, "duration": utterance.duration, "text": utterance.text}
            if utterance.offset:
                entry["offset"] = utterance.offset
            print(json.dumps(entry | utterance.extra), file=manifest)
    return Path(path)


def _entries(text: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    """Each entry with its file and line. JSON lines are streamed; an array is read whole."""
    is_first = True
    for number in itertools.count(1):
        if not (line := text.readline(MAX_ENTRY_CHARACTERS + len("\r\n"))):
            return
        if not (content := line.strip(_BLANK)):
            continue
        if is_first and content.startswith("["):
            yield from _array_items((line + text.read()).strip(_BLANK), path, number)
            return
        is_first, origin = False, f"{path}, line {number}"
        _check_text(line.rstrip("\n"), origin)
        yield origin, _parse(content, path, number)


def _array_items(array: str, path: Path, line: int) -> Iterator[tuple[str, Any]]:
    # `json` keeps no positions, so each item is decoded once more to find its line.
    decoder, start, end = json.JSONDecoder(), 0, 0
    for item in _parse(array, path, line):
        separator = _BEFORE_ITEM.match(array, end)
        assert separator is not None
        line += array.count("\n", start, separator.end())
        start = separator.end()
        _, end = decoder.raw_decode(array, start)
        origin = f"{path}, line {line}"
        _check_text(array[start:end], origin)
        yield origin, item


def _check_text(entry: str, origin: str) -> None:
    if len(entry) > MAX_ENTRY_CHARACTERS:
        raise InputError(
            f"{origin}: the entry is longer than {MAX_ENTRY_CHARACTERS:,} characters; split or shorten it."
        )
    if _UNDECODED.search(entry):
        raise InputError(f"{origin}: not UTF-8 text; save the file as UTF-8.")


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        cause = f"{error.msg.removesuffix(' at')}, column {error.colno}"
    except (ValueError, RecursionError):
        cause = "too deeply nested or too large"
    raise InputError(f"{path}, line {line}: not valid JSON ({cause}); write one JSON object a line, or one array.")


def _utterance(entry: Any, origin: str, folder: Path, need_text: bool) -> Utterance:
    if not isinstance(entry, dict):
        raise InputError(f"{origin}: expected a JSON object with audio_filepath and duration, found {entry!r:.40}.")
    name = entry.pop("audio_filename", None) or entry.get("audio_filepath")
    entry.pop("audio_filepath", None)
    if not isinstance(name, str) or not name:
        raise InputError(f"{origin}: audio_filepath is missing or is not a single path; add it.")
    duration = _seconds(entry.pop("duration", None), "duration", origin)
    if duration == 0:
        raise InputError(f"{origin}: duration is 0; give the length in seconds or remove the entry.")
    offset = _seconds(entry.pop("offset", None) or 0, "offset", origin)
    text = entry.pop("text", entry.get("normalized_text"))
    if need_text and not isinstance(text, str):
        raise InputError(f"{origin}: text is missing or is not a string; add the transcript in quotes.")
    return Utterance(
        _locate(name, folder, origin), duration, text if isinstance(text, str) else "", offset, entry, origin
    )


def _seconds(value: Any, key: str, origin: str) -> float:
    if value is None:
        raise InputError(f"{origin}: {key} is missing; give it in seconds.")
    try:
        seconds = math.nan if isinstance(value, bool) else float(value)
    except (TypeError, ValueError, OverflowError):
        seconds = math.nan
    if not 0 <= seconds < math.inf:
        raise InputError(f"{origin}: {key} is {value!r:.40}; give a number of seconds, such as 2.5.")
    return seconds


def _locate(name: str, folder: Path, origin: str) -> Path:
    # The file system holds UTF-8 names even where the locale says ASCII.
    spellings = dict.fromkeys([os.fsdecode(name.encode(errors="replace")), name.replace("\\", "/")])
    for spelling in spellings:
        for base in (folder, Path()):
            try:
                candidate = base / Path(spelling).expanduser()
                if candidate.is_file():
                    return candidate.absolute()
            except (OSError, RuntimeError, ValueError):
                continue
    raise InputError(f"{origin}: no audio file {name!r:.200}; give an absolute path or one relative to the manifest.")
