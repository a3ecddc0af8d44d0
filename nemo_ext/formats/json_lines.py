"""Reading JSON lines or one JSON array, plain or gzipped, keeping each entry's line for messages."""

import io
import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from nemo_ext.errors import InputError
from nemo_ext.formats.files import open_binary

MAX_ENTRY_CHARACTERS = 1_000_000

_MAX_ARRAY_CHARACTERS = 256 << 20
_BLANK = " \t\r\n\ufeff\x1a"  # joined files keep their byte-order marks, and DOS ends one with Ctrl-Z
_BEFORE_ITEM = re.compile(r"\s*[\[,]\s*")
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Each entry, after its file and line."""
    try:
        with open_binary(path) as stream:
            text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape")
            yield from _entries(text, path)
    except UnicodeError as error:
        raise InputError(f"{path} is damaged or cut short ({error}); copy it again.") from None


def _entries(text: TextIO, path: Path) -> Iterator[tuple[str, Any]]:
    """JSON lines are streamed; an array is read whole."""
    is_first = True
    for number in itertools.count(1):
        if not (line := text.readline(MAX_ENTRY_CHARACTERS + len("\r\n"))):
            return
        if not (content := line.strip(_BLANK)):
            continue
        if is_first and content.startswith("["):
            if len(array := line + text.read(_MAX_ARRAY_CHARACTERS)) > _MAX_ARRAY_CHARACTERS:
                raise InputError(f"{path} is too large to read as one array; write one JSON object a line.")
            yield from _array_items(array.strip(_BLANK), path, number)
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
