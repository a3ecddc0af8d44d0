"""Run your own recipe for a few steps, stock and accelerated, and see what you would gain.

Shows where a step's time goes and the memory it keeps, with the same batches for each set-up, and judges each feature.
Ends with the line to paste. It uses one device and writes no checkpoint.
"""

import argparse
from pathlib import Path

from nemo_ext.cli.arguments import add_overrides, positive, split_words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", type=Path, metavar="CONFIG", help="a recipe in YAML, or a .nemo file")
    add_overrides(parser)
    parser.add_argument("--manifest", help="the speech to use (default: the recipe's model.train_ds)")
    parser.add_argument("--steps", type=positive, default=10, help="in each run (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=3, help="runs of each set-up (default: %(default)s)")
    parser.add_argument("--inference", action="store_true", help="time transcription instead of training")
    parser.add_argument("--plot", type=Path, nargs="?", const=Path("profile.png"), help="draw a chart (profile.png)")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.profile.command import profile_recipe

    given, overrides = split_words(args.overrides)  # `profile model.nemo train.json` names a manifest too
    given += [args.manifest] if args.manifest else []
    profile_recipe(
        args.config, overrides, given, steps=args.steps, rounds=args.rounds, plot=args.plot, inference=args.inference
    )
