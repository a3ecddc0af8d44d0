"""Reading the call stack, to find which model or step is calling a module."""

import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


def stack() -> Iterator[FrameType]:
    """The frames of this thread, innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        yield frame
        frame = frame.f_back


def caller_of(frame: FrameType) -> Any:
    """The object whose method runs in `frame`, or None."""
    return frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
