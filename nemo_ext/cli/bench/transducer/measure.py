"""The fused joint against stock's: time, bytes kept for backward, and peak memory."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import torch
from torch import Tensor

from nemo_ext.cli.bench.transducer.work import Kept, Shape, Work
from nemo_ext.cli.measuring.device import chosen_device
from nemo_ext.cli.measuring.memory import format_peak, peak_extra_bytes
from nemo_ext.cli.measuring.report import hardware, table, write_json
from nemo_ext.cli.measuring.timing import Spread, interleave, keep_allocator_warm
from nemo_ext.ops.activation_budget import format_bytes

OURS, PRODUCTS = "FusedTransducerJoint", "Three dense products on real cells"
FREE, NUMBA, PEER = "Stock, loss free of charge", "Stock, numba loss", "Stock's joint, transformers' loss"
_LONG_BATCH = Shape(is_tdt=True, vocabulary=8192, seconds=[20.0] * 16)
_FITTED_LOSS, _MOST_STEPS = 0.2, 40


@dataclass(frozen=True)
class Row:
    """`speed_up` is this contender's time over ours."""

    work: str
    contender: str
    seconds: Spread
    speed_up: Spread
    kept: Kept | None


@dataclass
class Results:
    rows: list[Row] = field(default_factory=list)
    peaks: list[tuple[str, str, int | None]] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


def run_suite(
    seconds: Sequence[float],
    rounds: int | None,
    skipped: Collection[str],
    device_name: str | None,
    json_path: Path | None,
) -> None:
    device, results = chosen_device(device_name), Results()
    rounds = rounds or (10 if device.type == "cuda" else 1)
    if "peak" not in skipped:  # first, while the allocator has nothing to reuse
        _measure_long_batch(device, results)
    keep_allocator_warm()
    for part, is_tdt, vocabulary in (("rnnt", False, 1024), ("tdt", True, 1024), ("large", True, 8192)):
        if part not in skipped:
            work = Work(Shape(is_tdt, vocabulary, seconds), device)
            forwards = {FREE: work.stock_with_a_free_loss}
            if device.type == "cuda":
                forwards[NUMBA] = work.stock_with_its_loss
            if part == "tdt" and "peer" not in skipped:
                forwards[PEER] = work.stock_with_transformers_loss
            _compare(work, work.shape.name, forwards, rounds, results, with_products=True)
    if "trained" not in skipped:
        for is_tdt in (False, True):
            work = Work(Shape(is_tdt, 1024, seconds), device)
            name = f"{work.shape.name}, fitted to the batch (loss {work.fit(_FITTED_LOSS, _MOST_STEPS):.2f} a token)"
            _compare(work, name, {FREE: work.stock_with_a_free_loss}, rounds, results, with_products=False)
    tables = _tables(results, seconds, device)
    print(f"{hardware(device)}\n\n{tables}")
    if json_path is not None:
        write_json(json_path, results, device, tables=tables)


def _compare(
    work: Work,
    name: str,
    forwards: dict[str, Callable[[], Tensor]],
    rounds: int,
    results: Results,
    *,
    with_products: bool,
) -> None:
    kept, steps = {}, {}
    for contender, forward in {OURS: work.ours, **forwards}.items():
        try:
            kept[contender] = work.measure_kept(forward)  # which is also the warm-up
        except Exception as error:
            if contender in (OURS, FREE):
                raise
            results.failures.append(f"{contender} did not run for {name}: {type(error).__name__}: {error!s:.200}")
            continue
        steps[contender] = work.step(forward)
        if work.device.type == "cuda" and with_products:
            results.peaks.append((name, contender, peak_extra_bytes(steps[contender], work.device)))
    if with_products:
        steps[PRODUCTS] = work.dense_products()
    seconds = interleave(steps, rounds=rounds, warmup=2 if work.device.type == "cuda" else 0, device=work.device)
    for contender, taken in seconds.items():
        speed_up = Spread.of_ratio(taken, seconds[OURS])
        results.rows.append(Row(name, contender, Spread.of(taken), speed_up, kept.get(contender)))


def _measure_long_batch(device: torch.device, results: Results) -> None:
    small = Work(Shape(is_tdt=True, vocabulary=8, seconds=[1.0]), device)
    small.step(small.ours)()  # loads the kernels
    work = Work(_LONG_BATCH, device)
    name = f"{work.shape.name}, {len(work.shape.seconds)} × {work.shape.seconds[0]:g} s"
    results.peaks.append((name, OURS, peak_extra_bytes(work.step(work.ours), device)))
    logits = work.cells * work.stock.num_classes_with_blank * torch.float32.itemsize
    results.peaks.append((name, "One float32 copy of the logits, by arithmetic", logits))


def _tables(results: Results, seconds: Sequence[float], device: torch.device) -> str:
    parts, dtype = [], "bfloat16" if device.type == "cuda" else "float32"
    if results.rows:
        header = ["Work", "Contender", "Step", "Time over ours", "Kept for backward", "Cells in backward"]
        parts += [
            f"Joint and loss, forward and backward, in {dtype}: width 640, "
            f"dropout 0.2, rows of {', '.join(f'{each:g}' for each in seconds)} s. Stock takes sub-batches of 4. "
            "Weights are untrained unless fitted. Medians, with quartiles.",
            table(header, map(_cells, results.rows)),
        ]
    if results.peaks:
        peaks = [(name, contender, format_peak(size)) for name, contender, size in results.peaks]
        parts.append(table(["Work", "Contender", "Peak extra memory"], peaks))
    return "\n\n".join([*parts, *results.failures])


def _cells(row: Row) -> list[str]:
    share = row.kept.share_of_cells if row.kept else None
    return [
        row.work,
        row.contender,
        row.seconds.format(" ms", scale=1000, digits=1),
        "" if row.contender == OURS else row.speed_up.format("×"),
        format_bytes(row.kept.size) if row.kept else "",
        "" if share is None else f"{share:.0%}",
    ]
