"""Small file chores: finding what we ship, reading through gzip, and never leaving half a file."""

import errno
import gzip
import os
import secrets
import shutil
import stat
import tempfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nemo_ext.errors import InputError

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


def recipe_path(name: str) -> Path:
    """Locate `conf/<name>`, which a wheel carries inside the package and a checkout beside it."""
    package = Path(__file__).parents[1]
    return (package if (package / "conf").is_dir() else package.parent) / "conf" / name


def from_home(path: str | Path) -> Path:
    """Expand `~` as NeMo does, which leaves that of an unknown user as it is."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


@contextmanager
def open_binary(path: str | Path) -> Iterator[Any]:
    """Open for reading, through gzip if the content is gzipped, whatever the name says."""
    try:
        raw = from_home(path).open("rb")
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}.") from None
    try:
        with raw:
            yield gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is damaged or cut short ({error}); copy it again.") from None


def check_output(path: str | Path, keeping: Iterable[Path | None] = ()) -> Path:
    """Refuse an output path now rather than after the work is done. It may not be one of the inputs in `keeping`."""
    path, target = Path(path), _behind_links(path)
    if path.is_file() and any(kept and kept.exists() and kept.samefile(path) for kept in keeping):
        raise InputError(f"writing {path} would replace an input; choose another name.")
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name.")
    if path.exists():
        if not os.access(path, os.W_OK):
            raise InputError(f"{path} is read-only; make it writable, or choose another name.")
    elif target.is_symlink():
        raise InputError(f"cannot write {path}: its links form a loop; choose another name.")
    elif not target.parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {target.parent} does not exist; create it first.")
    elif not os.access(target.parent, os.W_OK):
        raise InputError(f"cannot write {path}: the folder {target.parent} is read-only; choose another.")
    return path


@contextmanager
def atomic_output(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, whose content reaches `path` only if the block succeeds.

    What is at `path` stays what it is: a link, a pipe, a device, or a file with its owner and mode.
    """
    path = check_output(path)
    target, exists = _behind_links(path), path.exists()
    beside = not exists or (target.is_file() and os.access(target.parent, os.W_OK))
    folder = target.parent if beside else Path(tempfile.gettempdir())
    partial = folder / f".partial-{secrets.token_hex(4)}{path.suffix}"
    try:
        if exists:
            partial.touch(mode=0o600)  # the old file may be private
        yield partial
        if not exists or (beside and _take_identity(partial, target)):
            partial.replace(target)
        else:
            with partial.open("rb") as content, path.open("wb") as sink:
                shutil.copyfileobj(content, sink)
    except OSError as error:
        if error.errno in NO_ROOM:
            raise InputError(f"cannot write {path}: {error.strerror}; free some space, or write elsewhere.") from None
        if error.filename == str(partial):
            raise InputError(f"cannot write {path}: {error.strerror}; write elsewhere.") from None
        raise
    finally:
        if partial.exists():
            partial.unlink()


def _behind_links(path: str | Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop


def _take_identity(partial: Path, target: Path) -> bool:
    """Give `partial` the owner, mode and access list of `target`. False if renaming it would still change something."""
    old = target.stat()
    if not stat.S_ISREG(old.st_mode) or old.st_nlink > 1:
        return False
    try:
        os.chown(partial, old.st_uid, old.st_gid)
        shutil.copystat(target, partial)
    except PermissionError:
        return False
    partial.touch()
    return True
