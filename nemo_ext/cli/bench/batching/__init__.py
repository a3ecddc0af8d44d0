"""Train a small Conformer with each way of batching, and report epoch time, padding and held-out loss.

Also reports padding on synthetic durations, and the cost of planning a large epoch.
"""

import argparse
from pathlib import Path

from nemo_ext.cli.arguments import positive

_BATCHINGS = ("longest", "size", "duration")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--manifest", type=Path, help="speech with text; a tenth is held out (default: synthetic digits)"
    )
    parser.add_argument("--seeds", type=positive, default=3, help="runs for each way (default: 3)")
    parser.add_argument("--epochs", type=positive, default=3, help="epochs in a run (default: 3)")
    parser.add_argument("--batch-size", type=positive, default=8, help="(default: 8)")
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
    parser.add_argument("--planned", type=positive, default=10_000_000, help="utterances to plan (default: 10 million)")
    parser.add_argument("--device", help="cpu or cuda[:N] (default: cuda if there is one)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.bench.batching.suite import run_suite

    training = {
        name: getattr(args, name) for name in ("seeds", "epochs", "batch_size", "max_duration", "gradient_clip")
    }
    run_suite(args.manifest, args.ways, args.planned, args.device, args.json, **training)
