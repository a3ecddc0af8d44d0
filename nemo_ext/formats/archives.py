"""Reading `.nemo` archives as streams, without unpickling anything."""

import gzip
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from nemo_ext.errors import InputError
from nemo_ext.formats.config_files import parse_yaml
from nemo_ext.formats.files import open_binary

CONFIG = "model_config.yaml"

_MAX_CONFIG_BYTES = 64 << 20
_CHUNK = 1 << 20


def read_config(path: str | Path) -> dict[str, Any]:
    with open_archive(path) as (archive, _):
        for member in archive:
            if is_config(member):
                return parse_config(archive, member, path)
    raise foreign(path, CONFIG)


@contextmanager
def open_archive(path: str | Path) -> Iterator[tuple[tarfile.TarFile, IO[bytes]]]:
    try:
        with open_binary(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            yield archive, stream
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is not a whole .nemo archive ({error}); check the path, or copy it again.") from None


def check_ending(archive: tarfile.TarFile, stream: IO[bytes]) -> None:
    """tarfile takes a cut or damaged header for the end. A real end is zeros, and reading them checks gzip's CRC."""
    while chunk := stream.read(_CHUNK):
        if chunk.strip(b"\0"):
            raise tarfile.ReadError("a damaged header")
    if stream.tell() < archive.offset + 2 * tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut short")


def is_config(member: tarfile.TarInfo) -> bool:
    return member.isfile() and PurePosixPath(member.name).name == CONFIG


def parse_config(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str | Path) -> dict[str, Any]:
    content = archive.extractfile(member)
    if content is None or member.size > _MAX_CONFIG_BYTES:
        raise InputError(f"{path}: {CONFIG} is larger than {_MAX_CONFIG_BYTES >> 20} MiB, which no real config is.")
    config = parse_yaml(content.read(), f"{path}: {CONFIG}")
    if not isinstance(config, dict):
        raise foreign(path, "model config")
    return config


def foreign(path: str | Path, missing: str) -> InputError:
    return InputError(f"{path} holds no {missing}, so it is not a .nemo model; give a file that save_to wrote.")
