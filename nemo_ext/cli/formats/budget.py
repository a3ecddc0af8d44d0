"""Bounding the work that a library does on a user's file. A few lines can cost Hydra, OmegaConf or tarfile hours."""

import math
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from nemo_ext.errors import InputError

Result = TypeVar("Result")

_SECONDS = 2.0  # of this thread's CPU time, so that a busy machine, a slow disk and other threads do not count
_BYTES = 300 << 20
_TICK_SECONDS = 0.05

_deadline = math.inf


class _OutOfTime(BaseException):
    """Not an `Exception`, which OmegaConf would wrap at every level."""


def within_budget(work: Callable[[], Result], refusal: str, *, more_seconds: float = 0, more_bytes: int = 0) -> Result:
    """Raise `InputError(refusal)` once `work` has used its time or, on Linux, its memory. Main thread only.

    Not a context manager, whose exit could itself be interrupted, and leave the limits on.
    """
    global _deadline
    _deadline = time.thread_time() + _SECONDS + more_seconds
    handler, limits = signal.signal(signal.SIGPROF, _tick), resource.getrlimit(resource.RLIMIT_AS)
    try:
        if sys.platform == "linux":
            mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            limit = min(each for each in (mapped + _BYTES + more_bytes, limits[0]) if each != resource.RLIM_INFINITY)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limits[1]))
        signal.setitimer(signal.ITIMER_PROF, _TICK_SECONDS, _TICK_SECONDS)
        return work()
    except (_OutOfTime, MemoryError, RecursionError):
        pass
    finally:
        _deadline = math.inf  # before any call, since Python runs signal handlers at calls
        resource.setrlimit(resource.RLIMIT_AS, limits)
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, handler)
    raise InputError(refusal)


@contextmanager
def timer_paused() -> Iterator[None]:
    """Inside `within_budget`, do not count the block's time. For work that another limit bounds."""
    global _deadline
    left, _deadline = _deadline - time.thread_time(), math.inf
    try:
        yield
    finally:
        _deadline = time.thread_time() + left


def _tick(*_: object) -> None:
    if time.thread_time() > _deadline:
        raise _OutOfTime
