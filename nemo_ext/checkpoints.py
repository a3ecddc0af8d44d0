"""Reading and converting `.nemo` archives as streams. Weights are copied as bytes and never unpickled."""

import copy
import gzip
import io
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import IO, Any

from omegaconf import OmegaConf

from nemo_ext import config_conversion
from nemo_ext.config_files import parse_yaml
from nemo_ext.errors import InputError
from nemo_ext.files import atomic_output, open_binary

_CONFIG, _WEIGHTS = "model_config.yaml", "model_weights"
_MAX_CONFIG_BYTES = 64 << 20
_CHUNK = 1 << 20


def read_config(path: str | Path) -> dict[str, Any]:
    with _reading(path) as (archive, _):
        for member in archive:
            if _is_config(member):
                return _parse_config(archive, member, path)
    raise _foreign(path, _CONFIG)


def convert(source: str | Path, destination: str | Path, to: str) -> bool:
    """Write `source` with its config rewritten for `fast` or `stock`, compressed as it was. True if that changed it."""
    if to not in ("fast", "stock"):
        raise InputError(f"cannot convert to {to!r}; use 'fast' or 'stock'.")
    changed = has_config = has_weights = False
    with atomic_output(destination) as partial, ExitStack() as files:
        archive, stream = files.enter_context(_reading(source))
        sink: Any = files.enter_context(partial.open("wb"))
        if isinstance(stream, gzip.GzipFile):
            sink = files.enter_context(gzip.GzipFile("", "wb", compresslevel=1, fileobj=sink))
        result = files.enter_context(tarfile.open(fileobj=sink, mode="w"))
        for member in archive:
            has_weights |= any(part.startswith(_WEIGHTS) for part in PurePosixPath(member.name).parts)
            header, content = copy.copy(member), archive.extractfile(member) if member.isfile() else None
            if member.issparse():
                header.type, header.pax_headers = tarfile.REGTYPE, {}
            if _is_config(member):
                config = _parse_config(archive, member, source)
                converted = (config_conversion.to_fast if to == "fast" else config_conversion.to_stock)(config)
                text = OmegaConf.to_yaml(converted).encode()
                has_config, changed = True, changed or converted != config
                header.size, header.pax_headers, content = len(text), {}, io.BytesIO(text)
            result.addfile(header, content)
        _check_ending(archive, stream)
        if not (has_config and has_weights):
            raise _foreign(source, _WEIGHTS if has_config else _CONFIG)
    return changed


@contextmanager
def _reading(path: str | Path) -> Iterator[tuple[tarfile.TarFile, IO[bytes]]]:
    try:
        with open_binary(path) as stream, tarfile.open(fileobj=stream, mode="r:") as archive:
            yield archive, stream
    except (tarfile.TarError, EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise InputError(f"{path} is not a whole .nemo archive ({error}); check the path, or copy it again.") from None


def _check_ending(archive: tarfile.TarFile, stream: IO[bytes]) -> None:
    """tarfile takes a cut or damaged header for the end. A real end is zeros, and reading them checks gzip's CRC."""
    while chunk := stream.read(_CHUNK):
        if chunk.strip(b"\0"):
            raise tarfile.ReadError("a damaged header")
    if stream.tell() < archive.offset + 2 * tarfile.BLOCKSIZE:
        raise tarfile.ReadError("it is cut short")


def _is_config(member: tarfile.TarInfo) -> bool:
    return member.isfile() and PurePosixPath(member.name).name == _CONFIG


def _parse_config(archive: tarfile.TarFile, member: tarfile.TarInfo, path: str | Path) -> dict[str, Any]:
    content = archive.extractfile(member)
    if content is None or member.size > _MAX_CONFIG_BYTES:
        raise InputError(f"{path}: {_CONFIG} is larger than {_MAX_CONFIG_BYTES >> 20} MiB, which no real config is.")
    config = parse_yaml(content.read(), f"{path}: {_CONFIG}")
    if not isinstance(config, dict):
        raise _foreign(path, "model config")
    return config


def _foreign(path: str | Path, missing: str) -> InputError:
    return InputError(f"{path} holds no {missing}, so it is not a .nemo model; give a file that save_to wrote.")
