"""Compiling numba kernels, caching them on disk, and running them on threads.

A kernel is a serial function. Several threads run it at once, and take its tasks from an atomic counter. They are
torch's own OpenMP team where it has one: that team spins after every torch op, so threads of ours would fight it for
cores. Numba's `parallel=True` is no option, since it kills forked DataLoader workers and resets torch's thread count.
"""

import ctypes
import functools
import hashlib
import logging
import os
import pickle
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import numba
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.caching import FunctionCache
from numba.core.serialize import dumps
from numba.extending import intrinsic

SUFFIX = ".kernel"
_DIGEST_BYTES = hashlib.sha256().digest_size

logger = logging.getLogger("nemo_ext.ops")

_was_forked = False


def kernel(function: Callable[..., Any]) -> Any:
    """Compile an entry point: serial, without the GIL, and cached on disk where a folder is writable."""
    return _compiled(function, cached_as=function)


def team_kernel(function: Callable[..., None]) -> Any:
    """Compile an entry point for `run_on_threads`, whose threads each call `function`. It must not raise."""
    team = _as_team(subroutine(function))

    def start_team(openmp: int, threads: int, args: tuple[Any, ...]) -> None:
        team(openmp, threads, args)

    # Numba names machine code after its function, and code from the cache would clash if kernels shared a name.
    start_team.__module__, start_team.__qualname__ = function.__module__, f"{function.__qualname__}_team"
    return _compiled(start_team, cached_as=function)


def _compiled(function: Callable[..., Any], cached_as: Callable[..., Any]) -> Any:
    compiled = numba.njit(function, nogil=True, error_model="numpy")
    with suppress(RuntimeError, OSError):  # nowhere to write, or no sources to read
        compiled._cache = KernelCache(cached_as)
    return compiled


# Subroutines are never called from Python, and skipping their wrappers halves the time to compile.
subroutine = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True)
inlined = numba.njit(error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, forceinline=True)


class KernelCache(FunctionCache):
    """One kernel's compiled code on disk, in the folder that numba chooses. Unlike machines may share that folder.

    Numba's own cache watches one source file, runs whatever bytes it finds, and lets two writers give one file to
    different code. Here each entry is a file of its own, named after the CPU and the argument types. It starts with a
    digest of that name, the sources and the code. If the digest is wrong, the kernel is compiled and written again.

    The constructor raises if no folder is writable, or if the sources are not plain files.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        # Read now, not at first use: after an upgrade in between, old code would be stored under the new digest.
        self._sources = _ops_digest() + _file_digest(Path(function.__code__.co_filename))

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


@functools.cache
def _ops_digest() -> bytes:
    """A digest of every source file in `ops`, since a kernel's code includes whatever it imports from them."""
    sources = sorted(Path(__file__).parent.rglob("[!.]*.py"))
    return hashlib.sha256(b"".join(map(_file_digest, sources))).digest()


def _file_digest(path: Path) -> bytes:
    return hashlib.sha256(path.read_bytes()).digest()


def thread_count(work: int, *, per_thread: int) -> int:
    """As many of torch's threads as have at least `per_thread` units of work each."""
    return min(torch.get_num_threads(), work // per_thread) or 1


def run_on_threads(kernel: Callable[..., None], args: tuple[Any, ...], threads: int) -> None:
    """Run a `team_kernel` on `args` and wait. One thread alone must be able to finish the job."""
    if threads == 1:
        kernel(0, 1, args)
    elif not _was_forked and (openmp := _openmp_entry()):
        kernel(openmp, threads, args)
    else:
        helpers = [_pool().submit(kernel, 0, 1, args) for _ in range(threads - 1)]
        try:
            kernel(0, 1, args)
        finally:
            for helper in helpers:
                if not helper.cancel():
                    helper.result()


def _as_team(member: Any) -> Any:
    """Make `team(openmp, threads, args)`, for use in a kernel: it calls `member(*args)` on each thread and waits.

    `openmp` is the address of `GOMP_parallel`, or 0 to use the calling thread only.
    """

    @intrinsic
    def team(typing: Any, openmp: Any, threads: Any, args: Any) -> Any:
        member.compile(tuple(args))
        compiled = member.overloads[tuple(args)]

        def lower(context: Any, builder: Any, signature: Any, values: Any) -> None:
            context.add_linking_libs([compiled.library])
            packed = cgutils.alloca_once_value(builder, values[2])
            entry = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [packed.type]), "team_member")
            entry.linkage = "internal"
            inside = ir.IRBuilder(entry.append_basic_block())
            unpacked = cgutils.unpack_tuple(inside, inside.load(entry.args[0], typ=values[2].type))
            context.call_internal_no_propagate(inside, compiled.fndesc, compiled.signature, unpacked)
            inside.ret_void()

            unsigned = ir.IntType(32)
            start_team = ir.FunctionType(ir.VoidType(), [entry.type, packed.type, unsigned, unsigned])
            with builder.if_else(cgutils.is_null(builder, values[0])) as (alone, together):
                with alone:
                    builder.call(entry, [packed])
                with together:
                    start = builder.inttoptr(values[0], start_team.as_pointer())
                    builder.call(start, [entry, packed, builder.trunc(values[1], unsigned), unsigned(0)])

        return types.void(types.int64, types.int64, args), lower

    return team


@functools.cache
def _openmp_entry() -> int:
    """The address of `GOMP_parallel` in the OpenMP runtime that torch uses, or 0."""
    try:
        return ctypes.cast(ctypes.CDLL(torch._C.__file__).GOMP_parallel, ctypes.c_void_p).value or 0
    except (AttributeError, OSError):
        return 0


@functools.cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="nemo_ext")


def _after_fork() -> None:
    """A child inherits no threads, and OpenMP would wait for ever on those it remembers."""
    global _was_forked
    _was_forked = True
    _pool.cache_clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@intrinsic
def fetch_and_increment(typing: Any, counter: Any) -> Any:
    """An atomic increment, and a fence: a thread that sees the new count also sees what was written before it."""

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", args[0], ir.IntType(64)(1), "acq_rel")

    return types.int64(types.CPointer(types.int64)), lower
