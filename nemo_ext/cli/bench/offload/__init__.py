"""Measure the device memory that EasyMagpieTTS offloading saves, and the time it adds to a validation pass."""

import argparse

from nemo_ext.checks import require
from nemo_ext.cli.bench import harness

_SETUPS = ("codec", "parakeet", "whisper")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--setups",
        nargs="+",
        choices=_SETUPS,
        default=_SETUPS,
        help="the codec alone, or with an ASR model and TitaNet (default: all three)",
    )
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every model's size (default: 1)")
    harness.add_count(parser, "--rounds", 7, "timed rounds on a GPU")
    harness.add_json(parser)
    parser.set_defaults(device=None)


def run(args: argparse.Namespace) -> None:
    require(0 < args.scale <= 100, "--scale", args.scale, "a number above 0 and at most 100")
    harness.run(__name__, args, import_nemo=False)
