"""Model a whole training step of Parakeet TDT 0.6B on an H100, from the front end to the optimizer. It needs no GPU.

Device times come from each launch's bytes and FLOPs. Host times are this CPU's, on tensors too small to count.
"""

import argparse
import importlib.util
from pathlib import Path

from nemo_ext.cli.arguments import positive
from nemo_ext.errors import InputError
from nemo_ext.files import check_output
from nemo_ext.quiet_nemo import import_nemo_quietly


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--layers", type=positive, default=24, help="of the encoder (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=20, help="of the host's timing (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")


def run(args: argparse.Namespace) -> None:
    if args.json:
        check_output(args.json)
    if not importlib.util.find_spec("triton"):
        raise InputError("the model traces our Triton kernels; pip install triton.")
    import_nemo_quietly()

    from nemo_ext.cli.bench.step.model import describe, model_step
    from nemo_ext.cli.measuring import report

    parts = model_step(args.layers, args.rounds)
    print(f"{report.hardware()}\n{describe(parts)}")
    if args.json:
        report.write_json(args.json, parts, tables=describe(parts))
