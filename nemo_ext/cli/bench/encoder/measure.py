"""The parts of `nemo-ext bench encoder`."""

from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from nemo.collections.asr.modules import ConformerEncoder
from nemo.core.classes.common import typecheck
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from nemo_ext.cli.bench.encoder import models, sortformer
from nemo_ext.cli.bench.encoder.models import Batch, infer, noise_batch, packed_encoder, stock_encoder, train_step
from nemo_ext.cli.bench.harness import warm_allocator
from nemo_ext.cli.measuring.memory import compare_peaks, peak_extra_bytes, summarize_bytes
from nemo_ext.cli.measuring.report import COMPARISON, Report, Row
from nemo_ext.cli.measuring.tally import MATRIX_PRODUCTS, Tally
from nemo_ext.cli.measuring.timing import compare
from nemo_ext.ops.activation_budget import free_bytes

_FEW_LAYERS = 2  # for the parts with large batches
_SCALING_SECONDS = (6.0, 3.2, 9.1, 4.4)
_LOCAL_ATTENTION: dict[str, Any] = {"self_attention_model": "rel_pos_local_attn", "att_context_size": [128, 128]}
_HOST_ROUNDS = 8  # for each of --rounds, since the host's steps are short and noisy

_TIMINGS = {
    "Work": "{work}",
    "Batch": "{batch}",
    **COMPARISON,
    "Ours with `recompute`": "{speed_up[recompute]:×}",
    "Our matrix products alone": "{speed_up[limit]:×}",
    "Stock with `use_pytorch_sdpa`": "{speed_up[sdpa]:×}",
    "Stock with `torch.compile`": "{speed_up[compile]:×}",
}
_SCALING = "Ten times the rows take {time:×} as long to train, and {memory} the peak memory (layers: {layers})."
# Stock may be absent, so the peak has no share.
_LONG = {"Minutes": "{minutes:g}", **COMPARISON, "Peak, MiB": "{peak_bytes:MiB}", "Note": "{note}"}
_COUNTS = {
    "Batch": "{batch}",
    "GFLOP": "{flops:giga}",
    **COMPARISON,
    "GFLOP with `recompute`": "{flops[recompute]:giga}",
    "Kept with `recompute`": "{kept_bytes[recompute]:MiB} ({kept_share[recompute]:#.2g})",
}


def measure(args: Namespace, report: Report) -> None:
    all_layers = models.MODELS[args.model].layers
    args.layers = args.layers or all_layers
    few_layers, model = min(args.layers, _FEW_LAYERS), f"`{args.model}`, {args.layers} of {all_layers} layers"
    time_scaling = _scaling(args, few_layers) if "scaling" in args.parts else None
    time_long_audio = _long_audio(args, few_layers) if "long" in args.parts else None
    warm_allocator(report)
    if args.parts & {"training", "inference"}:
        precision = "bfloat16 autocast" if args.device.type == "cuda" else "float32"
        report.say(f"{model}, {precision}, {args.rounds} rounds.")
        with typecheck.disable_checks():  # for every contender, since they stop `torch.compile`
            report.table("timings", _TIMINGS, _timings(args))
    if time_scaling:
        report.sentence("scaling", _SCALING, time_scaling())
    if time_long_audio:
        report.say(f"`{args.model}`, {few_layers} layers with local attention, inference, {args.rounds} rounds.")
        report.table("long", _LONG, time_long_audio())
    if "sortformer" in args.parts:
        report.sentence("sortformer", sortformer.SENTENCE, sortformer.measure(args.layers, args.rounds, args.device))
    if "counts" in args.parts:
        report.say(f"{model}, counted on a CPU.")
        report.table("counts", _COUNTS, _counts(args.model, args.layers))
    if "h100" in args.parts:
        from nemo_ext.cli.bench.encoder import h100

        report.say(f"Modelled, not measured: {model}, on an H100.")
        report.table("h100", h100.COLUMNS, h100.every_batch(args.model, args.layers, _HOST_ROUNDS * args.rounds))


def _timings(args: Namespace) -> Iterator[Row]:
    which, on_gpu = (args.model, args.layers, args.device), args.device.type == "cuda"
    encoders = {"stock": stock_encoder(*which), "ours": packed_encoder(*which)}
    if "sdpa" in args.parts:
        encoders["sdpa"] = stock_encoder(*which, use_pytorch_sdpa=True)
    if "compile" in args.parts:
        encoders["compile"] = torch.compile(encoders["stock"], dynamic=on_gpu)
    works = {work: step for work, step in (("training", train_step), ("inference", infer)) if work in args.parts}
    for work, step in works.items():
        for name, seconds in (models.GPU_SECONDS if on_gpu else models.SECONDS).items():
            batch = noise_batch(seconds, args.device)
            steps: dict[str, Callable[[], object]] = {by: partial(step, each, batch) for by, each in encoders.items()}
            if work == "training" and "recompute" in args.parts:
                steps["recompute"] = partial(step, packed_encoder(*which, recompute=True), batch)
            if work == "training" and "limit" in args.parts:
                steps["limit"] = matrix_products_of(steps["ours"])
            yield {"work": work, "batch": name} | compare(steps, args.device, rounds=args.rounds, warmup=1)


