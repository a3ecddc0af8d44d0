"""Train a small Conformer on spoken digits that are synthesised here: with stock NeMo, then with NEMO_EXT=1.

Prints the two loss curves, word error rates on held-out speech, times and memory, side by side.
"""

import argparse
from pathlib import Path

from nemo_ext.cli.arguments import positive


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--manifest", type=Path, help="train on your own speech; a tenth of it is held out")
    parser.add_argument("--utterances", type=positive, default=400, help="how many to use (default: %(default)s)")
    parser.add_argument("--epochs", type=positive, help="default: the recipe's, stopping stock after 75 seconds")
    parser.add_argument("-o", "--output", type=Path, metavar="MODEL.nemo", help="keep the trained model")
    parser.add_argument("--plot", type=Path, nargs="?", const=Path("demo.png"), help="draw the loss curves (demo.png)")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.demo.asr.command import demonstrate

    demonstrate(args.manifest, args.utterances, args.epochs, args.output, args.plot)
