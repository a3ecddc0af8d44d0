"""Compiled kernels on disk, safe to share between unlike machines and to find damaged.

Numba's own cache watches one source file, runs whatever bytes it finds, and lets two writers give one file to
different code. Here each entry is a file of its own, named after the CPU and the argument types. It starts with a
digest of that name, the sources and the code, and an entry whose digest is wrong is compiled and written again.
"""

import hashlib
import logging
import pickle
import secrets
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps

from nemo_ext.ops.cpu_tools.sources import sources_digest

SUFFIX = ".kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger("nemo_ext.ops")


class KernelCache(FunctionCache):
    """The cache of one function, in the folder that numba chooses. Raises if there is no such folder or no source."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Now, not at first use: an upgrade in between would file the old code under the new sources.
        self._sources = sources_digest(Path(function.__code__.co_filename))

    def load_overload(self, signature: Any, context: Any) -> Any:
        context.refresh()
        path = self._entry_path(signature, context.codegen())
        try:
            content = path.read_bytes()
        except OSError:
            return None
        digest, code = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
        if digest != self._digest(path, code):
            logger.debug("nemo_ext compiles %s again: it is stale or damaged.", path)
            return None
        return self._impl.rebuild(context, pickle.loads(code))

    def save_overload(self, signature: Any, compiled: Any) -> None:
        if not self._impl.check_cachable(compiled):
            return
        path, code = self._entry_path(signature, compiled.codegen), dumps(self._impl.reduce(compiled))
        partial = path.with_suffix(f".partial-{secrets.token_hex(8)}")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_bytes(self._digest(path, code) + code)
            partial.replace(path)
        except OSError as error:
            logger.info("nemo_ext cannot write %s (%s), so the next process compiles it again.", path, error.strerror)
        finally:
            with suppress(OSError):
                partial.unlink()

    def _entry_path(self, signature: Any, codegen: Any) -> Path:
        compiler = (numba.__version__, llvmlite.__version__, numba.config.OPT, numba.config.BOUNDSCHECK)
        key = repr((self._index_key(signature, codegen), compiler))
        name = f"{self._impl.filename_base}.{hashlib.sha256(key.encode()).hexdigest()[:32]}{SUFFIX}"
        return Path(self.cache_path, name)

    def _digest(self, path: Path, code: bytes) -> bytes:
        return hashlib.sha256(path.name.encode() + self._sources + code).digest()
