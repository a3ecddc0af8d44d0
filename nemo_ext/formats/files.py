"""Small file chores: finding what we ship, reading through gzip, and never leaving half a file."""

import gzip
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nemo_ext.errors import InputError


def recipe_path(name: str) -> Path:
    """Locate `conf/<name>`, which a wheel carries inside the package and a checkout beside it."""
    package = Path(__file__).parents[1]
    return (package if (package / "conf").is_dir() else package.parent) / "conf" / name


@contextmanager
def open_binary(path: str | Path) -> Iterator[Any]:
    """Open for reading, through gzip if the content is gzipped, whatever the name says."""
    try:
        raw = Path(path).open("rb")  # noqa: SIM115 - closed below; only opening is ours to explain
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    with raw:
        yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw


def check_output(path: str | Path, keeping: Iterable[Path | None] = ()) -> Path:
    """Refuse an output path now rather than after the work is done. It may not be one of the inputs in `keeping`."""
    path = Path(path)
    if any(kept and kept.resolve() == path.resolve() for kept in keeping):
        raise InputError(f"writing {path} would replace an input; choose another name.")
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name.")
    if not path.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {path.parent} does not exist; create it first.")
    return path


@contextmanager
def atomic_output(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, which becomes `path` only if the block succeeds."""
    path = check_output(path)
    partial = path.with_name(f".partial-{secrets.token_hex(4)}{path.suffix}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
