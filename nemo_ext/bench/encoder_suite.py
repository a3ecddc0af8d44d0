"""The parts of `nemo-ext bench encoder`, measured and printed in turn."""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from nemo.collections.asr.modules import ConformerEncoder
from nemo.core.classes.common import typecheck

from nemo_ext.bench import encoder as workload
from nemo_ext.bench.encoder import SECONDS, durations, infer, noise_batch, packed, train_step
from nemo_ext.bench.encoder_counts import count_as_on_gpu, count_step, products_of
from nemo_ext.measuring import report
from nemo_ext.measuring.memory import peak_extra_bytes
from nemo_ext.measuring.timing import Spread, interleave, keep_allocator_warm
from nemo_ext.offload import format_bytes

_STOCK, _PACKED, _RECOMPUTED = "stock", "packed", "packed, `recompute`"
_SCALING_LAYERS, _SCALING_SECONDS = 2, (6.0, 3.2, 9.1, 4.4)
_COUNTED_PATHS = {"CPU": ("numba", None), "GPU, float32": ("torch", None), "GPU, bfloat16": ("torch", torch.bfloat16)}

Figures = list[dict[str, Any]]


def run_suite(
    parts: set[str], device: torch.device, *, threads: int, layers: int, rounds: int, json: Path | None
) -> None:
    torch.set_num_threads(threads)
    allocator = "warm" if keep_allocator_warm() else "the default, which may flatter us"
    precision = f"bfloat16 autocast, {workload.GPU_ROWS} rows" if device.type == "cuda" else "float32"
    print(report.hardware(device) + "\n")
    results: dict[str, Any] = {"layers": layers, "rounds": rounds}
    printed: list[str] = []

    def show(text: str) -> None:
        printed.append(text)
        print(text + "\n", flush=True)

    show(f"FastConformer-Large with {layers} of its 17 layers, {precision}. Allocator: {allocator}.")
    if parts & {"training", "inference"}:
        stock = workload.stock_encoder(layers, device)
        with typecheck.disable_checks():  # for every contender, since they stop `torch.compile`
            results["timings"] = list(_timings(stock, parts, device, rounds))
        show(_timing_table(results["timings"]))
    if "scaling" in parts:
        results["tenfold"] = _tenfold(min(layers, _SCALING_LAYERS), device, rounds)
        show(_tenfold_line(**results["tenfold"]))
    if "counts" in parts:
        results["counts"] = list(_counts(layers))
        show(_count_table(results["counts"]))
    if json:
        report.write_json(json, results, device, tables="\n\n".join(printed))


def _timings(stock: ConformerEncoder, parts: set[str], device: torch.device, rounds: int) -> Iterator[dict[str, Any]]:
    encoders = {_STOCK: stock, _PACKED: packed(stock)}
    if "sdpa" in parts:
        encoders["stock, `use_pytorch_sdpa`"] = workload.with_sdpa(stock)
    if "compile" in parts:
        encoders["stock, `torch.compile`"] = torch.compile(stock, dynamic=False)
    for work, step in (("training", train_step), ("inference", infer)):
        for name in SECONDS if work in parts else ():
            batch = noise_batch(durations(name, on_gpu=device.type == "cuda"), device)
            steps: dict[str, Callable[[], object]]
            steps = {contender: functools.partial(step, encoder, batch) for contender, encoder in encoders.items()}
            if work == "training" and "recompute" in parts:
                steps[_RECOMPUTED] = functools.partial(step, packed(stock, recompute=True), batch)
            if work == "training" and "limit" in parts:
                steps["the limit: packed's matrix products alone"] = products_of(steps[_PACKED])
            seconds = interleave(steps, rounds=rounds, warmup=1, device=device)
            for contender, own in seconds.items():
                speed_up = Spread.of_ratio(seconds[_STOCK], own)
                yield {"work": work, "batch": name, "by": contender, "seconds": Spread.of(own), "speed_up": speed_up}


def _timing_table(timings: Figures) -> str:
    lines = [
        (
            each["work"],
            each["batch"],
            each["by"],
            f"{each['seconds'].median * 1000.0:.0f}",
            "" if each["by"] == _STOCK else each["speed_up"].format("×"),
        )
        for each in timings
    ]
    return report.table(("Work", "Batch", "By", "ms", "Speed-up over stock"), lines)


def _tenfold(layers: int, device: torch.device, rounds: int) -> dict[str, Any]:
    encoder = packed(workload.stock_encoder(layers, device))
    batches = {"one": _SCALING_SECONDS, "ten": 10 * _SCALING_SECONDS}
    steps = {name: functools.partial(train_step, encoder, noise_batch(rows, device)) for name, rows in batches.items()}
    seconds = interleave(steps, rounds=rounds, warmup=1, device=device)
    one, ten = (peak_extra_bytes(step, device) for step in steps.values())
    memory = ten / one if one and ten else None
    return {"layers": layers, "time": Spread.of_ratio(seconds["ten"], seconds["one"]), "memory": memory}


def _tenfold_line(layers: int, time: Spread, memory: float | None) -> str:
    peak = "" if memory is None else f", and {memory:.1f}× the peak memory"
    return f"Ten times the rows take {time.format('×')} as long to train{peak} (layers: {layers})."


def _counts(layers: int) -> Iterator[dict[str, Any]]:
    """The CPU path really runs. The GPU path is only traced, on the same batches."""
    cpu = torch.device("cpu")
    stock = workload.stock_encoder(layers, cpu)
    for path, (backend, autocast) in _COUNTED_PATHS.items():
        encoders = {_STOCK: stock, _PACKED: packed(stock, backend), _RECOMPUTED: packed(stock, backend, recompute=True)}
        for name, seconds in SECONDS.items():
            batch, counted = noise_batch(seconds, cpu), {}
            for contender, encoder in encoders.items():
                if backend == "torch":
                    counts = counted[contender] = count_as_on_gpu(encoder, batch, autocast)
                else:
                    counts = counted[contender] = count_step(encoder, batch, batch.lengths.tolist())
                share = counts.bytes_kept / counted[_STOCK].bytes_kept
                yield {"path": path, "batch": name, "by": contender, "counts": counts, "share_kept": share}


def _count_table(counted: Figures) -> str:
    header = ("Path", "Batch", "By", "GFLOP", "Kept for backward", "Of stock's", "Launches", "Host syncs")
    lines = []
    for each in counted:
        counts = each["counts"]
        calls = (counts.launches, counts.host_syncs)
        kept = (format_bytes(counts.bytes_kept), f"{each['share_kept']:.3f}")
        lines.append((each["path"], each["batch"], each["by"], f"{counts.flops / 1e9:.0f}", *kept, *calls))
    return report.table(header, lines)
