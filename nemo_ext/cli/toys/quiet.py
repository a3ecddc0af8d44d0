"""Keeping NeMo's running commentary out of a command's output."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterator

from nemo.utils import logging as nemo_logging


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide prints, progress bars, warnings and log lines below the level of errors."""
    level = nemo_logging.get_verbosity()
    logging.disable(logging.WARNING)
    nemo_logging.set_verbosity(logging.ERROR)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore")
            yield
    finally:
        nemo_logging.set_verbosity(level)
        logging.disable(logging.NOTSET)
