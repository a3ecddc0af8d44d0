"""A Shar folder that is written a whole shard at a time, and that a later run can resume.

The folder's marker lists each file that we wrote, with its digest, and nothing else is ever replaced or deleted. While
the cache is incomplete it also holds a folder, `unfinished`, for the shard being written. lhotse refuses such a Shar.
"""

import fcntl
import hashlib
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeVar

from nemo_ext.errors import InputError

FIELDS = ("target_codes", "context_codes", "user_codes")
# The one name that both readers ignore. lhotse takes any other stem for a field, and NeMo takes `cuts.*` for cuts.
MARKER = "cuts"
_HEADER = b'{"written_by": "nemo-ext cache-codes"}\n'
_UNFINISHED = "unfinished"
_SHARD_FILE = re.compile(rf"({'|'.join(FIELDS)})\.\d{{6,}}\.tar|cuts\.\d{{6,}}\.jsonl\.gz")
_Item = TypeVar("_Item")


class _Marker:
    """JSON lines that are only ever appended: the header, a line for each shard written, and one for the end."""

    def __init__(self, stream: BinaryIO, folder: Path) -> None:
        self.receipts: dict[int, str] = {}  # A digest of what went into each shard.
        self.digests: dict[str, str] = {}  # By file name.
        self.finished_shards: int | None = None
        self._stream = stream
        self._whole_bytes = 0
        first = stream.readline(len(_HEADER))
        if first != _HEADER:
            # A kill may have cut the header short, and then we have written nothing else.
            if not _HEADER.startswith(first) or [path.name for path in folder.iterdir()] != [MARKER]:
                raise _not_ours(folder)
            self._append(_HEADER)
            return
        self._whole_bytes = len(first)
        for line in itertools.takewhile(lambda line: line.endswith(b"\n"), stream):
            try:
                self._note(json.loads(line))
            except (KeyError, TypeError, ValueError):
                raise InputError(f"{folder / MARKER}, which lists the cache, is damaged; give a new folder.") from None
            self._whole_bytes += len(line)

    def add(self, **record: Any) -> None:
        self._append(f"{json.dumps(record)}\n".encode())
        self._note(record)

    def _note(self, record: dict[str, Any]) -> None:
        if "finished_shards" in record:
            self.finished_shards = record["finished_shards"]
        else:
            self.receipts[record["shard"]] = record["receipt"]
            self.digests |= record["sha256"]

    def _append(self, line: bytes) -> None:
        self._stream.seek(self._whole_bytes)
        self._stream.truncate()  # A kill or a full disk may have left part of a line.
        self._stream.write(line)
        self._stream.flush()
        self._whole_bytes += len(line)


class SharOutput:
    """Writes the shards in order, and keeps those that an earlier run wrote from the same input."""

    def __init__(self, folder: Path, marker: _Marker) -> None:
        self._folder, self._work, self._marker = folder, folder / _UNFINISHED, marker
        self._shards = 0
        self._refuse_foreign_files()
        if marker.finished_shards is None:
            self._work.mkdir(exist_ok=True)

    def keep_next(self, receipt: str) -> bool:
        """Skip the next shard, if an earlier run wrote it from the same input."""
        is_same = self._marker.receipts.get(self._shards) == receipt
        finished = self._marker.finished_shards
        if finished is not None and not (is_same and self._shards < finished):
            raise self._holds_another_cache()
        is_done = is_same and all((self._folder / name).exists() for name in _file_names(self._shards))
        self._shards += is_done
        return is_done

    def write_next(self, cuts: Iterable[Any], receipt: str) -> None:
        from lhotse.shar import SharWriter

        self._work.mkdir(exist_ok=True)
        fields, suffix = dict.fromkeys(FIELDS, "numpy"), f".{self._shards:06d}"
        with SharWriter(self._work, fields, shard_size=None, warn_unused_fields=False, shard_suffix=suffix) as writer:
            for cut in cuts:
                writer.write(cut)
        # In this order, each file in the folder matches the marker wherever a kill comes.
        names = _file_names(self._shards)
        self._delete_shard(self._shards)
        digests = {name: _digest(self._work / name) for name in names}
        self._marker.add(shard=self._shards, receipt=receipt, sha256=digests)
        for name in names:
            (self._work / name).replace(self._folder / name)
        self._shards += 1

    def finish(self) -> None:
        if self._marker.finished_shards is None:
            for shard in self._marker.receipts:
                if shard >= self._shards:  # An interrupted run had a longer input, or smaller shards.
                    self._delete_shard(shard)
            self._marker.add(finished_shards=self._shards)
        elif self._marker.finished_shards != self._shards:
            raise self._holds_another_cache()
        if self._work.exists():
            for path in self._work.iterdir():
                if _SHARD_FILE.fullmatch(path.name):
                    path.unlink()
            self._work.rmdir()

    def _delete_shard(self, shard: int) -> None:
        for name in _file_names(shard):
            if (path := self._folder / name).exists():
                self._refuse_unless_listed(path)
                path.unlink()

    def _refuse_foreign_files(self) -> None:
        for path in sorted(self._folder.iterdir()):
            if path == self._work and path.is_dir() and not path.is_symlink():
                for inner in path.iterdir():
                    if not _SHARD_FILE.fullmatch(inner.name) or inner.is_symlink():
                        raise _foreign(inner)
            elif path.name != MARKER:
                self._refuse_unless_listed(path)

    def _refuse_unless_listed(self, path: Path) -> None:
        if path.name not in self._marker.digests or not path.is_file():
            raise _foreign(path)
        if _digest(path) != self._marker.digests[path.name]:
            raise InputError(f"{path} has changed since it was written; move it away, and it will be written again.")

    def _holds_another_cache(self) -> InputError:
        return InputError(
            f"{self._folder} holds a finished cache of another input, codec, volume or shard size; give a new folder."
        )


def check_folder(folder: Path) -> None:
    """Refuse now, before any work, a folder that is neither empty nor an earlier output."""
    if "%" in str(folder):
        raise InputError(f"lhotse takes the % in {folder} for a pattern; give a folder without one.")
    if folder.exists() and not (folder / MARKER).is_file() and (not folder.is_dir() or any(folder.iterdir())):
        raise _not_ours(folder)


@contextmanager
def resumable_output(folder: Path) -> Iterator[SharOutput]:
    check_folder(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / MARKER).open("a+b") as stream:
        try:
            fcntl.flock(stream, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {folder}; wait for it, or give another folder.") from None
        except OSError:  # Some cluster file systems have no locks.
            pass
        stream.seek(0)
        yield (output := SharOutput(folder, _Marker(stream, folder)))
        output.finish()


def chunks(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def _file_names(shard: int) -> list[str]:
    return [*(f"{field}.{shard:06d}.tar" for field in FIELDS), f"cuts.{shard:06d}.jsonl.gz"]


def _digest(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def _not_ours(folder: Path) -> InputError:
    return InputError(f"{folder} is neither empty nor marked as the output of cache-codes; give a new folder.")


def _foreign(path: Path) -> InputError:
    return InputError(f"cache-codes did not write {path}, and lhotse cannot read a Shar beside it; move it away.")
