"""The parts of `nemo-ext bench kernels`, measured and printed in turn."""

import functools
import importlib.util
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, AgainstStock, contenders, noise_batch
from nemo_ext.cli.bench.kernels.first_call import first_call_seconds
from nemo_ext.cli.bench.kernels.measure import Comparison, compare_kernels, compare_with_compiled, tenfold_cost
from nemo_ext.cli.measuring import report
from nemo_ext.cli.measuring.memory import format_peak, peak_extra_bytes
from nemo_ext.cli.measuring.report import table
from nemo_ext.cli.measuring.timing import keep_allocator_warm
from nemo_ext.ops.activation_budget import format_bytes
from nemo_ext.quiet_nemo import import_nemo_quietly

_TIMING_COLUMNS = {"Work": 34, "Peer": 19, "Peer ms": 8, "Our ms": 8, "Speed-up": 25}  # and their widths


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
    transcript = _Transcript()
    print(report.hardware(device))
    transcript.add(f"Baseline: {matchup.name}. Batch: {rows} × 16 s, 80 mels.")
    transcript.add(f"Allocator: {'warm' if is_warm else 'the default, which may flatter us'}.\n")

    results: dict[str, Any] = {
        "baseline": matchup.name,
        "timings": _tabulated(_timings(matchup, parts, rows, rounds), transcript),
    }
    results |= _other_figures(matchup, parts, rows, rounds, transcript)
    if json:
        report.write_json(json, results, device, tables="\n".join(transcript.lines).strip())


class _Transcript:
    """Markdown that is printed as it comes, so that a run that is cut short loses none of it."""

    def __init__(self) -> None:
        self.lines: list[str] = []

    def add(self, line: str) -> None:
        print(line, flush=True)
        self.lines.append(line)

    def add_timing_row(self, cells: Iterable[str]) -> None:
        padded = (cell.ljust(width) for cell, width in zip(cells, _TIMING_COLUMNS.values(), strict=True))
        self.add(f"| {' | '.join(padded)} |")


def _timings(matchup: AgainstStock, parts: set[str], rows: int, rounds: int) -> Iterator[Comparison]:
    if "kernels" in parts:
        yield from compare_kernels(matchup, rows=rows, rounds=rounds)
    if "compile" in parts:
        yield compare_with_compiled(matchup, rows=rows, rounds=rounds)
    if "step" in parts:
        from nemo_ext.cli.bench.kernels.training_step import ENCODERS, compare_training_step

        rows = rows if matchup.device.type == "cuda" else min(rows, 4)
        yield from (compare_training_step(sizes, matchup.device, rows=rows, rounds=rounds) for sizes in ENCODERS)


def _tabulated(timings: Iterator[Comparison], transcript: _Transcript) -> list[Comparison]:
    done: list[Comparison] = []
    for timing in timings:
        if not done:
            transcript.add_timing_row(_TIMING_COLUMNS)
            transcript.add_timing_row("-" * width for width in _TIMING_COLUMNS.values())
        milliseconds = (f"{seconds.median * 1e3:.2f}" for seconds in (timing.peer_seconds, timing.our_seconds))
        transcript.add_timing_row((timing.work, timing.peer, *milliseconds, timing.speed_up.format("×")))
        done.append(timing)
    if done:
        transcript.add("")
    return done


def _other_figures(
    matchup: AgainstStock, parts: set[str], rows: int, rounds: int, transcript: _Transcript
) -> dict[str, Any]:
    results: dict[str, Any] = {}
    if "scaling" in parts:
        cost = results["tenfold_cost"] = tenfold_cost(matchup, rows=rows, rounds=rounds)
        transcript.add(f"Ten times the audio takes {cost.format('×')} as long.")
    if "memory" in parts:
        pair, batch = matchup.front_end(ASR_RECIPE, False), noise_batch(matchup.device, rows=rows)
        pair.ours(*batch)
        theirs, ours = (
            peak_extra_bytes(functools.partial(step, *batch), matchup.device) for step in (pair.baseline, pair.ours)
        )
        results["peak_extra_bytes"] = {"baseline": theirs, "ours": ours}
        transcript.add(
            f"Peak extra memory of the front end, output included: {format_peak(ours)} against {format_peak(theirs)}."
        )
    if "first-call" in parts:
        first = results["first_call_seconds"] = first_call_seconds(matchup.device)
        transcript.add(
            f"First call: {first['cold']:.1f} s with a cold kernel cache, {first['warm']:.1f} s with a warm one."
        )
    if "launches" in parts:
        from nemo_ext.cli.bench.kernels.launch_counts import count_mask_modes, count_steps

        counted = [*count_steps(), *count_mask_modes()]
        results["counts"] = {name: {"baseline": theirs, "triton": ours} for name, theirs, ours in counted}
        lines = [
            (name, contender, counts.launches, format_bytes(counts.bytes_written), counts.host_syncs)
            for name, by_contender in results["counts"].items()
            for contender, counts in by_contender.items()
        ]
        transcript.add(
            "\n" + table(("GPU work on 32 × 16 s, counted", "By", "Launches", "Written", "Host syncs"), lines)
        )
    return results
