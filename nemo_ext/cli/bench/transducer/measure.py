"""The fused joint against stock's: time, bytes kept for backward, and peak memory."""

from argparse import Namespace
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from nemo_ext.cli.bench.harness import warm_allocator
from nemo_ext.cli.bench.transducer.work import Shape, Work
from nemo_ext.cli.measuring.memory import compare_peaks, peak_extra_bytes
from nemo_ext.cli.measuring.report import Report, Row
from nemo_ext.cli.measuring.timing import compare

_LONG_BATCH = Shape(is_tdt=True, vocabulary=8192, seconds=[20.0] * 16)
_FITTED_LOSS, _MOST_STEPS = 0.2, 40

_PEAK = (
    "On {rows} × {seconds:g} s ({work}) our peak is {peak_bytes:MiB} MiB. One float32 copy of the logits would take "
    "{logits_bytes:MiB} MiB."
)
# Three contenders run stock's joint: `stock` with a loss that costs nothing, `numba` with NeMo's own loss, and `peer`
# with that of transformers. All ratios are over ours.
COLUMNS = {
    "Work": "{work}",
    "ms": "{seconds:ms}",
    "Speed-up": "{time_ratio[stock]:×}",
    "Over stock's numba loss": "{time_ratio[numba]:×}",
    "Over transformers' loss": "{time_ratio[peer]:×}",
    "Over three dense products": "{time_ratio[products]:×}",
    "Kept, MiB": "{kept_bytes:MiB}",
    "Peak, MiB": "{peak_bytes:MiB}",
    "Peak with the numba loss": "{peak_bytes[numba]:MiB}",
    "Cells in backward": "{share_of_cells:.0%}",
    "Did not run": "{failures}",
}


def measure(args: Namespace, report: Report) -> None:
    on_gpu = args.device.type == "cuda"
    args.rounds = args.rounds or (10 if on_gpu else 1)
    if "peak" not in args.skip:
        report.sentence("peak", _PEAK, _long_batch(args.device))
    warm_allocator(report)
    rows = ", ".join(f"{each:g}" for each in args.seconds)
    report.say(f"{'Bfloat16' if on_gpu else 'Float32'}; rows of {rows} s; rounds: {args.rounds}.")
    report.table("timings", COLUMNS, _timings(args))


def _timings(args: Namespace) -> Iterator[Row]:
    for part, is_tdt, vocabulary in (("rnnt", False, 1024), ("tdt", True, 1024), ("large", True, 8192)):
        if part not in args.skip:
            work, peers = Work(Shape(is_tdt, vocabulary, args.seconds), args.device), {}
            if args.device.type == "cuda":
                peers["numba"] = work.stock_with_its_loss
            if part == "tdt" and "peer" not in args.skip:
                peers["peer"] = work.stock_with_transformers_loss
            yield {"work": work.shape.name} | _compare(work, peers, args.rounds, with_products=True)
    if "trained" not in args.skip:
        for is_tdt in (False, True):
            work = Work(Shape(is_tdt, 1024, args.seconds), args.device)
            name = f"{work.shape.name}, fitted to a loss of {work.fit(_FITTED_LOSS, _MOST_STEPS):.2f}"
            yield {"work": name} | _compare(work, {}, args.rounds, with_products=False)


def _compare(work: Work, peers: dict[str, Callable[[], Tensor]], rounds: int, *, with_products: bool) -> Row:
    """Counting the bytes is also the warm-up. A peer that fails, as by running out of memory, is left out."""
    on_gpu, kept, shares, steps, failures = work.device.type == "cuda", {}, {}, {}, []
    for name, forward in {"ours": work.ours, "stock": work.stock_with_a_free_loss, **peers}.items():
        try:
            kept[name], shares[name] = work.bytes_kept_and_share_of_cells(forward)
            steps[name] = work.step(forward)
        except Exception as error:
            if name not in peers:
                raise
            failures.append(f"{name}: {type(error).__name__}: {' '.join(str(error).split()):.200}")
    row: Row = {"kept_bytes": kept, "share_of_cells": shares["ours"], "failures": "; ".join(failures)}
    if with_products:
        row |= compare_peaks(steps, work.device) if on_gpu else {}
        steps["products"] = work.dense_products()
        steps["products"]()  # Its warm-up, since it has no bytes to count.
    return row | compare(steps, work.device, rounds=rounds, warmup=2 if on_gpu else 0, baseline="ours")


def _long_batch(device: torch.device) -> Row:
    small = Work(Shape(is_tdt=True, vocabulary=8, seconds=[1.0]), device)
    small.step(small.ours)()  # loads the kernels
    work = Work(_LONG_BATCH, device)
    return {
        "work": work.shape.name,
        "rows": len(work.shape.seconds),
        "seconds": work.shape.seconds[0],
        "peak_bytes": peak_extra_bytes(work.step(work.ours), device),
        "logits_bytes": work.cells * work.stock.num_classes_with_blank * torch.float32.itemsize,
    }
