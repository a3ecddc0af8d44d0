"""The parts of `nemo-ext bench kernels`. Where NeMo is missing, our torch path stands in for stock."""

import os
import random
import subprocess
import sys
import tempfile
from argparse import Namespace
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from nemo_ext.cli.bench.harness import warm_allocator
from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, AgainstStock, Pair, contenders, noise_batch, tts_recipe
from nemo_ext.cli.measuring.memory import compare_peaks
from nemo_ext.cli.measuring.report import COMPARISON, Report, Row
from nemo_ext.cli.measuring.tally import count_on_meta
from nemo_ext.cli.measuring.timing import compare, seconds_of
from nemo_ext.ops.backend import NATIVE_BACKENDS

_WARMUP = 2
# The demo's encoder, and that of NeMo's Conformer-CTC Small.
_ENCODERS: tuple[dict[str, int], ...] = (
    {},
    {"n_layers": 16, "d_model": 176, "subsampling_conv_channels": -1, "conv_kernel_size": 31},
)
_TOKENS, _LETTERS = 150, 27
# Options of our SpecAugment that stock lacks. Stock draws its default masks.
_MASK_MODES: dict[str, dict[str, Any]] = {
    "SpecAugment": {},
    "with balanced sampling": {"sampling": "balanced"},
    "with rate, probability and warp": {"time_mask_rate": 0.04, "probability": 0.8, "time_warp": 40},
}

_TIMINGS = {"Work": "{work}", "Peer, if not the baseline": "{peer}", **COMPARISON}
_SCALING = "Ten times the audio takes {time_ratio[long]:×} as long."
_MEMORY = "The front end's peak memory, with its output, is {peak_bytes:MiB} MiB."
_FIRST_CALL = "The first call takes {cold:.1f} s with a cold kernel cache, and {warm:.1f} s with a warm one."
_COUNTS = {
    "Counted for a GPU, 32 × 16 s": "{work}",
    "Launches": "{stock.launches} → {ours.launches}",
    "Written, MiB": "{stock.bytes_written:MiB} → {ours.bytes_written:MiB}",
    "Host syncs": "{stock.host_syncs} → {ours.host_syncs}",
}


def measure(args: Namespace, report: Report) -> None:
    # The backend is named, so that a failing kernel raises instead of falling back.
    matchup = contenders(args.device, NATIVE_BACKENDS[args.device.type])
    front_end, batch_of = matchup.front_end(ASR_RECIPE, False), partial(noise_batch, args.device, rows=args.rows)
    report.say(f"Baseline: {matchup.name}. Batch: {args.rows} × 16 s, 80 mels.")
    if "memory" in args.parts:
        calls = _calls(front_end, batch_of())
        calls["ours"]()  # loads the kernels
        report.sentence("memory", _MEMORY, compare_peaks(calls, args.device))
    warm_allocator(report)
    report.table("timings", _TIMINGS, _timings(matchup, args))
    if "scaling" in args.parts:
        calls = {"long": partial(front_end.ours, *batch_of(seconds=160)), "short": partial(front_end.ours, *batch_of())}
        timings = compare(calls, args.device, rounds=args.rounds, warmup=_WARMUP, baseline="short")
        report.sentence("scaling", _SCALING, timings)
    if "first-call" in args.parts:
        report.sentence("first_call", _FIRST_CALL, _first_call_seconds(args.device))
    if "launches" in args.parts:
        report.table("counts", _COUNTS, list(count_steps()))


def _timings(matchup: AgainstStock, args: Namespace) -> Iterator[Row]:
    def timed(work: str, calls: dict[str, Any], peer: str | None = None, rounds: int = args.rounds) -> Row:
        return {"work": work, "peer": peer} | compare(calls, args.device, rounds=rounds, warmup=_WARMUP)

    batch_of, many = partial(noise_batch, args.device, rows=args.rows), 5 * args.rounds
    front_end, full = matchup.front_end(ASR_RECIPE, False), batch_of()
    if "kernels" in args.parts:
        yield timed("Front end", _calls(front_end, full))
        yield timed("Front end, training", _calls(matchup.front_end(ASR_RECIPE, True), full))
        yield timed("Front end, ragged", _calls(front_end, batch_of(shortest=2)))
        yield timed("Front end, new shapes", _calls_on_new_shapes(front_end, full[0], _WARMUP + args.rounds))
        yield timed("Front end, 1 × 5 s", _calls(front_end, batch_of(rows=1, seconds=5)), rounds=4 * many)
        for recipe in (tts_recipe(1024), tts_recipe(2048)):
            calls = _calls(matchup.front_end(recipe, False), batch_of(rate=recipe["sample_rate"]))
            yield timed(f"TTS, n_fft {recipe['n_fft']}", calls)

        features, normalizer = front_end.ours(*full), matchup.normalizer()
        default = matchup.spec_augment(stock_legacy=False, our_legacy=False)
        legacy = matchup.spec_augment(stock_legacy=True, our_legacy=True)
        yield timed("Normalizer", _calls(normalizer, features), rounds=many)
        yield timed("SpecAugment", _calls(default, features), rounds=many)
        yield timed("SpecAugment", _calls(Pair(legacy.baseline, default.ours), features), "legacy mode", many)
        yield timed("SpecAugment, legacy mode", _calls(legacy, features), "legacy mode", many)
        yield timed("Front end", _calls(Pair(_copy, front_end.ours), full), "a copy")
        yield timed("Normalizer", _calls(Pair(_copy, normalizer.ours), features), "a copy", many)
        yield timed("SpecAugment", _calls(Pair(_copy, default.ours), features), "a copy", many)
    if "compile" in args.parts:
        assert front_end.compilable is not None
        compiled = Pair(torch.compile(front_end.compilable), front_end.ours)
        yield timed("Front end", _calls(compiled, full), "`torch.compile`")
    if "step" in args.parts:
        rows = args.rows if args.device.type == "cuda" else min(args.rows, 4)
        yield from (timed(*_training_steps(sizes, *batch_of(rows=rows))) for sizes in _ENCODERS)