def matrix_products_of(step: Callable[[], object]) -> Callable[[], None]:
    """Work that repeats the step's matrix products and nothing else, which no fusion of the rest could beat."""
    step()  # A first call has other products too, as it checks the module and its kernels.
    with _MatrixProducts() as products:
        step()
    return products.repeat


class _MatrixProducts(TorchDispatchMode):
    """Records matrix products so as to repeat them, with one set of operands for each shape."""

    def __init__(self) -> None:
        super().__init__()
        self._calls: dict[str, Callable[[], object]] = {}
        self._repeats: Counter[str] = Counter()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in MATRIX_PRODUCTS:
            shapes = f"{func} {[(each.shape, each.stride()) for each in args]}"
            self._repeats[shapes] += 1
            if shapes not in self._calls:
                operands, options = tree_map_only(Tensor, lambda each: each.detach().clone(), (args, kwargs or {}))
                self._calls[shapes] = partial(func, *operands, **options)
        return func(*args, **(kwargs or {}))

    def repeat(self) -> None:
        for shapes in self._repeats.elements():
            self._calls[shapes]()


def _scaling(args: Namespace, layers: int) -> Callable[[], Row]:
    """Measures the peaks now, and returns a function that adds the times."""
    encoder = packed_encoder(args.model, layers, args.device)
    batches = {"one": _SCALING_SECONDS, "ten": 10 * _SCALING_SECONDS}
    steps = {name: partial(train_step, encoder, noise_batch(rows, args.device)) for name, rows in batches.items()}
    steps["one"]()  # loads the kernels
    one, ten = (peak_extra_bytes(step, args.device) for step in steps.values())
    memory = f"{ten / one:.1f}×" if one and ten else "an unknown multiple of"
    row = {"layers": layers, "memory": memory, "peak_bytes": {"one": one, "ten": ten}}
    timed = partial(compare, steps, args.device, rounds=args.rounds, warmup=1, baseline="one")
    return lambda: row | {"time": timed()["time_ratio"]["ten"]}


def _long_audio(args: Namespace, layers: int) -> Callable[[], Iterator[Row]]:
    """A tenth of a recording, and then all of it. Measures the peaks now, and returns a function that adds times."""
    which, cases = (args.model, layers, args.device), []
    encoders = {"stock": stock_encoder(*which, **_LOCAL_ATTENTION), "ours": packed_encoder(*which, **_LOCAL_ATTENTION)}
    infer(encoders["ours"], noise_batch([1.0], args.device))  # loads the kernels
    for minutes in (args.minutes / 10, args.minutes):
        batch = noise_batch([60 * minutes], args.device)
        steps = {name: partial(infer, encoder, batch) for name, encoder in encoders.items()}
        peaks = compare_peaks(steps, args.device)
        note = None if "stock" in steps else "stock might not fit in memory"
        cases.append(({"minutes": minutes, "note": note} | peaks, steps))
        # Twice the tenfold peak, since stock's masks grow with the square of the length and a warm heap fragments.
        if 20 * (peaks["peak_bytes"].get("stock") or 0) > free_bytes(args.device):
            del encoders["stock"]
    return lambda: (row | compare(steps, args.device, rounds=args.rounds, warmup=1) for row, steps in cases)


def _counts(model: str, layers: int) -> Iterator[Row]:
    which = (model, layers, torch.device("cpu"))
    encoders = {"stock": stock_encoder(*which), "ours": packed_encoder(*which)}
    encoders["recompute"] = packed_encoder(*which, recompute=True)
    for name, seconds in models.SECONDS.items():
        batch, flops, kept = noise_batch(seconds, torch.device("cpu")), {}, {}
        for contender, encoder in encoders.items():
            flops[contender], kept[contender] = flops_and_bytes_kept(encoder, batch)
        yield {"batch": name, "flops": flops} | summarize_bytes("kept", kept)


def flops_and_bytes_kept(encoder: ConformerEncoder, batch: Batch) -> tuple[int, int]:
    """Of a training step. The FLOPs are torch's, without those of the numba kernels."""
    # The first call compares the module with stock's.
    models.forward(encoder, Batch(batch.features[..., :32], batch.lengths.clamp(max=32)))
    with Tally() as tally:
        encoded = models.forward(encoder.train(), batch)
        kept = tally.bytes_alive()
        models.backward(encoder, encoded)
    return tally.totals().flops, kept
