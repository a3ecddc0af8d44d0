"""Timing the front end, the normalizer and SpecAugment against their peers."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_ext.bench.contenders import ASR_RECIPE, AgainstStock, Step, noise_batch, tts_recipe
from nemo_ext.bench.timing import Spread, interleave


@dataclass(frozen=True)
class Comparison:
    """`speed_up` is the peer's time over ours. `target` is its floor on this kind of device, if it has one."""

    work: str
    peer: str
    peer_seconds: Spread
    our_seconds: Spread
    speed_up: Spread
    target: float | None


def compare(
    work: str,
    peer: str,
    steps: tuple[Step, Step],
    batch: tuple[Tensor, Tensor],
    rounds: int,
    target: float | None = None,
) -> Comparison:
    # Stock dithers its input in place, so each has a copy.
    calls = {name: functools.partial(step, batch[0].clone(), batch[1]) for name, step in zip("ab", steps, strict=True)}
    theirs, ours = interleave(calls, rounds=rounds, device=batch[0].device).values()
    return Comparison(work, peer, Spread.of(theirs), Spread.of(ours), Spread.of_ratio(theirs, ours), target)


def compare_kernels(sides: AgainstStock, *, rows: int, rounds: int, compiled: bool) -> Iterator[Comparison]:
    device, many = sides.device, 5 * rounds

    def target(cpu: float | None = None, cuda: float | None = None) -> float | None:
        return None if type(sides) is not AgainstStock or rows != 32 else cuda if device.type == "cuda" else cpu

    full = noise_batch(device, rows=rows)
    evaluating, training = sides.front_end(ASR_RECIPE, False), sides.front_end(ASR_RECIPE, True)
    steps = (evaluating.baseline, evaluating.ours)
    yield compare("Front end, full rows, eval", "baseline", steps, full, rounds, target(8, 5))
    yield compare(
        "Front end, full rows, train", "baseline", (training.baseline, training.ours), full, rounds, target(8, 5)
    )
    yield compare(
        "Front end, ragged", "baseline", steps, noise_batch(device, rows=rows, shortest=2), rounds, target(10, 5)
    )
    if compiled:
        assert evaluating.compilable is not None
        rivals = (torch.compile(evaluating.compilable), evaluating.ours)
        yield compare("Front end, full rows, eval", "torch.compile of it", rivals, full, rounds, target(4, 2))
    yield compare(
        "Front end, one 5 s utterance", "baseline", steps, noise_batch(device, rows=1, seconds=5), 4 * many, target(5)
    )
    for n_fft in (1024, 2048):
        recipe = tts_recipe(n_fft)
        pair, batch = sides.front_end(recipe, False), noise_batch(device, rows=rows, rate=recipe["sample_rate"])
        yield compare(
            f"Front end, TTS, n_fft {n_fft}", "baseline", (pair.baseline, pair.ours), batch, rounds, target(5)
        )

    features = evaluating.ours(*full)
    normalizer = sides.normalizer()
    default = sides.spec_augment(stock_legacy=False, our_legacy=False)
    legacy = sides.spec_augment(stock_legacy=True, our_legacy=True)
    yield compare("Normalizer", "baseline", (normalizer.baseline, normalizer.ours), features, many, target(6, 4))
    yield compare("SpecAugment", "baseline", (default.baseline, default.ours), features, many, target(6, 3))
    yield compare("SpecAugment", "its legacy mode", (legacy.baseline, default.ours), features, many, target(cuda=20))
    yield compare(
        "SpecAugment, legacy mode", "its legacy mode", (legacy.baseline, legacy.ours), features, many, target(3)
    )

    def copy(values: Tensor, lengths: Tensor) -> Tensor:
        return values.clone()

    yield compare("Front end, full rows, eval", "a copy of the audio", (copy, evaluating.ours), full, rounds)
    yield compare("Normalizer", "a copy", (copy, normalizer.ours), features, many)
    yield compare("SpecAugment", "a copy", (copy, default.ours), features, many)


def tenfold_cost(sides: AgainstStock, *, rows: int, rounds: int) -> Spread:
    """How many times longer our front end takes on rows ten times as long."""
    step = sides.front_end(ASR_RECIPE, False).ours
    calls = {
        str(seconds): functools.partial(step, *noise_batch(sides.device, rows=rows, seconds=seconds))
        for seconds in (160, 16)
    }
    return Spread.of_ratio(*interleave(calls, rounds=rounds, device=sides.device).values())
