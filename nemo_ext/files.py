"""Finding users' files, reading them through gzip, and writing them atomically."""

import errno
import fcntl
import gzip
import math
import os
import re
import secrets
import shutil
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from nemo_ext.errors import InputError
from nemo_ext.quiet_nemo import import_nemo_quietly

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
SHAR_CUTS = "cuts.*jsonl*"  # the glob for a Shar folder's files of cuts

_PARTIAL, _LOCK = ".nemo-ext-partial-", ".lock"
_MAX_FILES = 1_000_000  # NeMo lists them all in memory


def recipe_path(name: str) -> Path:
    """Locate `conf/<name>`, which a wheel carries inside the package and a checkout beside it."""
    package = Path(__file__).parent
    return (package if (package / "conf").is_dir() else package.parent) / "conf" / name


def from_home(path: str | Path) -> Path:
    """Expand `~` as NeMo does, leaving `~name` as it is if there is no such user."""
    return Path(os.path.expanduser(path))  # noqa: PTH111


def is_remote(name: str) -> bool:
    return "://" in name or name.startswith("pipe:")


def expand_paths(paths: str | Path) -> list[Path]:
    """The files of `a.json,b.json`, `m_{0..9}.json` or `m__OP_0..9_CL_.json`. An existing name is taken literally."""
    if os.path.exists(from_home(paths)):  # noqa: PTH110  `Path.exists` raises on a name that is too long
        return [from_home(paths)]
    names = str(paths).split(",")
    if any(re.search(r"[{(\[<]|_OP_", name) and not os.path.exists(from_home(name)) for name in names):  # noqa: PTH110
        names = _expanded_by_nemo(str(paths))
    return [from_home(name) for name in names if name]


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
    except (EOFError, zlib.error, gzip.BadGzipFile, UnicodeDecodeError) as error:
        raise InputError(f"{path} is damaged or cut short ({error}); copy it again.") from None


def check_output(path: str | Path, keeping: Iterable[Path | None] = ()) -> Path:
    """Refuse an output path now rather than after the work is done. It may not be one of the inputs in `keeping`."""
    path, target = Path(path), _real_path(path)
    if path.is_file() and any(kept and kept.exists() and kept.samefile(path) for kept in keeping):
        raise InputError(f"writing {path} would replace an input; choose another name.")
    if path.is_dir():
        raise InputError(f"{path} is a folder; give a file name.")
    if target.is_symlink():
        raise InputError(f"cannot write {path}: its links form a loop; choose another name.")
    if path.exists() and not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only; make it writable, or choose another name.")
    if not _is_pipe_or_device(path) and not os.access(target.parent, os.W_OK):
        cause = "is read-only; choose another" if target.parent.is_dir() else "does not exist; create it first"
        raise InputError(f"cannot write {path}: the folder {target.parent} {cause}.")
    return path


@contextmanager
def atomic_output(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path with the same suffix, and rename it to `path` if the block succeeds.

    The file keeps its mode, and its owner if this user may set that. A symbolic link is followed, and a second hard
    link keeps the old content. A pipe or a device is yielded itself.
    """
    path = check_output(path)
    try:
        with nullcontext(path) if _is_pipe_or_device(path) else _replacing(_real_path(path), path.suffix) as partial:
            yield partial
    except OSError as error:
        if error.errno in NO_ROOM or _PARTIAL in str(error.filename):
            fix = "free some space, or write elsewhere" if error.errno in NO_ROOM else "write elsewhere"
            raise InputError(f"cannot write {path}: {error.strerror}; {fix}.") from None
        raise


def _expanded_by_nemo(patterns: str) -> list[str]:
    for ranges in (re.findall(r"(\d+)\.\.(\d+)", pattern) for pattern in patterns.split(",")):
        if math.prod(abs(int(last) - int(first)) + 1 for first, last in ranges) > _MAX_FILES:
            raise InputError(f"{patterns} names more than {_MAX_FILES:,} files; correct its range.")
    if "nemo" not in sys.modules:  # in a training job, leave NeMo's log level alone
        import_nemo_quietly()
    from nemo.collections.common.data.lhotse.nemo_adapters import expand_sharded_filepaths

    try:
        return list(expand_sharded_filepaths(f"{{{patterns},}}"))
    except ValueError:  # brackets that do not pair up are no pattern
        return [patterns]


@contextmanager
def _replacing(target: Path, suffix: str) -> Iterator[Path]:
    # The name's checksum identifies our temporary files for this output. Those whose lock is free were left by a
    # killed run, so they are removed. The lock is a separate file, since SMB blocks other writes to a locked one.
    prefix = f"{_PARTIAL}{zlib.crc32(os.fsencode(target.name)):08x}-"
    for earlier in target.parent.glob(f"{prefix}*{_LOCK}"):
        with suppress(OSError), earlier.open("r+b") as held:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
            earlier.with_suffix("").unlink(missing_ok=True)
            earlier.unlink()
    partial = target.with_name(prefix + secrets.token_hex(4) + suffix)
    lock = partial.with_name(partial.name + _LOCK)
    try:
        with lock.open("xb") as held:
            with suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(held, fcntl.LOCK_EX)
            partial.touch(0o600 if target.exists() else 0o666, exist_ok=False)  # the old file may be private
            yield partial
            if target.exists():
                _copy_permissions(target, partial)
            partial.replace(target)
        lock.unlink(missing_ok=True)  # not in a `finally`, which a signal could interrupt
    except BaseException:
        partial.unlink(missing_ok=True)
        lock.unlink(missing_ok=True)
        raise


def _copy_permissions(old: Path, new: Path) -> None:
    """Copy the mode and the access list, and also the group and the owner if this user may set them."""
    with suppress(OSError):
        os.chown(new, -1, old.stat().st_gid)
        os.chown(new, old.stat().st_uid, -1)
    with suppress(PermissionError):  # a file system without modes
        shutil.copystat(old, new)
    new.touch()


def _is_pipe_or_device(path: Path) -> bool:
    return path.exists() and not _real_path(path).is_file()


def _real_path(path: str | Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a loop
