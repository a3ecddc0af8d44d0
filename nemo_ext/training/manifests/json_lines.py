"""Reading JSON lines or one JSON array, plain or gzipped, with each entry's file and line for messages."""

import io
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_ext.errors import InputError
from nemo_ext.files import open_binary

MAX_ENTRY_CHARACTERS = 1_000_000

_MAX_ARRAY_CHARACTERS = 256 << 20
_BLANK = " \t\r\n\ufeff\x1a"  # joined files keep their byte-order marks, and DOS ends one with Ctrl-Z


def read_entries(path: Path) -> Iterator[tuple[str, Any]]:
    """Yield `(origin, entry)`. JSON lines are streamed; an array is read whole."""
    with open_binary(path) as stream:
        text = io.TextIOWrapper(stream, json.detect_encoding(stream.peek(4)), errors="surrogateescape")
        lines = enumerate(iter(lambda: text.readline(MAX_ENTRY_CHARACTERS + len("\n")), ""), 1)
        filled = ((number, line) for number, line in lines if line.strip(_BLANK))
        for entries_before, (number, line) in enumerate(filled):
            if not entries_before and line.lstrip(_BLANK).startswith("["):
                if len(array := line + text.read(_MAX_ARRAY_CHARACTERS)) > _MAX_ARRAY_CHARACTERS:
                    raise InputError(
                        f"{path} is one array of more than {_MAX_ARRAY_CHARACTERS:,} characters; use JSON lines."
                    )
                for index, item in enumerate(_parse(array, path, number), 1):
                    check_length(json.dumps(item, ensure_ascii=False), f"{path}, item {index}")
                    yield f"{path}, item {index}", item
            else:
                check_length(line.removesuffix("\n"), f"{path}, line {number}")
                yield f"{path}, line {number}", _parse(line, path, number)


def check_length(text: str, origin: str) -> None:
    if len(text) > MAX_ENTRY_CHARACTERS:
        raise InputError(f"{origin}: it is longer than {MAX_ENTRY_CHARACTERS:,} characters; shorten it.")


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        text.encode()  # raises on the surrogates that stand for undecodable bytes
        return json.loads(text.strip(_BLANK))
    except UnicodeEncodeError as error:
        line += text.count("\n", 0, error.start)
        raise InputError(f"{path}, line {line}: not UTF-8 text; save the file as UTF-8.") from None
    except json.JSONDecodeError as error:
        line, cause = line + error.lineno - 1, f"{error.msg.removesuffix(' at')}, column {error.colno}"
    except (ValueError, RecursionError):
        cause = "too deeply nested or too large"
    raise InputError(f"{path}, line {line}: not valid JSON ({cause}); write one JSON object a line, or one array.")
