"""Draw an utterance's features before and after the recipe's augmentation."""

import argparse
from pathlib import Path

from nemo_ext.cli.arguments import add_recipe_arguments


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("audio", type=Path, metavar="AUDIO", help="WAV, FLAC, OGG or MP3, at any sample rate")
    add_recipe_arguments(parser)
    parser.add_argument("-o", "--output", type=Path, default=Path("preview.png"), help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="of the masks (default: %(default)s)")
    parser.add_argument("--offset", type=float, default=0.0, help="seconds to skip (default: %(default)s)")
    parser.add_argument("--duration", type=float, default=30.0, help="the most seconds to draw (default: %(default)s)")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.preview.command import preview

    preview(
        args.audio, args.config, args.overrides, args.output, seed=args.seed, offset=args.offset, duration=args.duration
    )
