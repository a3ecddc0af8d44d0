"""The source files that a compiled kernel can depend on."""

import ast
import functools
import hashlib
from collections.abc import Iterator
from pathlib import Path

_OPS = Path(__file__).parents[1]
_PREFIX = ["nemo_ext", "ops"]


@functools.cache
def sources_digest(module: Path) -> bytes:
    """Changes whenever one of `sources_of(module)` does."""
    digests = (hashlib.sha256(path.read_bytes()).digest() for path in sorted(sources_of(module)))
    return hashlib.sha256(b"".join(digests)).digest()


def sources_of(module: Path) -> set[Path]:
    """The files in the folder of `module`, and those of `ops` that it imports, directly or not."""
    found, waiting = set(), [module]
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += _imported_files(path)
    return found | set(module.parent.glob("[!.]*.py"))


@functools.cache
def _imported_files(module: Path) -> list[Path]:
    stems = list(_imported_stems(module))
    candidates = [path for stem in stems for path in (stem.with_suffix(".py"), stem / "__init__.py")]
    return [path for path in candidates if path.is_file()]


def _imported_stems(module: Path) -> Iterator[Path]:
    """Where each imported name would be, without its suffix, if it is a module."""
    for node in ast.walk(ast.parse(module.read_bytes())):
        if isinstance(node, ast.Import):
            names, level = [alias.name.split(".") for alias in node.names], 0
        elif isinstance(node, ast.ImportFrom):
            package = node.module.split(".") if node.module else []
            names, level = [package, *([*package, alias.name] for alias in node.names)], node.level
        else:
            continue
        for parts in names:
            if level:
                yield module.parents[level - 1].joinpath(*parts)
            elif parts[: len(_PREFIX)] == _PREFIX:
                yield _OPS.joinpath(*parts[len(_PREFIX) :])
