"""Time the front end, normalizer and SpecAugment against stock NeMo, and a whole training step.

The contenders take turns on the same batch, with a warm allocator. Each figure is a median with its quartiles.
"""

import argparse
import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

from nemo_ext.cli._shared import import_nemo_quietly, positive
from nemo_ext.files import check_output

PARTS = ("kernels", "compile", "scaling", "memory", "first-call", "launches", "step")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N (default: %(default)s)")
    parser.add_argument("--threads", type=positive, default=2, help="CPU threads (default: %(default)s)")
    parser.add_argument("--rows", type=positive, default=32, help="16 s utterances in a batch (default: %(default)s)")
    parser.add_argument("--rounds", type=positive, default=11, help="turns of the slowest work (default: %(default)s)")
    parser.add_argument("--skip", nargs="+", choices=PARTS, default=[], metavar="PART", help=f"of: {', '.join(PARTS)}")
    parser.add_argument("--json", type=Path, help="also write the figures to this file")


def run(args: argparse.Namespace) -> None:
    import torch

    from nemo_ext.bench import report
    from nemo_ext.bench.contenders import contenders
    from nemo_ext.bench.device import chosen_device
    from nemo_ext.bench.timing import keep_allocator_warm

    if args.json:
        check_output(args.json)
    device = chosen_device(args.device)
    parts = set(PARTS) - set(args.skip)
    if importlib.util.find_spec("nemo"):
        import_nemo_quietly()
    else:
        parts.discard("step")
    if not importlib.util.find_spec("triton"):
        parts.discard("launches")
    torch.set_num_threads(args.threads)
    is_warm = keep_allocator_warm()
    # By name, so that a kernel that fails is an error and not a quiet run of the fallback.
    sides = contenders(device, "triton" if device.type == "cuda" else "numba")
    print(f"{report.hardware(device)}\nBaseline: {sides.name}. Batch: {args.rows} × 16 s, 80 mels.")
    print(f"Allocator: {'warm' if is_warm else 'the default, which may flatter us'}.\n", flush=True)

    results: dict[str, Any] = {"baseline": sides.name, "timings": _timings(sides, parts, args)}
    results |= _other_figures(sides, parts, args)
    if args.json:
        report.write_json(args.json, results, device)


def _timings(sides: Any, parts: set[str], args: argparse.Namespace) -> list[Any]:
    from nemo_ext.bench.kernels import compare_kernels
    from nemo_ext.bench.report import table

    timings = []
    if "kernels" in parts:
        for timing in compare_kernels(sides, rows=args.rows, rounds=args.rounds, compiled="compile" in parts):
            print(".", end="", file=sys.stderr, flush=True)
            timings.append(timing)
        print(file=sys.stderr)
    if "step" in parts:
        from nemo_ext.bench.training_step import ENCODERS, compare_training_step

        rows = args.rows if sides.device.type == "cuda" else min(args.rows, 4)
        timings += [compare_training_step(sizes, sides.device, rows=rows, rounds=args.rounds) for sizes in ENCODERS]
    lines = [
        (
            *(timing.work, timing.peer, f"{timing.peer_seconds.median * 1e3:.2f}"),
            *(f"{timing.our_seconds.median * 1e3:.2f}", timing.speed_up.format("×")),
            f"≥ {timing.target:g}×, {'met' if timing.speed_up.median >= timing.target else 'MISSED'}"
            if timing.target
            else "",
        )
        for timing in timings
    ]
    if lines:
        print(table(("Work", "Peer", "Peer ms", "Our ms", "Speed-up", "Target"), lines) + "\n", flush=True)
    return timings


def _other_figures(sides: Any, parts: set[str], args: argparse.Namespace) -> dict[str, Any]:
    from nemo_ext.bench.contenders import ASR_RECIPE, noise_batch
    from nemo_ext.bench.first_call import first_call_seconds
    from nemo_ext.bench.kernels import tenfold_cost
    from nemo_ext.bench.memory import format_peak, peak_extra_bytes
    from nemo_ext.bench.report import table
    from nemo_ext.offload import format_bytes

    results: dict[str, Any] = {}
    if "scaling" in parts:
        cost = results["tenfold_cost"] = tenfold_cost(sides, rows=args.rows, rounds=args.rounds)
        print(f"Ten times the audio takes {cost.format('×')} as long.")
    if "memory" in parts:
        pair, batch = sides.front_end(ASR_RECIPE, False), noise_batch(sides.device, rows=args.rows)
        pair.ours(*batch)
        theirs, ours = (
            peak_extra_bytes(functools.partial(step, *batch), sides.device) for step in (pair.baseline, pair.ours)
        )
        results["peak_extra_bytes"] = {"baseline": theirs, "ours": ours}
        print(
            f"Peak extra memory of the front end, output included: {format_peak(ours)} against {format_peak(theirs)}."
        )
    if "first-call" in parts:
        first = results["first_call_seconds"] = first_call_seconds(sides.device)
        print(f"First call: {first['cold']:.1f} s with a cold kernel cache, {first['warm']:.1f} s with a warm one.")
    if "launches" in parts:
        from nemo_ext.bench.launch_counts import count_steps

        counted = list(count_steps())
        results["counts"] = {name: {"baseline": theirs, "triton": ours} for name, theirs, ours in counted}
        lines = [
            (name, side, counts.launches, format_bytes(counts.bytes_written), counts.host_syncs)
            for name, sides_counts in results["counts"].items()
            for side, counts in sides_counts.items()
        ]
        print("\n" + table(("GPU work on 32 × 16 s, counted", "By", "Launches", "Written", "Host syncs"), lines))
    return results
