"""Progress messages and bars. They go to standard error, so that standard output holds only a command's result."""

import sys
from collections.abc import Iterable
from typing import Any

_DELAY_SECONDS = 2
_LOG_INTERVAL_SECONDS = 5


def say(doing: str) -> None:
    print(f"{doing}...", file=sys.stderr, flush=True)


def progress(items: Iterable[Any] | None, doing: str, **options: Any) -> Any:
    """A tqdm bar that appears only if the work is slow. In a log file it is redrawn less often than on a terminal."""
    from tqdm import tqdm

    interval = 0.1 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
    return tqdm(items, doing, delay=_DELAY_SECONDS, mininterval=interval, maxinterval=interval, **options)
