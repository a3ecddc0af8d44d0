"""Switch a .nemo file between stock NeMo's classes and nemo_ext's.

Only the config is rewritten; weights and artifacts are copied byte for byte. A file converted to stock opens where
nemo_ext is not installed.
"""

import argparse
import sys
from pathlib import Path

from nemo_ext.errors import InputError
from nemo_ext.quiet_nemo import show_only_our_warnings
from nemo_ext.replacements import ALL, BY_FEATURE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", type=Path, metavar="IN.nemo", help="a plain or gzipped archive")
    parser.add_argument("destination", type=Path, metavar="OUT.nemo", help="written only if all goes well")
    parser.add_argument("--to", choices=("fast", "stock"), required=True, help="whose classes the result names")
    parser.add_argument(
        "--modules",
        nargs="+",
        choices=(ALL, *BY_FEATURE),
        metavar="NAME",
        help=f"with --to fast: {ALL}, or any of {', '.join(BY_FEATURE)} (default: front_end and spec_augment)",
    )
    parser.add_argument(
        "--drop-augmentation", action="store_true", help="with --to stock: drop training-only options that stock lacks"
    )


def run(args: argparse.Namespace) -> None:
    from nemo_ext.cli.convert.checkpoints import convert

    if args.modules and args.to != "fast":
        raise InputError("--modules goes with --to fast; --to stock always converts every module.")
    if args.drop_augmentation and args.to != "stock":
        raise InputError("--drop-augmentation goes with --to stock.")
    options = {"modules": args.modules} if args.to == "fast" else {"drop_augmentation": args.drop_augmentation}
    show_only_our_warnings()
    is_streamed = args.destination.exists() and not args.destination.is_file()  # perhaps to standard output
    changes = convert(args.source, args.destination, args.to, **options)
    outcome = ", with these changes:" if changes else f"; nothing in its config needed to change for {args.to}."
    print(f"Wrote {args.destination}{outcome}", *changes, sep="\n  ", file=sys.stderr if is_streamed else sys.stdout)
