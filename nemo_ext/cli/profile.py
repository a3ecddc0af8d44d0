"""Train your own ASR recipe for a few steps, stock and accelerated, and see what you would gain.

Shows where a step's time goes, the padding, peak memory, and the largest feature difference from stock on your audio.
Ends with the overrides to paste. It uses one device and writes no checkpoint.
"""

import argparse
from pathlib import Path

from nemo_ext.cli._shared import add_overrides, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a recipe in YAML, or a .nemo file")
    add_overrides(parser)
    parser.add_argument("--manifest", type=Path, help="the speech to train on (default: the recipe's model.train_ds)")
    parser.add_argument("--steps", type=positive, default=10, help="in each run (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each set-up (default: %(default)s)")
    parser.add_argument("--plot", type=Path, nargs="?", const=Path("profile.png"), help="draw a chart (profile.png)")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.tools.profile.command import profile_recipe

    profile_recipe(args.config, args.overrides, args.manifest, steps=args.steps, rounds=args.rounds, plot=args.plot)
