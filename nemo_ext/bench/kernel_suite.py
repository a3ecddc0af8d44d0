"""The parts of `nemo-ext bench kernels`, measured and printed in turn."""

import functools
import importlib.util
import sys
from pathlib import Path
from typing import Any

import torch

from nemo_ext.bench.contenders import ASR_RECIPE, AgainstStock, contenders, noise_batch
from nemo_ext.bench.first_call import first_call_seconds
from nemo_ext.bench.kernels import Comparison, compare_kernels, tenfold_cost
from nemo_ext.measuring import report
from nemo_ext.measuring.memory import format_peak, peak_extra_bytes
from nemo_ext.measuring.report import table
from nemo_ext.measuring.timing import keep_allocator_warm
from nemo_ext.offload import format_bytes
from nemo_ext.plumbing.quiet_nemo import import_nemo_quietly


def run_suite(
    parts: set[str], device: torch.device, *, threads: int, rows: int, rounds: int, json: Path | None
) -> None:
    if importlib.util.find_spec("nemo"):
        import_nemo_quietly()
    else:
        parts.discard("step")
    if not importlib.util.find_spec("triton"):
        parts.discard("launches")
    torch.set_num_threads(threads)
    is_warm = keep_allocator_warm()
    # By name, so that a kernel that fails is an error and not a quiet run of the fallback.
    matchup = contenders(device, "triton" if device.type == "cuda" else "numba")
    print(f"{report.hardware(device)}\nBaseline: {matchup.name}. Batch: {rows} × 16 s, 80 mels.")
    print(f"Allocator: {'warm' if is_warm else 'the default, which may flatter us'}.\n", flush=True)

    results: dict[str, Any] = {"baseline": matchup.name, "timings": _timings(matchup, parts, rows, rounds)}
    results |= _other_figures(matchup, parts, rows, rounds)
    if json:
        report.write_json(json, results, device)


def _timings(matchup: AgainstStock, parts: set[str], rows: int, rounds: int) -> list[Comparison]:
    timings = []
    if "kernels" in parts:
        for timing in compare_kernels(matchup, rows=rows, rounds=rounds, compiled="compile" in parts):
            print(".", end="", file=sys.stderr, flush=True)
            timings.append(timing)
        print(file=sys.stderr)
    if "step" in parts:
        from nemo_ext.bench.training_step import ENCODERS, compare_training_step

        rows = rows if matchup.device.type == "cuda" else min(rows, 4)
        timings += [compare_training_step(sizes, matchup.device, rows=rows, rounds=rounds) for sizes in ENCODERS]
    lines = [
        (
            *(timing.work, timing.peer, f"{timing.peer_seconds.median * 1e3:.2f}"),
            *(f"{timing.our_seconds.median * 1e3:.2f}", timing.speed_up.format("×")),
        )
        for timing in timings
    ]
    if lines:
        print(table(("Work", "Peer", "Peer ms", "Our ms", "Speed-up"), lines) + "\n", flush=True)
    return timings


def _other_figures(matchup: AgainstStock, parts: set[str], rows: int, rounds: int) -> dict[str, Any]:
    results: dict[str, Any] = {}
    if "scaling" in parts:
        cost = results["tenfold_cost"] = tenfold_cost(matchup, rows=rows, rounds=rounds)
        print(f"Ten times the audio takes {cost.format('×')} as long.")
    if "memory" in parts:
        pair, batch = matchup.front_end(ASR_RECIPE, False), noise_batch(matchup.device, rows=rows)
        pair.ours(*batch)
        theirs, ours = (
            peak_extra_bytes(functools.partial(step, *batch), matchup.device) for step in (pair.baseline, pair.ours)
        )
        results["peak_extra_bytes"] = {"baseline": theirs, "ours": ours}
        print(
            f"Peak extra memory of the front end, output included: {format_peak(ours)} against {format_peak(theirs)}."
        )
    if "first-call" in parts:
        first = results["first_call_seconds"] = first_call_seconds(matchup.device)
        print(f"First call: {first['cold']:.1f} s with a cold kernel cache, {first['warm']:.1f} s with a warm one.")
    if "launches" in parts:
        from nemo_ext.bench.launch_counts import count_steps

        counted = list(count_steps())
        results["counts"] = {name: {"baseline": theirs, "triton": ours} for name, theirs, ours in counted}
        lines = [
            (name, contender, counts.launches, format_bytes(counts.bytes_written), counts.host_syncs)
            for name, by_contender in results["counts"].items()
            for contender, counts in by_contender.items()
        ]
        print("\n" + table(("GPU work on 32 × 16 s, counted", "By", "Launches", "Written", "Host syncs"), lines))
    return results
