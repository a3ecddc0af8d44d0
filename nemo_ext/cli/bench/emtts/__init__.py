"""Compare EasyMagpieTTS's training step, generation and validation pass with stock's, on the single-turn recipe."""

import argparse

from nemo_ext.checks import require
from nemo_ext.cli.bench import harness


def add_arguments(parser: argparse.ArgumentParser) -> None:
    harness.add_count(parser, "--width", 96, "a multiple of 24; the real model has 1536")
    harness.add_count(parser, "--layers", 4, "of the decoder; the real model has 28")
    harness.add_count(parser, "--batch-size", 8, "utterances of 2 to 5 s")
    harness.add_count(parser, "--rounds", 3, "timed rounds")
    harness.add_device(parser)
    harness.add_json(parser)


def run(args: argparse.Namespace) -> None:
    require(args.width % 24 == 0, "--width", args.width, "a multiple of 24")
    harness.run(__name__, args)
