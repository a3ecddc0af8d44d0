"""Reading `.nemo` archives as streams, without unpickling anything."""

import gzip
import tarfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import Any

from nemo_ext.cli.formats.budget import timer_paused, within_budget
from nemo_ext.config_files import LIMITS, parse_yaml
from nemo_ext.errors import InputError
from nemo_ext.files import from_home, open_binary
from nemo_ext.progress import say

_CONFIG = "model_config.yaml"
_MAX_GROWTH = 10  # gzip takes about a tenth off trained weights
_ALWAYS_ALLOWED_BYTES = 256 << 20


def is_archive(path: str | Path) -> bool:
    """By its suffix or else its content, since NeMo restores an archive whatever its name."""
    if Path(path).suffix == ".nemo" or not from_home(path).is_file():  # a pipe can be read only once
        return Path(path).suffix == ".nemo"
    with open_binary(path) as stream:
        return bool(stream.read(tarfile.BLOCKSIZE)[257:262] == b"ustar")


def read_config(path: str | Path) -> dict[str, Any]:
    with open_archive(path) as archive:
        return config_of(archive, path)


@contextmanager
def open_archive(path: str | Path) -> Iterator[tarfile.TarFile]:
    """Open an archive, and refuse one that is damaged or unpacks to an implausible size."""
    try:
        with open_binary(path) as stream:
            yield within_budget(lambda: _indexed(stream, from_home(path)), _too_large(path))
    except tarfile.TarError as error:
        raise InputError(f"{path} is not a whole .nemo archive ({error}); check the path, or copy it again.") from None


def is_config(member: tarfile.TarInfo) -> bool:
    return member.isfile() and PurePosixPath(member.name).parts == (_CONFIG,)


def config_of(archive: tarfile.TarFile, path: str | Path) -> dict[str, Any]:
    # NeMo unpacks every member, so a config that was appended replaces the first.
    last = next(filter(is_config, reversed(archive.getmembers())), None)
    content = archive.extractfile(last) if last else None
    config = parse_yaml(content.read(LIMITS["bytes"] + 1), f"{path}: {_CONFIG}") if content else None
    if not isinstance(config, dict):
        raise InputError(f"{path} holds no model config, so it is not a .nemo model; give a file that save_to wrote.")
    return config


def _indexed(stream: Any, path: Path) -> tarfile.TarFile:
    bytes_left = max(_MAX_GROWTH * path.stat().st_size, _ALWAYS_ALLOWED_BYTES)
    if isinstance(stream, gzip.GzipFile) and bytes_left > _ALWAYS_ALLOWED_BYTES:
        say(f"Checking {path}, which is compressed")
    for member in (archive := tarfile.TarFile(fileobj=stream)):
        if (bytes_left := bytes_left - abs(member.size)) < 0:
            raise InputError(_too_large(path))
        with timer_paused():  # gzip must decompress the weights to skip them
            stream.seek(max(archive.offset - 1, stream.tell()))
    # tarfile takes a cut or damaged header for the end. A real end is zeros, and reading them checks gzip's CRC.
    has_more = any(chunk.strip(b"\0") for chunk in iter(lambda: stream.read(1 << 20), b""))
    if has_more or stream.tell() < archive.offset + 2 * tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut short, or a header is damaged")
    return archive


def _too_large(path: str | Path) -> str:
    return f"{path} unpacks to more than {_MAX_GROWTH} times its size, or has a huge index; check that it is a model."
