"""Converting `.nemo` files between stock's classes and ours. Weights are copied as bytes and never unpickled."""

import copy
import gzip
import io
import tarfile
from contextlib import ExitStack
from pathlib import Path, PurePosixPath
from typing import Any

from nemo_ext.conversion.config import to_fast, to_stock
from nemo_ext.errors import InputError
from nemo_ext.formats import archives
from nemo_ext.formats.config_files import to_yaml
from nemo_ext.formats.files import atomic_output

_WEIGHTS = "model_weights"


def convert(source: str | Path, destination: str | Path, to: str, **options: Any) -> bool:
    """Write `source` with its config rewritten for `fast` or `stock`, compressed as it was. True if that changed it."""
    if to not in ("fast", "stock"):
        raise InputError(f"cannot convert to {to!r}; use 'fast' or 'stock'.")
    changed = has_config = has_weights = False
    with atomic_output(destination) as partial, ExitStack() as files:
        archive, stream = files.enter_context(archives.open_archive(source))
        sink: Any = files.enter_context(partial.open("wb"))
        if isinstance(stream, gzip.GzipFile):
            sink = files.enter_context(gzip.GzipFile("", "wb", compresslevel=1, fileobj=sink))
        result = files.enter_context(tarfile.open(fileobj=sink, mode="w|"))
        for member in archive:
            has_weights |= any(part.startswith(_WEIGHTS) for part in PurePosixPath(member.name).parts)
            header, content = copy.copy(member), archive.extractfile(member) if member.isfile() else None
            if member.issparse():
                header.type, header.pax_headers = tarfile.REGTYPE, {}
            if archives.is_config(member):
                config = archives.parse_config(archive, member, source)
                converted = (to_fast if to == "fast" else to_stock)(config, **options)
                text = to_yaml(converted).encode()
                has_config, changed = True, changed or converted != config
                header.size, header.pax_headers, content = len(text), {}, io.BytesIO(text)
            result.addfile(header, content)
        archives.check_ending(archive, stream)
        if not (has_config and has_weights):
            raise archives.foreign(source, _WEIGHTS if has_config else archives.CONFIG)
    return changed
