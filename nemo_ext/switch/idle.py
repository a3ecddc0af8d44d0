"""Saying, as the process ends, that something was switched on and never ran."""

import atexit
import dis
import multiprocessing
import os
import sys
from types import FrameType

from nemo_ext.switch.callers import stack

_waiting: dict[str, str] = {}
_ran: set[str] = set()
_outermost: list[FrameType] = []


def expect(name: str, complaint: str) -> None:
    _waiting[name] = complaint
    _outermost[:] = list(stack())[-1:]


def settle(name: str) -> None:
    """`name` has run, or has been accounted for."""
    _ran.add(name)


@atexit.register
def _complain() -> None:
    is_first_process = multiprocessing.parent_process() is None and os.environ.get("LOCAL_RANK", "0") == "0"
    if is_first_process and all(map(_has_returned, _outermost)):
        for name in sorted(_waiting.keys() - _ran):
            print(f"nemo_ext: warning: {_waiting[name]}", file=sys.stderr)


def _has_returned(frame: FrameType) -> bool:
    """Otherwise the script's own message should be the last word. Hydra prints a traceback and calls `sys.exit`."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
