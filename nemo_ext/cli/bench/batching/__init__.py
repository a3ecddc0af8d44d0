"""Train a small Conformer with each way of batching, and report epoch time, padding and held-out loss.

Also reports padding on synthetic durations, and the cost of planning a large epoch.
"""

import argparse
from pathlib import Path

from nemo_ext.checks import require
from nemo_ext.cli.bench import harness

_BATCHINGS = ("longest", "size", "duration")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--manifest", type=Path, help="speech with text; a tenth is held out (default: synthetic digits)"
    )
    harness.add_count(parser, "--seeds", 3, "runs for each way")
    harness.add_count(parser, "--epochs", 3, "epochs in a run")
    harness.add_count(parser, "--batch-size", 8, "utterances")
    parser.add_argument(
        "--max-duration",
        type=float,
        default=16.7,
        help="leave out longer utterances, as NeMo's recipes do (default: 16.7)",
    )
    parser.add_argument(
        "--ways",
        nargs="+",
        choices=_BATCHINGS,
        default=_BATCHINGS,
        help="to set against NeMo's default: padding to the longest, or bucketing by size or duration (default: all)",
    )
    parser.add_argument(
        "--gradient-clip", type=float, default=1.0, help="the gradient's largest norm, or 0 (default: 1)"
    )
    harness.add_count(parser, "--planned", 10_000_000, "utterances to plan")
    harness.add_device(parser)
    harness.add_json(parser)


def run(args: argparse.Namespace) -> None:
    require(args.gradient_clip >= 0, "--gradient-clip", args.gradient_clip, "a norm, or 0 for no clipping")
    harness.run(__name__, args, need_text=True)
