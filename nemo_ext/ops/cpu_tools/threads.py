"""Running one serial function on several threads, which share its tasks through atomic counters.

Where torch has an OpenMP team we borrow it, without the GIL: it spins for a while after every torch op, so threads of
our own would fight it for cores. Numba's `parallel=True` kills forked DataLoader workers and resets torch's thread
count.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_was_forked = False


def thread_count(work: int, *, per_thread: int) -> int:
    """As many of torch's threads as have at least `per_thread` units of work each."""
    return min(torch.get_num_threads(), work // per_thread) or 1


def run_on_threads(kernel: Callable[..., None], args: tuple[Any, ...], threads: int) -> None:
    """Run a `kernel(openmp, threads, args)` built on `as_team`. One thread alone must be able to finish the job."""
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


def as_team(member: Any) -> Any:
    """Make `team(openmp, threads, args)`, for use in a kernel: it calls `member(*args)` on each thread and waits.

    `openmp` is the address of `GOMP_parallel`, or 0 to use the calling thread only. `member` must not raise.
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
    """Looked up through torch's own library, so it is the runtime that torch uses."""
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
