"""Measure how much of the wait for a batch Prefetcher hides, and what it costs when there is nothing to hide.

The synthetic cases need only torch. The last case, NeMo's loader feeding a small Conformer, needs NeMo.
"""

import argparse
import importlib.util
from pathlib import Path

from nemo_ext.cli._shared import import_nemo_quietly, positive
from nemo_ext.files import check_output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu or cuda[:N] (default: cuda if there is one)")
    parser.add_argument("--manifest", type=Path, help="speech with text for NeMo's loader (default: synthetic digits)")
    parser.add_argument("--synthetic-only", action="store_true", help="leave out NeMo's loader")
    parser.add_argument("--rounds", type=positive, default=5, help="timed passes of each contender (default: 5)")
    parser.add_argument("--batches", type=positive, default=30, help="timed batches in a pass (default: 30)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")


def run(args: argparse.Namespace) -> None:
    if args.json:
        check_output(args.json)

    from nemo_ext.bench import prefetch, report, timing
    from nemo_ext.bench.device import chosen_device
    from nemo_ext.data.manifest import read_manifest

    if args.manifest:
        list(read_manifest(args.manifest, need_text=True))  # Fail now, not after the synthetic cases.
    device = chosen_device(args.device)
    timing.keep_allocator_warm()
    print(f"{report.hardware(device)}\n", flush=True)
    timings = prefetch.measure(device, rounds=args.rounds, batches=args.batches)
    if importlib.util.find_spec("nemo") is None:
        print("NeMo is not installed, so its loader is left out.\n")
    elif not args.synthetic_only:
        import_nemo_quietly()
        from nemo_ext.bench import prefetch_nemo

        timings.append(prefetch_nemo.measure(args.manifest, device, rounds=args.rounds, batches=args.batches))
    print(prefetch.describe(timings))
    if args.json:
        report.write_json(args.json, timings, device)
