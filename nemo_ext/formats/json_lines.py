"""Reading JSON lines or one JSON array, plain or gzipped, keeping each entry's place for messages."""

import io
import json
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from nemo_ext.errors import InputError
from nemo_ext.formats.files import open_binary

MAX_ENTRY_CHARACTERS = 1_000_000

_MAX_ARRAY_CHARACTERS = 256 << 20
_BLANK = " \t\r\n\ufeff\x1a"  # joined files keep their byte-order marks, and DOS ends one with Ctrl-Z
_UNDECODED = re.compile("[\udc80-\udcff]")


def read_entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Each entry, after its file and its line or item. JSON lines are streamed; an array is read whole."""
    with open_binary(path) as stream:
        text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape")
        is_first = True
        for number, line in enumerate(iter(partial(text.readline, MAX_ENTRY_CHARACTERS + len("\n")), ""), 1):
            if is_first and line.lstrip(_BLANK).startswith("["):
                array = _parse(line + text.read(_MAX_ARRAY_CHARACTERS), path, number, _MAX_ARRAY_CHARACTERS)
                for place, item in enumerate(array, 1):
                    _check_length(json.dumps(item, ensure_ascii=False), f"{path}, item {place}", MAX_ENTRY_CHARACTERS)
                    yield f"{path}, item {place}", item
            elif line.strip(_BLANK):
                is_first = False
                yield f"{path}, line {number}", _parse(line.removesuffix("\n"), path, number, MAX_ENTRY_CHARACTERS)


def _parse(text: str, path: Path, line: int, most: int) -> Any:
    _check_length(text, f"{path}, line {line}", most)
    if undecoded := _UNDECODED.search(text):
        line += text.count("\n", 0, undecoded.start())
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8.")
    try:
        return json.loads(text.strip(_BLANK))
    except json.JSONDecodeError as error:
        line += error.lineno - 1
        cause = f"{error.msg.removesuffix(' at')}, column {error.colno}"
    except (ValueError, RecursionError):
        cause = "too deeply nested or too large"
    raise InputError(f"{path}, line {line}: not valid JSON ({cause}); write one JSON object a line, or one array.")


def _check_length(text: str, origin: str, most: int) -> None:
    if len(text) > most:
        raise InputError(f"{origin}: it is longer than {most:,} characters; write one shorter JSON object a line.")
