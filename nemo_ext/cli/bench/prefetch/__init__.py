"""Measure how much of the wait for a batch Prefetcher hides, and what it costs when there is nothing to hide.

The synthetic cases need only torch. The last case, NeMo's loader feeding a small Conformer, needs NeMo.
"""

import argparse
from pathlib import Path

from nemo_ext.cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu or cuda[:N] (default: cuda if there is one)")
    parser.add_argument("--manifest", type=Path, help="speech with text for NeMo's loader (default: synthetic digits)")
    parser.add_argument("--synthetic-only", action="store_true", help="leave out NeMo's loader")
    parser.add_argument("--rounds", type=positive, default=5, help="timed passes of each contender (default: 5)")
    parser.add_argument("--batches", type=positive, default=30, help="timed batches in a pass (default: 30)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.bench.prefetch.suite import run_suite

    run_suite(
        args.manifest,
        args.device,
        args.json,
        synthetic_only=args.synthetic_only,
        rounds=args.rounds,
        batches=args.batches,
    )
