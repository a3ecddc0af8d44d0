"""Time the packed encoder against stock's on a FastConformer, count what each keeps, and model an H100.

The contenders have the same weights, and take turns on the same batch. Each ratio is a median with its quartiles.
"""

import argparse

from nemo_ext.cli.arguments import positive
from nemo_ext.cli.bench import harness
from nemo_ext.errors import InputError

# The contenders besides stock and ours, and the work that each is timed on.
CONTENDERS = {
    "recompute": ("training",),
    "sdpa": ("training", "inference"),
    "limit": ("training",),
    "compile": ("training", "inference"),
}
USUAL_PARTS = ("training", "inference", *CONTENDERS, "scaling", "counts", "h100")
PARTS = (*USUAL_PARTS, "long", "sortformer")
MODELS = ("large", "0.6b", "large-adapters", "large-lora")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", choices=MODELS, default="large", help="default: %(default)s")
    parser.add_argument("--layers", type=positive, help="of the encoder (default: all the model's)")
    parser.add_argument("--only", nargs="+", choices=PARTS, metavar="PART", help="default: all but long and sortformer")
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[], metavar="PART", help=f"of: {', '.join(PARTS)}")
    harness.add_count(parser, "--minutes", 60, "of audio in the part `long`")
    harness.add_count(parser, "--rounds", 3, "turns after one warm-up")
    harness.add_count(parser, "--threads", 2, "CPU threads")
    harness.add_device(parser, "cpu")
    harness.add_json(parser)


def run(args: argparse.Namespace) -> None:
    args.parts = parts = set(args.only or USUAL_PARTS) - set(args.skip)
    for contender, works in CONTENDERS.items():
        if args.only and contender in parts and parts.isdisjoint(works):
            raise InputError(f"{contender} is a contender in {' or '.join(works)}; add that to --only.")
    if parts <= CONTENDERS.keys():
        raise InputError("nothing is left to run; --skip fewer parts.")
    if "sortformer" in parts and args.model != "large":
        raise InputError("the part sortformer has the encoder `large`; leave out --model.")
    if "h100" in parts and not harness.is_installed("triton"):
        raise InputError("the part h100 needs Triton; pip install triton, or pass --skip h100.")
    if args.model == "large-lora" and not harness.is_installed("peft"):
        raise InputError("--model large-lora needs peft; pip install peft.")
    harness.run(__name__, args)
