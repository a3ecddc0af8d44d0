"""Time the packed encoder against stock's on FastConformer-Large, and count what each computes and keeps.

The contenders share their weights and take turns on the same batch. Each figure is a median with its quartiles.
"""

import argparse
from pathlib import Path

from nemo_ext.cli._shared import positive
from nemo_ext.formats.files import check_output

PARTS = ("training", "inference", "recompute", "sdpa", "limit", "compile", "scaling", "counts")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: %(default)s)")
    parser.add_argument("--threads", type=positive, default=2, help="CPU threads (default: %(default)s)")
    parser.add_argument("--layers", type=positive, default=17, help="of the encoder (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=3, help="turns after one warm-up (default: %(default)s)")
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[], metavar="PART", help=f"of: {', '.join(PARTS)}")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.measuring.device import chosen_device
    from nemo_ext.plumbing.quiet_nemo import import_nemo_quietly

    if args.json:
        check_output(args.json)
    parts, device = set(PARTS) - set(args.skip), chosen_device(args.device)
    import_nemo_quietly()
    from nemo_ext.bench.encoder_suite import run_suite

    run_suite(parts, device, threads=args.threads, layers=args.layers, rounds=args.rounds, json=args.json)