def _calls(pair: Pair, batch: tuple[Tensor, Tensor]) -> dict[str, partial[Any]]:
    """Stock dithers its input in place, so each gets a copy."""
    values, lengths = batch
    return {
        "stock": partial(pair.baseline, values.clone(), lengths),
        "ours": partial(pair.ours, values.clone(), lengths),
    }


def _calls_on_new_shapes(pair: Pair, audio: Tensor, calls: int) -> dict[str, Callable[[], object]]:
    """A new width at every call, as in training. One shape would hide what a new cuFFT plan or allocation costs."""
    rows, samples = audio.shape
    # From half the width to all of it, in a fixed order that is not sorted.
    widths = [samples - samples // 2 * place // calls for place in random.Random(0).sample(range(calls), calls)]
    batches = [
        (audio.view(-1)[: rows * width].view(rows, width), torch.full((rows,), width, device=audio.device))
        for width in widths
    ]
    for_stock, for_us = iter(batches), iter(batches)
    return {"stock": lambda: pair.baseline(*next(for_stock)), "ours": lambda: pair.ours(*next(for_us))}


def _copy(values: Tensor, lengths: Tensor) -> Tensor:
    return values.clone()


def _training_steps(encoder: dict[str, int], audio: Tensor, lengths: Tensor) -> tuple[str, dict[str, Any]]:
    """A whole training step, since a kernel's ratio is not a job's."""
    from nemo_ext.cli.bench.small_conformer import stock_model, training_step
    from nemo_ext.switch.accelerate import accelerate

    stock, ours = (stock_model(encoder).to(audio.device).train() for _ in range(2))
    tokens = (torch.arange(_TOKENS, device=audio.device) % _LETTERS).expand(len(audio), -1)
    calls = {
        name: partial(
            training_step(model, lr=1e-4), (audio.clone(), lengths, tokens, torch.full_like(lengths, _TOKENS))
        )
        for name, model in (("stock", stock), ("ours", accelerate(ours)))
    }
    return f"Training step, {stock.num_weights / 1e6:.1f} M Conformer, {len(audio)} × 16 s", calls


def _first_call_seconds(device: torch.device) -> dict[str, float]:
    """In a new process, with the kernel caches cold and then warm."""
    command = [sys.executable, "-c", f"from {__name__} import print_first_call; print_first_call('{device}')"]
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"NUMBA_CACHE_DIR": cache, "TRITON_CACHE_DIR": cache}
        return {
            state: float(subprocess.run(command, env=environment, capture_output=True, check=True).stdout.split()[-1])
            for state in ("cold", "warm")
        }


def print_first_call(device: str) -> None:
    """The seconds of the first front end and SpecAugment calls together. Importing NeMo is not counted."""
    matchup, batch = contenders(torch.device(device), "auto"), noise_batch(torch.device(device), rows=4)
    front_end, masks = matchup.front_end(ASR_RECIPE, True), matchup.spec_augment(stock_legacy=False, our_legacy=False)
    print(seconds_of(lambda: masks.ours(*front_end.ours(*batch)), device))


def count_steps() -> Iterator[Row]:
    """What the baseline and the Triton backend ask of a GPU in a training step."""
    meta = torch.device("meta")
    matchup, audio = contenders(meta, "triton"), noise_batch(meta)
    front_end = matchup.front_end(ASR_RECIPE, True)
    features = front_end.ours(*audio)
    works = {"Front end": _calls(front_end, audio), "Normalizer": _calls(matchup.normalizer(), features)}
    for work, options in _MASK_MODES.items():
        works[work] = _calls(matchup.spec_augment(stock_legacy=False, our_legacy=False, **options), features)
    for work, calls in works.items():
        yield {"work": work} | {name: count_on_meta(call) for name, call in calls.items()}
