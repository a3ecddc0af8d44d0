"""What several commands need: common arguments, and a NeMo that keeps its chatter out of their output."""

import argparse
import contextlib
import logging
import sys
import warnings
from pathlib import Path
from typing import Any


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_recipe_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", type=Path, required=True, help="a recipe in YAML, or a .nemo file")
    add_overrides(parser)


def add_overrides(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("overrides", nargs="*", metavar="KEY=VALUE", help="Hydra overrides, as for a training script")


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
