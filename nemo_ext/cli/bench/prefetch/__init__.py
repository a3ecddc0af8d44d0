"""Measure how much of the wait for a batch Prefetcher hides, and what it costs when there is nothing to hide.

The synthetic cases need only torch. The last case, NeMo's loader feeding a small Conformer, needs NeMo.
"""

import argparse
from pathlib import Path

from nemo_ext.cli.bench import harness
from nemo_ext.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--manifest", type=Path, help="speech with text for NeMo's loader (default: synthetic digits)")
    parser.add_argument("--synthetic-only", action="store_true", help="leave out NeMo's loader")
    harness.add_count(parser, "--rounds", 5, "timed passes of each contender")
    harness.add_count(parser, "--batches", 30, "timed batches in a pass")
    harness.add_device(parser)
    harness.add_json(parser)


def run(args: argparse.Namespace) -> None:
    if args.manifest and args.synthetic_only:
        raise InputError("--synthetic-only reads no --manifest; leave one of them out.")
    harness.run(__name__, args, import_nemo=False, need_text=True)
