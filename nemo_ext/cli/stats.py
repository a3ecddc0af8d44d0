"""Compute dataset-wide feature statistics for streaming models.

Prints the `normalize: {fixed_mean, fixed_std}` block to put under `model.preprocessor`, so that the values travel
inside the .nemo file.
"""

import argparse
import os
from pathlib import Path

from nemo_ext.cli._shared import add_recipe_arguments, positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("manifest", type=Path, metavar="MANIFEST", help="JSON lines or a JSON array, plain or gzipped")
    add_recipe_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, help="write the block to this YAML file instead of printing it")
    parser.add_argument("--workers", type=positive, default=os.cpu_count() or 1, help="threads (default: one a core)")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.tools.stats import write_statistics

    write_statistics(args.manifest, args.config, args.overrides, args.output, args.workers)
