"""Compare EasyMagpieTTS's training step, generation and validation pass with stock's, on the single-turn recipe."""

import argparse
from pathlib import Path

from nemo_ext.cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--width", type=positive, default=96, help="a multiple of 24; 1536 is real (default: 96)")
    parser.add_argument("--layers", type=positive, default=4, help="of the decoder; 28 is real (default: 4)")
    parser.add_argument("--batch-size", type=positive, default=8, help="utterances of 2 to 5 s (default: 8)")
    parser.add_argument("--rounds", type=positive, default=3, help="timed rounds (default: 3)")
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.bench.emtts.suite import run_suite

    run_suite(args.width, args.layers, args.batch_size, args.rounds, args.device, args.json)
