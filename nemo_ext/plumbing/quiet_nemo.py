"""A NeMo that keeps its chatter out of a command's output."""

import contextlib
import logging
import sys
import warnings
from pathlib import Path
from typing import Any


def show_only_our_warnings() -> None:
    def show(message: Any, category: type, filename: str, *_: Any, **__: Any) -> None:
        if Path(filename).is_relative_to(Path(__file__).parents[1]):
            print(f"nemo-ext: warning: {message}", file=sys.stderr)

    warnings.showwarning = show


def import_nemo_quietly() -> None:
    """Leave standard output to the command's result, and standard error to errors and to our own warnings."""
    logging.getLogger("nv_one_logger").setLevel(logging.ERROR)
    with contextlib.redirect_stdout(sys.stderr):  # NeMo's handler keeps the stream that it finds
        from nemo.utils import logging as nemo_logging

        nemo_logging.setLevel(logging.ERROR)
        import nemo.collections.asr  # noqa: F401

    for name in ("lightning.pytorch", "lightning.fabric", "pytorch_lightning"):
        logging.getLogger(name).setLevel(logging.ERROR)
    show_only_our_warnings()
