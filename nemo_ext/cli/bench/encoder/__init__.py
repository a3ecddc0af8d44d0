"""Time the packed encoder against stock's on a FastConformer, count what each keeps, and model an H100.

The contenders share their weights and take turns on the same batch. Each figure is a median with its quartiles.
"""

import argparse
import importlib.util
from pathlib import Path

from nemo_ext.cli.arguments import positive
from nemo_ext.errors import InputError
from nemo_ext.files import check_output

CONTENDERS = ("recompute", "sdpa", "limit", "compile")
USUAL_PARTS = ("training", "inference", *CONTENDERS, "scaling", "counts", "h100")
PARTS = (*USUAL_PARTS, "long", "sortformer")
MODELS = ("large", "0.6b", "large-adapters", "large-lora")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: %(default)s)")
    parser.add_argument("--threads", type=positive, default=2, help="CPU threads (default: %(default)s)")
    parser.add_argument("--model", choices=MODELS, default="large", help="default: %(default)s")
    parser.add_argument("--layers", type=positive, help="of the encoder (default: all the model's)")
    parser.add_argument("--rounds", type=positive, default=3, help="turns after one warm-up (default: %(default)s)")
    parser.add_argument(
        "--only", nargs="+", choices=PARTS, default=USUAL_PARTS, metavar="PART", help="default: all but the last two"
    )
    parser.add_argument("--minutes", type=positive, default=60, help="of the part long's audio (default: %(default)s)")
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[], metavar="PART", help=f"of: {', '.join(PARTS)}")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.measuring.device import chosen_device
    from nemo_ext.quiet_nemo import import_nemo_quietly

    if args.json:
        check_output(args.json)
    parts, device = set(args.only) - set(args.skip), chosen_device(args.device)
    if "h100" in parts and not importlib.util.find_spec("triton"):
        raise InputError("the part h100 needs Triton; pip install triton, or pass --skip h100.")
    if args.model == "large-lora" and not importlib.util.find_spec("peft"):
        raise InputError("--model large-lora needs peft; pip install peft.")
    if not parts - set(CONTENDERS):
        raise InputError(f"nothing is left to run: {', '.join(CONTENDERS)} only add to training or inference.")
    import_nemo_quietly()
    import torch

    from nemo_ext.cli.bench.encoder import measure as encoder
    from nemo_ext.cli.bench.encoder.suite import Setting, run_suite

    torch.set_num_threads(args.threads)
    layers = args.layers or encoder.MODELS[args.model].layers
    run_suite(parts, Setting(args.model, layers, args.rounds, device, args.minutes), args.json)
