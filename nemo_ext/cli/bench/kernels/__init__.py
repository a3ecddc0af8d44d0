"""Time the front end, normalizer and SpecAugment against stock NeMo, and a whole training step.

The contenders take turns on the same batch, with a warm allocator. Each figure is a median with its quartiles.
"""

import argparse
from pathlib import Path

from nemo_ext.cli.arguments import positive
from nemo_ext.files import check_output

PARTS = ("kernels", "compile", "scaling", "memory", "first-call", "launches", "step")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: %(default)s)")
    parser.add_argument("--threads", type=positive, default=2, help="CPU threads (default: %(default)s)")
    parser.add_argument("--rows", type=positive, default=32, help="16 s utterances in a batch (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=11, help="turns of the slowest work (default: %(default)s)")
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[], metavar="PART", help=f"of: {', '.join(PARTS)}")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.bench.kernels.suite import run_suite
    from nemo_ext.cli.measuring.device import chosen_device

    if args.json:
        check_output(args.json)
    parts, device = set(PARTS) - set(args.skip), chosen_device(args.device)
    run_suite(parts, device, threads=args.threads, rows=args.rows, rounds=args.rounds, json=args.json)
