"""Time the fused transducer joint against stock's, and measure the memory of each.

Stock's CPU loss is slow for reasons that a GPU does not share, so the baseline gets its loss free of charge.
"""

import argparse

from nemo_ext.checks import require
from nemo_ext.cli.arguments import positive
from nemo_ext.cli.bench import harness

_RAGGED = (14.1, 3.2, 6.0, 4.4, 9.1, 2.5, 5.3, 7.4)
_PARTS = {
    "rnnt": "RNN-T with 1,024 tokens",
    "tdt": "TDT with 1,024",
    "large": "TDT with 8,192, for which stock needs 5 GiB",
    "peer": "transformers' TDT loss",
    "trained": "weights fitted to the batch",
    "peak": "memory for 16 rows of 20 s",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--rounds", type=positive, help="timed steps for each contender (default: 1, or 10 on a GPU)")
    parts = "; ".join(f"{name}: {meaning}" for name, meaning in _PARTS.items())
    parser.add_argument("--skip", nargs="+", choices=_PARTS, default=(), metavar="PART", help=f"leave out ({parts})")
    parser.add_argument(
        "--seconds", nargs="+", type=float, default=_RAGGED, help="each row's duration (default: 8 rows, 54%% padding)"
    )
    harness.add_device(parser)
    harness.add_json(parser)


def run(args: argparse.Namespace) -> None:
    require(
        all(0.25 <= each <= 3600 for each in args.seconds), "--seconds", args.seconds, "durations from 0.25 to 3600"
    )
    require(bool(_PARTS.keys() - {"peer", *args.skip}), "--skip", args.skip, "fewer parts, so that something runs")
    harness.run(__name__, args)
