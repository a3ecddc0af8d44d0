"""Saying, as the process ends, that something was switched on and never ran."""

import atexit
import multiprocessing
import os
import sys

_waiting: dict[str, str] = {}
_ran: set[str] = set()


def expect(name: str, complaint: str) -> None:
    _waiting[name] = complaint


def settle(name: str) -> None:
    """`name` has run, or has been accounted for."""
    _ran.add(name)


@atexit.register
def _complain() -> None:
    is_first_process = multiprocessing.parent_process() is None and os.environ.get("LOCAL_RANK", "0") == "0"
    has_crashed = hasattr(sys, "last_value")  # Its traceback is the reason, and should be the last word.
    if is_first_process and not has_crashed:
        for name in sorted(_waiting.keys() - _ran):
            print(f"nemo_ext: warning: {_waiting[name]}", file=sys.stderr)
