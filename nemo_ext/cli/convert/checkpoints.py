"""Converting `.nemo` files between stock's classes and ours. Weights are copied as bytes and never unpickled."""

import copy
import gzip
import io
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

from nemo_ext.cli.convert.config import to_fast, to_stock
from nemo_ext.cli.formats import archives
from nemo_ext.config_files import to_yaml
from nemo_ext.errors import InputError
from nemo_ext.files import atomic_output, check_output
from nemo_ext.progress import say

_WEIGHTS = "model_weights"
_CHUNK = 64 << 10
_QUICK_BYTES = 100e6


def convert(source: str | Path, destination: str | Path, to: str, **options: Any) -> list[str]:
    """Write `source` with its config rewritten for `fast` or `stock`, compressed as it was, and list the changes."""
    if to not in ("fast", "stock"):
        raise InputError(f"cannot convert to {to!r}; use 'fast' or 'stock'.")
    check_output(destination)
    with archives.open_archive(source) as archive:
        config = archives.config_of(archive, source)
        if not any(part.startswith(_WEIGHTS) for member in archive for part in PurePosixPath(member.name).parts):
            raise InputError(f"{source} holds no weights, so it is not a .nemo model; give a file that save_to wrote.")
        converted = (to_fast if to == "fast" else to_stock)(config, **options)
        with atomic_output(destination) as partial:
            _copy(archive, partial, to_yaml(converted).encode())
    return list(_changes(config, converted))


def _copy(archive: tarfile.TarFile, path: Path, config: bytes) -> None:
    if (size := sum(member.size for member in archive)) > _QUICK_BYTES:
        say(f"Copying {size / 1e9:.1f} GB of weights")
    with ExitStack() as stack:
        sink: Any = stack.enter_context(path.open("wb"))
        if isinstance(archive.fileobj, gzip.GzipFile):
            sink = stack.enter_context(gzip.GzipFile("", "wb", compresslevel=1, fileobj=sink))
        # As a stream, since a pipe cannot tell its position.
        result = stack.enter_context(tarfile.open(fileobj=sink, mode="w|", bufsize=_CHUNK, copybufsize=_CHUNK))  # type: ignore[call-overload]
        for member in archive:
            header, content = copy.copy(member), archive.extractfile(member) if member.isfile() else None
            if member.issparse():
                header.type, header.pax_headers = tarfile.REGTYPE, {}
            if archives.is_config(member):
                header.size, header.pax_headers, content = len(config), {}, io.BytesIO(config)
            result.addfile(header, content)


def _changes(old: Any, new: Any, path: tuple[str, ...] = ()) -> Iterator[str]:
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            if key in new:
                yield from _changes(old.get(key, "unset"), new[key], (*path, str(key)))
            else:
                yield f"{'.'.join((*path, str(key)))}: dropped"
    elif repr(old) != repr(new):  # `==` would take 80.0 for 80
        yield f"{'.'.join(path)}: {old} -> {new}"
