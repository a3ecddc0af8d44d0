"""Switch a .nemo file between stock NeMo's classes and nemo_ext's.

Only the config is rewritten; weights and artifacts are copied byte for byte. A file converted to stock opens where
nemo_ext is not installed.
"""

import argparse
from pathlib import Path

from nemo_ext.plumbing.quiet_nemo import show_only_our_warnings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="IN.nemo", help="a plain or gzipped archive")
    parser.add_argument("destination", type=Path, metavar="OUT.nemo", help="written only if all goes well")
    parser.add_argument("--to", choices=("fast", "stock"), required=True, help="whose classes the result names")


def run(args: argparse.Namespace) -> None:
    from nemo_ext.conversion.checkpoints import convert

    show_only_our_warnings()
    changed = convert(args.source, args.destination, args.to)
    print(
        f"Wrote {args.destination}" + ("." if changed else f"; nothing in its config needed to change for {args.to}.")
    )
