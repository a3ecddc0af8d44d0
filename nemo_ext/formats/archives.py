"""Reading `.nemo` archives as streams, without unpickling anything."""

import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from nemo_ext.errors import InputError
from nemo_ext.formats.config_files import MAX_BYTES, parse_yaml
from nemo_ext.formats.files import from_home, open_binary

CONFIG = "model_config.yaml"

_CHUNK = 1 << 20


def is_archive(path: str | Path) -> bool:
    """NeMo restores an archive whatever its name."""
    if Path(path).suffix == ".nemo":
        return True
    if not from_home(path).is_file():  # a pipe can be read only once
        return False
    with open_binary(path) as stream:
        return bool(stream.read(tarfile.BLOCKSIZE)[257:262] == b"ustar")


def read_config(path: str | Path) -> dict[str, Any]:
    with open_archive(path) as (archive, _):
        # NeMo unpacks every member, so a config that was appended replaces the first.
        if configs := [member for member in archive if is_config(member)]:
            return parse_config(archive, configs[-1], path)
    raise foreign(path, CONFIG)


@contextmanager
def open_archive(path: str | Path) -> Iterator[tuple[tarfile.TarFile, IO[bytes]]]:
    try:
        with open_binary(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            yield archive, stream
    except tarfile.TarError as error:
        raise InputError(f"{path} is not a whole .nemo archive ({error}); check the path, or copy it again.") from None


def check_ending(archive: tarfile.TarFile, stream: IO[bytes]) -> None:
    """tarfile takes a cut or damaged header for the end. A real end is zeros, and reading them checks gzip's CRC."""
    while chunk := stream.read(_CHUNK):
        if chunk.strip(b"\0"):
            raise tarfile.ReadError("a damaged header")
    if stream.tell() < archive.offset + 2 * tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut short")


def is_config(member: tarfile.TarInfo) -> bool:
    return member.isfile() and PurePosixPath(member.name).parts == (CONFIG,)


def parse_config(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str | Path) -> dict[str, Any]:
    content = archive.extractfile(member)
    assert content is not None
    config = parse_yaml(content.read(MAX_BYTES + 1), f"{path}: {CONFIG}")
    if not isinstance(config, dict):
        raise foreign(path, "model config")
    return config


def foreign(path: str | Path, missing: str) -> InputError:
    return InputError(f"{path} holds no {missing}, so it is not a .nemo model; give a file that save_to wrote.")
