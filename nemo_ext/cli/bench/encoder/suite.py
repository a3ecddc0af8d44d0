"""The parts of `nemo-ext bench encoder`, measured and printed in turn."""

import functools
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from nemo.core.classes.common import typecheck

from nemo_ext.cli.bench.encoder import sortformer
from nemo_ext.cli.bench.encoder.counts import count_step, products_of
from nemo_ext.cli.bench.encoder.measure import (
    GPU_SECONDS,
    MODELS,
    SECONDS,
    infer,
    noise_batch,
    packed_encoder,
    stock_encoder,
    train_step,
)
from nemo_ext.cli.measuring import report
from nemo_ext.cli.measuring.memory import format_peak, peak_extra_bytes
from nemo_ext.cli.measuring.timing import Spread, interleave, keep_allocator_warm
from nemo_ext.ops.activation_budget import format_bytes, free_bytes

_STOCK, _PACKED, _RECOMPUTED = "stock", "packed", "packed, `recompute`"
_SCALING_LAYERS, _SCALING_SECONDS = 2, (6.0, 3.2, 9.1, 4.4)
_LOCAL_ATTENTION = {"self_attention_model": "rel_pos_local_attn", "att_context_size": [128, 128]}
_HOST_ROUNDS = 8  # for each of `rounds`

Figures = list[dict[str, Any]]


class Setting(NamedTuple):
    model: str
    layers: int
    rounds: int
    device: torch.device
    minutes: int = 60


def run_suite(parts: set[str], setting: Setting, json: Path | None) -> None:
    model, layers, rounds, device, _ = setting
    allocator = "warm" if keep_allocator_warm() else "the default, which may flatter us"
    print(report.hardware(device) + "\n")
    results: dict[str, Any] = {"model": model, "layers": layers, "rounds": rounds}
    printed: list[str] = []

    def show(text: str) -> None:
        printed.append(text)
        print(text + "\n", flush=True)

    show(f"FastConformer `{model}` with {layers} of its {MODELS[model].layers} layers.")
    if parts & {"training", "inference"}:
        with typecheck.disable_checks():  # for every contender, since they stop `torch.compile`
            results["timings"] = list(_timings(parts, setting))
        precision = "Bfloat16 autocast" if device.type == "cuda" else "Float32"
        show(f"{precision}, {rounds} rounds. Allocator: {allocator}.\n\n{_timing_table(results['timings'])}")
    if "scaling" in parts:
        results["tenfold"] = _tenfold(setting._replace(layers=min(layers, _SCALING_LAYERS)))
        show(_tenfold_line(**results["tenfold"]))
    if "long" in parts:
        results["long"] = list(_long_audio(setting._replace(layers=min(layers, _SCALING_LAYERS))))
        show(_long_audio_table(results["long"]))
    if "sortformer" in parts:
        results["sortformer"] = sortformer.measure(SECONDS["ragged"], layers, rounds, device)
        show(results["sortformer"].describe())
    if "counts" in parts:
        results["counts"] = list(_counts(model, layers))
        show(_count_table(results["counts"]))
    if "h100" in parts:
        from nemo_ext.cli.bench.encoder import model as encoder_model

        results["h100"] = list(encoder_model.model_every_batch(model, layers, _HOST_ROUNDS * rounds))
        show(encoder_model.describe(results["h100"]))
    if json:
        report.write_json(json, results, device, tables="\n\n".join(printed))


def _timings(parts: set[str], setting: Setting) -> Iterator[dict[str, Any]]:
    model, layers, rounds, device, _ = setting
    stock = stock_encoder(model, layers, device)
    encoders = {_STOCK: stock, _PACKED: packed_encoder(model, layers, device)}
    if "sdpa" in parts:
        encoders["stock, `use_pytorch_sdpa`"] = stock_encoder(model, layers, device, use_pytorch_sdpa=True)
    if "compile" in parts:
        encoders["stock, `torch.compile`"] = torch.compile(stock, dynamic=device.type == "cuda")
    for work, step in (("training", train_step), ("inference", infer)):
        for name, rows in (GPU_SECONDS if device.type == "cuda" else SECONDS).items() if work in parts else ():
            batch = noise_batch(rows, device)
            steps: dict[str, Callable[[], object]]
            steps = {contender: functools.partial(step, encoder, batch) for contender, encoder in encoders.items()}
            if work == "training" and "recompute" in parts:
                steps[_RECOMPUTED] = functools.partial(
                    step, packed_encoder(model, layers, device, recompute=True), batch
                )
            if work == "training" and "limit" in parts:
                steps["the limit: packed's matrix products alone"] = products_of(steps[_PACKED])
            seconds = interleave(steps, rounds=rounds, warmup=1, device=device)
            for contender, own in seconds.items():
                speed_up = Spread.of_ratio(seconds[_STOCK], own)
                if contender != _STOCK:
                    print(f"{work}, {name}, {contender}: {speed_up.format('×')}", file=sys.stderr, flush=True)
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


