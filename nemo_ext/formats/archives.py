"""Reading `.nemo` archives as streams, without unpickling anything."""

import gzip
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from nemo_ext.errors import InputError
from nemo_ext.formats.budget import off_the_clock, within_budget
from nemo_ext.formats.config_files import MAX_BYTES, parse_yaml
from nemo_ext.formats.files import from_home, open_binary
from nemo_ext.plumbing.progress import say

CONFIG = "model_config.yaml"

_CHUNK = 1 << 20
_MAX_GROWTH = 10  # gzip takes about a tenth off trained weights
_ALWAYS_ALLOWED_BYTES = 256 << 20


def is_archive(path: str | Path) -> bool:
    """NeMo restores an archive whatever its name."""
    if Path(path).suffix == ".nemo" or not from_home(path).is_file():  # a pipe can be read only once
        return Path(path).suffix == ".nemo"
    with open_binary(path) as stream:
        return bool(stream.read(tarfile.BLOCKSIZE)[257:262] == b"ustar")


def read_config(path: str | Path) -> dict[str, Any]:
    with open_archive(path) as archive:
        return config_of(archive, path)


@contextmanager
def open_archive(path: str | Path) -> Iterator[tarfile.TarFile]:
    """An archive that is whole, and within its budget."""
    refusal = (
        f"{path} unpacks to more than {_MAX_GROWTH} times its size, or has a vast index, which no real model does; "
        "check that it is the right file."
    )
    try:
        with open_binary(path) as stream:
            most = max(_MAX_GROWTH * from_home(path).stat().st_size, _ALWAYS_ALLOWED_BYTES)
            if isinstance(stream, gzip.GzipFile) and most > _ALWAYS_ALLOWED_BYTES:
                say(f"Checking {path}, which is compressed")
            if (archive := within_budget(lambda: _indexed(stream, most), refusal)) is None:
                raise InputError(refusal)
            yield archive
    except tarfile.TarError as error:
        raise InputError(f"{path} is not a whole .nemo archive ({error}); check the path, or copy it again.") from None


def is_config(member: tarfile.TarInfo) -> bool:
    return member.isfile() and PurePosixPath(member.name).parts == (CONFIG,)


def config_of(archive: tarfile.TarFile, path: str | Path) -> dict[str, Any]:
    # NeMo unpacks every member, so a config that was appended replaces the first.
    last = next(filter(is_config, reversed(archive.getmembers())), None)
    content = archive.extractfile(last) if last else None
    config = parse_yaml(content.read(MAX_BYTES + 1), f"{path}: {CONFIG}") if content else None
    if not isinstance(config, dict):
        raise foreign(path, "model config")
    return config


def foreign(path: str | Path, missing: str) -> InputError:
    return InputError(f"{path} holds no {missing}, so it is not a .nemo model; give a file that save_to wrote.")


def _indexed(stream: Any, most: int) -> tarfile.TarFile | None:
    """None if it unpacks to more than `most` bytes."""
    archive, unpacked = tarfile.TarFile(fileobj=stream), 0
    for member in archive:
        if (unpacked := unpacked + abs(member.size)) > most:
            return None
        if archive.offset > stream.tell():  # a step back would make gzip start again
            with off_the_clock():  # passing over weights takes gzip as long as they are
                stream.seek(archive.offset - 1)
    # tarfile takes a cut or damaged header for the end. A real end is zeros, and reading them checks gzip's CRC.
    while chunk := stream.read(_CHUNK):
        if chunk.strip(b"\0"):
            raise tarfile.ReadError("a damaged header")
    if stream.tell() < archive.offset + 2 * tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut short")
    return archive
