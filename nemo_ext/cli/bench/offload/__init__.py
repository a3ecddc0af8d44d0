"""Measure the device memory that EasyMagpieTTS offloading saves, and the time it adds to a validation pass."""

import argparse
from pathlib import Path

from nemo_ext.cli.arguments import positive

_SETUPS = ("codec", "parakeet", "whisper")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--setups",
        nargs="+",
        choices=_SETUPS,
        default=_SETUPS,
        help="the codec alone, or with an ASR model and TitaNet (default: all three)",
    )
    parser.add_argument("--rounds", type=positive, default=7, help="timed rounds on a GPU (default: 7)")
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies every model's size (default: 1)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.bench.offload.suite import run_suite

    run_suite(args.setups, args.rounds, args.scale, args.json)