def _tenfold(setting: Setting) -> dict[str, Any]:
    model, layers, rounds, device, _ = setting
    encoder = packed_encoder(model, layers, device)
    batches = {"one": _SCALING_SECONDS, "ten": 10 * _SCALING_SECONDS}
    steps = {name: functools.partial(train_step, encoder, noise_batch(rows, device)) for name, rows in batches.items()}
    seconds = interleave(steps, rounds=rounds, warmup=1, device=device)
    one, ten = (peak_extra_bytes(step, device) for step in steps.values())
    memory = ten / one if one and ten else None
    return {"layers": layers, "time": Spread.of_ratio(seconds["ten"], seconds["one"]), "memory": memory}


def _tenfold_line(layers: int, time: Spread, memory: float | None) -> str:
    peak = "" if memory is None else f", and {memory:.1f}× the peak memory"
    return f"Ten times the rows take {time.format('×')} as long to train{peak} (layers: {layers})."


def _long_audio(setting: Setting) -> Iterator[dict[str, Any]]:
    """Inference on a tenth of a recording, and on all of it. Stock sits that out if it would not fit in memory."""
    model, layers, rounds, device, longest = setting
    builders = {_STOCK: stock_encoder, _PACKED: packed_encoder}
    encoders = {name: build(model, layers, device, **_LOCAL_ATTENTION) for name, build in builders.items()}
    infer(encoders[_PACKED], noise_batch([1.0], device))
    for minutes in (longest / 10, longest):
        batch = noise_batch([60 * minutes], device)
        steps = {name: functools.partial(infer, encoder, batch) for name, encoder in encoders.items()}
        peaks = {name: peak_extra_bytes(step, device) for name, step in steps.items()}
        seconds = interleave(steps, rounds=rounds, warmup=0, device=device)
        times = {name: Spread.of(own) for name, own in seconds.items()}
        speed_up = Spread.of_ratio(seconds[_STOCK], seconds[_PACKED]) if _STOCK in seconds else None
        yield {"minutes": minutes, "layers": layers, "seconds": times, "speed_up": speed_up, "peak_bytes": peaks}
        if 10 * (peaks.get(_STOCK) or 0) > free_bytes(device):
            del encoders[_STOCK]


def _long_audio_table(figures: Figures) -> str:
    header = ("Minutes, local attention", "Layers", "Stock", "Packed", "Speed-up")

    def cost(row: dict[str, Any], name: str) -> str:
        if name not in row["seconds"]:
            return "would not fit in memory"
        return f"{row['seconds'][name].median:.2f} s, {format_peak(row['peak_bytes'][name])}"

    def cells(row: dict[str, Any]) -> tuple[Any, ...]:
        speed_up = row["speed_up"].format("×") if row["speed_up"] else ""
        return f"{row['minutes']:g}", row["layers"], cost(row, _STOCK), cost(row, _PACKED), speed_up

    return report.table(header, map(cells, figures))


def _counts(model: str, layers: int) -> Iterator[dict[str, Any]]:
    cpu = torch.device("cpu")
    encoders = {_STOCK: stock_encoder(model, layers, cpu), _PACKED: packed_encoder(model, layers, cpu)}
    encoders[_RECOMPUTED] = packed_encoder(model, layers, cpu, recompute=True)
    for name, seconds in SECONDS.items():
        batch = noise_batch(seconds, cpu)
        counted = {contender: count_step(encoder, batch) for contender, encoder in encoders.items()}
        for contender, counts in counted.items():
            share = counts.bytes_kept / counted[_STOCK].bytes_kept
            yield {"batch": name, "by": contender, "counts": counts, "share_kept": share}


def _count_table(counted: Figures) -> str:
    lines = []
    for each in counted:
        kept = (format_bytes(each["counts"].bytes_kept), f"{each['share_kept']:.3f}")
        lines.append((each["batch"], each["by"], f"{each['counts'].flops / 1e9:.0f}", *kept))
    return report.table(("Batch, on a CPU", "By", "GFLOP", "Kept for backward", "Of stock's"), lines)
