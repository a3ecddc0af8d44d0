"""Model a whole training step of Parakeet TDT 0.6B on an H100, from the front end to the optimizer. It needs no GPU.

Device times come from each launch's bytes and FLOPs. Host times are measured on this CPU, with tiny tensors.
"""

import argparse

from nemo_ext.cli.bench import harness
from nemo_ext.errors import InputError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    harness.add_count(parser, "--layers", 24, "of the encoder")
    harness.add_count(parser, "--rounds", 20, "of the host's timing")
    harness.add_json(parser)
    parser.set_defaults(device="cpu")


def run(args: argparse.Namespace) -> None:
    if not harness.is_installed("triton"):
        raise InputError("the model traces our Triton kernels; pip install triton.")
    harness.run(__name__, args)
