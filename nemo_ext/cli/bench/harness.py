"""The options and the set-up that the benchmarks share. It imports no torch until one runs, so `--help` is quick.

A benchmark is a package. Its `__init__` has its arguments, and its `measure.py` has `measure(args, report)`.
"""

import argparse
import importlib
import importlib.util
from pathlib import Path
from typing import TYPE_CHECKING

from nemo_ext.cli.arguments import positive
from nemo_ext.files import check_output
from nemo_ext.quiet_nemo import import_nemo_quietly

if TYPE_CHECKING:
    from nemo_ext.cli.measuring.report import Report


def add_count(parser: argparse.ArgumentParser, option: str, default: int, meaning: str) -> None:
    parser.add_argument(option, type=positive, default=default, help=f"{meaning} (default: {default:,})")


def add_device(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument("--device", default=default, help=f"cpu or cuda[:N] (default: {default or 'a GPU, if any'})")


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results, as they come")


def is_installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def warm_allocator(report: "Report") -> None:
    """A benchmark calls this after it has measured its peaks, and before it times anything."""
    from nemo_ext.cli.measuring.timing import keep_allocator_warm

    if not keep_allocator_warm():
        report.say("The allocator could not be kept warm, which may flatter us.")


def run(package: str, args: argparse.Namespace, *, import_nemo: bool = True, need_text: bool = False) -> None:
    """Check the input, which is quick, and then load and run the benchmark. `need_text`: `--manifest` needs text."""
    import torch

    from nemo_ext.cli.measuring.device import chosen_device
    from nemo_ext.cli.measuring.report import Report

    manifest = vars(args).get("manifest")
    if args.json:
        check_output(args.json, keeping=[manifest])
    if manifest:
        from nemo_ext.training.manifests.manifest import read_manifest

        list(read_manifest(manifest, need_text=need_text))
    args.device = chosen_device(args.device)
    if import_nemo:
        import_nemo_quietly()
    if "threads" in args:
        torch.set_num_threads(args.threads)
    importlib.import_module(f"{package}.measure").measure(args, Report(args.json, args.device))
