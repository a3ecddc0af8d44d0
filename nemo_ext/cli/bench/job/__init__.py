"""Time real Trainer.fit steps and transcription of a FastConformer, stock against NEMO_EXT=1, on the same batches.

Stock's transducer loss is free of charge, because it is slow on a CPU for reasons that do not hold on a GPU.
"""

import argparse
from pathlib import Path

from nemo_ext.checks import require
from nemo_ext.cli.bench import harness

JOBS = ("ctc", "hybrid", "ctc-lhotse", "hybrid-lhotse", "transcribe")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=JOBS, metavar="JOB", help=f"of: {', '.join(JOBS)}")
    parser.add_argument("--manifest", type=Path, help="speech to cut the utterances from (default: synthetic digits)")
    harness.add_count(parser, "--layers", 17, "of the encoder")
    harness.add_count(parser, "--width", 512, "of the encoder")
    harness.add_count(parser, "--batch-size", 16, "utterances")
    harness.add_count(parser, "--rounds", 3, "timed batches of each job")
    harness.add_device(parser)
    harness.add_json(parser)


def run(args: argparse.Namespace) -> None:
    require(args.width % 16 == 0, "--width", args.width, "a multiple of 16")
    harness.run(__name__, args)
