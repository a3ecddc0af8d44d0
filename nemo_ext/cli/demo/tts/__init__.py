"""Train a tiny EasyMagpieTTS to answer a hummed tone, with and without hearing the user. Downloads nothing."""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--output", type=Path, help="a new or empty folder to keep the models, data and audio in")
    parser.add_argument("--seed", type=int, default=0, help="seeds the toy codec and the training (default: 0)")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.demo.tts.command import demonstrate

    demonstrate(args.output, args.seed)
