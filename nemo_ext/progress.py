"""Saying what a command is doing, on standard error, so that its result stays alone on standard output."""

import sys
from collections.abc import Iterable
from typing import Any

_QUIET_SECONDS = 2
_LOG_INTERVAL_SECONDS = 5


def say(doing: str) -> None:
    print(f"{doing}...", file=sys.stderr, flush=True)


def progress(items: Iterable[Any] | None, doing: str, **options: Any) -> Any:
    """A tqdm bar for work that takes more than a moment. In a log file it is redrawn seldom."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
    return tqdm(items, doing, delay=_QUIET_SECONDS, mininterval=interval, maxinterval=interval, **options)
