"""Train a small Conformer on spoken digits that are synthesised here, then save, restore and transcribe.

Prints the word error rate on held-out speech and the front end's speed-up over stock NeMo.
"""

import argparse
from pathlib import Path

from nemo_ext.cli._shared import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--manifest", type=Path, help="train on your own speech; a tenth of it is held out")
    parser.add_argument("--utterances", type=positive, default=400, help="how many to use (default: %(default)s)")
    parser.add_argument("--epochs", type=positive, help="default: the recipe's, stopping after 100 seconds")
    parser.add_argument("-o", "--output", type=Path, metavar="MODEL.nemo", help="keep the trained model")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.tools.demo_asr import demonstrate

    demonstrate(args.manifest, args.utterances, args.epochs, args.output)
