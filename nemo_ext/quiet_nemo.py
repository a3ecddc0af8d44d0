"""Keeping NeMo's logs, warnings and tracebacks out of a command's output."""

import contextlib
import io
import logging
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nemo_ext.errors import InputError
from nemo_ext.progress import say


def show_only_our_warnings() -> None:
    """Print each of this package's warnings once, on one line, and hide those of other packages."""
    shown = set()

    def show(message: Any, category: type, filename: str, *_: Any, **__: Any) -> None:
        if Path(filename).is_relative_to(Path(__file__).parent) and str(message) not in shown:
            shown.add(str(message))
            print(f"nemo-ext: warning: {message}", file=sys.stderr)

    warnings.showwarning = show


def import_nemo_quietly() -> None:
    """Import NeMo's ASR collection, with its logs and Lightning's cut down to errors and sent to standard error."""
    if "nemo.collections.asr" not in sys.modules:
        say("Importing NeMo")
    logging.getLogger("nv_one_logger").setLevel(logging.ERROR)
    with contextlib.redirect_stdout(sys.stderr):  # NeMo's handler keeps the stream that it finds
        from nemo.utils import logging as nemo_logging

        nemo_logging.setLevel(logging.ERROR)
        import nemo.collections.asr  # noqa: F401

    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    logging.getLogger("hydra.utils").setLevel(logging.CRITICAL)  # it logs errors that NeMo expects and handles
    show_only_our_warnings()


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide prints, progress bars, warnings and log lines below the level of errors."""
    from nemo.utils import logging as nemo_logging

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


@contextlib.contextmanager
def explained(failure: str, fix: str) -> Iterator[None]:
    """Turn any error in the block into the one-line `InputError` "`failure` (cause); `fix`."

    Use it where NeMo reads a user's files, since NeMo has no error type for their mistakes.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        # Hydra chains the real error as a cause. A loader's worker puts it on the last line of a traceback.
        cause: BaseException = error
        while cause.__cause__ is not None and type(cause).__name__ == "InstantiationException":
            cause = cause.__cause__
        if isinstance(cause, InputError):
            raise InputError(f"{failure}: {cause}") from error
        if type(cause).__name__ == "MissingMandatoryValue":
            fix = "set that key in the recipe, or as an override"
        lines = str(cause).strip().splitlines() or [""]
        detail = lines[-1] if "Traceback" in str(cause) else f"{type(cause).__name__}: {' '.join(lines[:5])}"
        raise InputError(f"{failure} ({' '.join(detail.split()):.800}); {fix}.") from error
