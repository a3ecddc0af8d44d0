"""Compute dataset-wide feature statistics for streaming models.

Prints the `normalize: {fixed_mean, fixed_std}` block to put under `model.preprocessor`, so that the values travel
inside the .nemo file.
"""

import argparse
import os
from pathlib import Path

from nemo_ext.cli.arguments import add_recipe_arguments, positive, split_words


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "manifest",
        nargs="?",
        metavar="MANIFEST",
        help="manifests, tarred or not, lhotse cuts or Shar folders (default: the recipe's model.train_ds)",
    )
    add_recipe_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, help="write the block to this YAML file instead of printing it")
    parser.add_argument("--workers", type=positive, default=os.cpu_count() or 1, help="threads (default: one a core)")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.stats.command import write_statistics

    given, overrides = split_words([args.manifest, *args.overrides] if args.manifest else args.overrides)
    write_statistics(given, args.config, overrides, args.output, args.workers)
