"""The one reader of NeMo manifests: JSON lines or a JSON array, plain or gzipped, streamed in bounded memory."""

import gzip
import heapq
import io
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
from nemo_ext.files import atomic_output, encoding_of, open_binary

MAX_ENTRY_CHARACTERS = 1_000_000

_BLANK = re.compile(r"[\s\ufeff\x1a]*")  # joined files keep their byte-order marks, and DOS ends one with Ctrl-Z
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
            text = io.TextIOWrapper(stream, encoding_of(stream.peek(4)), errors="surrogateescape")
            for origin, entry in _JsonEntries(text, path):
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


class _JsonEntries:
    """Iterates over `(origin, value)` for top-level JSON values, or for the items of one top-level array."""

    def __init__(self, stream: TextIO, path: Path) -> None:
        self.stream, self.path = stream, path
        self.buffer, self.position, self.line = "", 0, 1
        self.decoder = json.JSONDecoder()

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        if self._take("["):
            while not self._take("]"):
                if not self._peek():
                    raise InputError(f"{self.origin}: the JSON array is never closed; is the file cut short?")
                yield self._value()
                self._take(",")
            if self._peek():
                raise InputError(f"{self.origin}: text follows the JSON array; keep one array, or use JSON lines.")
        while self._peek():
            yield self._value()

    @property
    def origin(self) -> str:
        return f"{self.path}, line {self.line}"

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _peek(self) -> str:
        """The next character that is not blank, with more than one whole entry buffered behind it."""
        while True:
            if len(self.buffer) - self.position <= MAX_ENTRY_CHARACTERS and (
                more := self.stream.read(2 * MAX_ENTRY_CHARACTERS)
            ):
                self.buffer, self.position = self.buffer[self.position :] + more, 0
            blank = _BLANK.match(self.buffer, self.position)
            if blank is None or blank.end() == self.position:
                return self.buffer[self.position : self.position + 1]
            self._advance(blank.end())

    def _take(self, character: str) -> bool:
        found = self._peek() == character
        self.position += found
        return found

    def _value(self) -> tuple[str, Any]:
        origin, start = self.origin, self.position
        too_long = f"{origin}: the entry is longer than {MAX_ENTRY_CHARACTERS:,} characters; split or shorten it."
        try:
            value, end = self.decoder.raw_decode(self.buffer, start)
        except (ValueError, RecursionError) as error:
            limit = start + MAX_ENTRY_CHARACTERS
            ran_out = isinstance(error, json.JSONDecodeError) and (error.pos >= limit or "Unterminated" in error.msg)
            if ran_out and len(self.buffer) > limit:
                raise InputError(too_long) from None
            cause = getattr(error, "msg", "too deeply nested or too large").removesuffix(" at")
            opening = self.buffer[start : start + 30].partition("\n")[0]
            raise InputError(
                f"{origin}: not valid JSON ({cause}) in {opening!r}; write one JSON object a line."
            ) from None
        if end - start > MAX_ENTRY_CHARACTERS:
            raise InputError(too_long)
        if _UNDECODED.search(self.buffer, start, end):
            raise InputError(f"{origin}: not UTF-8 text; save the file as UTF-8.")
        self._advance(end)
        return origin, value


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
