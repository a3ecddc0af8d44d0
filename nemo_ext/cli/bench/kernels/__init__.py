"""Time the front end, normalizer and SpecAugment against stock NeMo, and a whole training step.

The contenders take turns on the same batch, with a warm allocator. Each ratio is a median with its quartiles.
"""

import argparse

from nemo_ext.cli.bench import harness
from nemo_ext.errors import InputError
from nemo_ext.progress import say

PARTS = ("kernels", "compile", "scaling", "memory", "first-call", "launches", "step")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[], metavar="PART", help=f"of: {', '.join(PARTS)}")
    harness.add_count(parser, "--rows", 32, "16 s utterances in a batch")
    harness.add_count(parser, "--rounds", 11, "turns of the slowest work")
    harness.add_count(parser, "--threads", 2, "CPU threads")
    harness.add_device(parser, "cpu")
    harness.add_json(parser)


def run(args: argparse.Namespace) -> None:
    needs = {"step": "nemo", "launches": "triton"}
    args.parts = set(PARTS) - set(args.skip)
    for part, package in needs.items():
        if part in args.parts and not harness.is_installed(package):
            say(f"Leaving out the part {part}, which needs {package}")
            args.parts.remove(part)
    if not args.parts:
        raise InputError("nothing is left to run; --skip fewer parts.")
    harness.run(__name__, args, import_nemo=harness.is_installed("nemo"))
