"""A warning at exit if a variable was set and never had an effect."""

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


def warn_unless_used(name: str, warning: str) -> None:
    _waiting[name] = warning
    _outermost[:] = list(stack())[-1:]


def mark_used(name: str) -> None:
    """Cancel the warning for the variable `name`."""
    _ran.add(name)


@atexit.register
def _warn() -> None:
    is_first_process = multiprocessing.parent_process() is None and os.environ.get("LOCAL_RANK", "0") == "0"
    if is_first_process and all(map(_has_returned, _outermost)):
        for name in sorted(_waiting.keys() - _ran):
            print(f"nemo_ext: warning: {_waiting[name]}", file=sys.stderr)


def _has_returned(frame: FrameType) -> bool:
    """False after an exception or `sys.exit`, which Hydra calls on errors. The script's message must be last."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")
