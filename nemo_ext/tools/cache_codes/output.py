"""A Shar folder that is written a whole shard at a time, and that a later run can carry on.

While it is incomplete it holds a folder, `unfinished`, which also stops lhotse from reading it. That has the shard in
hand, and for each finished shard a receipt of what went into it.
"""

import fcntl
import itertools
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from nemo_ext.errors import InputError

FIELDS = ("target_codes", "context_codes", "user_codes")
_UNFINISHED = "unfinished"
_Item = TypeVar("_Item")


class SharOutput:
    """Takes the shards in order."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._work = folder, folder / _UNFINISHED
        self._shards = 0

    def keep_next(self, receipt: str) -> bool:
        """Pass over the next shard, if an earlier run wrote it from the same input."""
        path = self._receipt(self._shards)
        is_done = path.exists() and path.read_text() == receipt
        is_done = is_done and all((self._folder / name).exists() for name in _file_names(self._shards))
        self._shards += is_done
        return is_done

    def write_next(self, cuts: Iterable[Any], receipt: str) -> None:
        from lhotse.shar import SharWriter

        fields, suffix = dict.fromkeys(FIELDS, "numpy"), f".{self._shards:06d}"
        with SharWriter(self._work, fields, shard_size=None, warn_unused_fields=False, shard_suffix=suffix) as writer:
            for cut in cuts:
                writer.write(cut)
        self._receipt(self._shards).unlink(missing_ok=True)
        for name in _file_names(self._shards):
            (self._work / name).replace(self._folder / name)
        self._receipt(self._shards).write_text(receipt)  # Last, so that a kill before this repeats the shard.
        self._shards += 1

    def finish(self) -> None:
        wanted = {name for shard in range(self._shards) for name in _file_names(shard)}
        for field in ("cuts", *FIELDS):  # An earlier run may have had a longer input, or smaller shards.
            for path in self._folder.glob(f"{field}.[0-9]*"):
                if path.name not in wanted:
                    path.unlink()
        shutil.rmtree(self._work)

    def _receipt(self, shard: int) -> Path:
        return self._work / f"{shard:06d}.receipt"


@contextmanager
def resumable_output(folder: Path) -> Iterator[SharOutput]:
    work = folder / _UNFINISHED
    if folder.exists() and not work.is_dir() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} is neither empty nor the output of an interrupted run; give a new folder.")
    if "%" in str(folder):
        raise InputError(f"lhotse takes the % in {folder} for a pattern; give a folder without one.")
    work.mkdir(parents=True, exist_ok=True)
    with (work / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {folder}; wait for it, or give another folder.") from None
        yield (output := SharOutput(folder))
    output.finish()


def chunks(items: Iterable[_Item], size: int) -> Iterator[list[_Item]]:
    remaining = iter(items)
    while chunk := list(itertools.islice(remaining, size)):
        yield chunk


def _file_names(shard: int) -> list[str]:
    return [*(f"{field}.{shard:06d}.tar" for field in FIELDS), f"cuts.{shard:06d}.jsonl.gz"]
