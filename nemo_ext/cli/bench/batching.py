"""Train a small Conformer with each way of batching, and report epoch time, padding and held-out loss.

Also reports padding on synthetic durations, and the cost of planning a large epoch.
"""

import argparse
from pathlib import Path

from nemo_ext.cli._shared import import_nemo_quietly, positive
from nemo_ext.files import check_output

_WAYS = ("longest", "size", "duration")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--manifest", type=Path, help="speech with text; a tenth is held out (default: synthetic digits)"
    )
    parser.add_argument("--seeds", type=positive, default=3, help="runs for each way (default: 3)")
    parser.add_argument("--epochs", type=positive, default=3, help="epochs in a run (default: 3)")
    parser.add_argument("--batch-size", type=positive, default=8, help="(default: 8)")
    parser.add_argument(
        "--max-duration",
        type=float,
        default=16.7,
        help="leave out longer utterances, as NeMo's recipes do (default: 16.7)",
    )
    parser.add_argument(
        "--ways",
        nargs="+",
        choices=_WAYS,
        default=_WAYS,
        help="to set against NeMo's default: padding to the longest, or bucketing by size or duration (default: all)",
    )
    parser.add_argument(
        "--gradient-clip", type=float, default=1.0, help="the gradient's largest norm, or 0 (default: 1)"
    )
    parser.add_argument("--planned", type=positive, default=10_000_000, help="utterances to plan (default: 10 million)")
    parser.add_argument("--device", help="cpu or cuda[:N] (default: cuda if there is one)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save the results")


def run(args: argparse.Namespace) -> None:
    if args.json:
        check_output(args.json)

    from nemo_ext.bench import batching_plans, report, timing
    from nemo_ext.bench.device import chosen_device
    from nemo_ext.data.manifest import read_manifest

    if args.manifest:
        list(read_manifest(args.manifest, need_text=True))  # Fail now, not after the first part.
    device = chosen_device(args.device)
    print(f"{report.hardware(device)}\n")
    paddings = [batching_plans.measure_padding(profile) for profile in batching_plans.PROFILES]
    planning = batching_plans.measure_planning(args.planned)
    print(f"{batching_plans.describe(paddings, planning)}\n", flush=True)

    import_nemo_quietly()
    from nemo_ext.bench import batching

    timing.keep_allocator_warm()
    options = {name: getattr(args, name) for name in ("seeds", "epochs", "batch_size", "max_duration", "gradient_clip")}
    ways = [*dict.fromkeys(args.ways), "default"]
    runs = batching.measure(args.manifest, ways=ways, device=device, **options)
    print(batching.describe(runs))
    if args.json:
        report.write_json(args.json, {"padding": paddings, "planning": planning, "training": runs}, device)
