"""Encode speech with an audio codec once, and write the lhotse Shar that the TTS recipes train on.

Caches each target, context and user turn. Run the same command again after a kill, and it carries on.
"""

import argparse
from pathlib import Path

from nemo_ext.cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "input",
        type=Path,
        metavar="INPUT",
        help="NeMo manifests, lhotse cuts or Shar folders: a or a,b",
    )
    parser.add_argument("output", type=Path, metavar="OUTPUT", help="a new or empty folder")
    parser.add_argument("--codec", type=Path, required=True, help="the .nemo file that model.codecmodel_path names")
    parser.add_argument("--shard-size", type=positive, default=1000, help="cuts in a shard (default: %(default)s)")
    parser.add_argument(
        "--batch-duration", type=positive, help="seconds of audio in a batch (default: 100, or one recording on a CPU)"
    )
    parser.add_argument(
        "--no-volume-norm", action="store_true", help="keep the volume, as a recipe with volume_norm: false does"
    )
    parser.add_argument("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.cache_codes.command import cache_codes

    cache_codes(
        args.input,
        args.output,
        args.codec,
        shard_size=args.shard_size,
        batch_duration=args.batch_duration,
        volume_norm=not args.no_volume_norm,
        device=args.device,
    )
