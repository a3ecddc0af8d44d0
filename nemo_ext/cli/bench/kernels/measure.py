"""Timing the front end, the normalizer and SpecAugment against their peers."""

import functools
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_ext.cli.bench.kernels.contenders import ASR_RECIPE, AgainstStock, Step, noise_batch, tts_recipe
from nemo_ext.cli.measuring.timing import Spread, interleave

_WARMUP = 2


@dataclass(frozen=True)
class Comparison:
    """`speed_up` is the peer's time over ours."""

    work: str
    peer: str
    peer_seconds: Spread
    our_seconds: Spread
    speed_up: Spread


def compare(
    work: str,
    peer: str,
    steps: tuple[Step, Step],
    batch: tuple[Tensor, Tensor],
    rounds: int,
) -> Comparison:
    # Stock dithers its input in place, so each has a copy.
    calls = [functools.partial(step, batch[0].clone(), batch[1]) for step in steps]
    return _timed(work, peer, calls, rounds, batch[0].device)


def compare_changing_shapes(steps: tuple[Step, Step], audio: Tensor, rounds: int) -> Comparison:
    """A new width at every call, as in training. One shape would hide what a new cuFFT plan or allocation costs."""
    (rows, samples), calls = audio.shape, _WARMUP + rounds
    # From half the width to all of it, in a fixed order that is not sorted.
    widths = [samples - samples // 2 * place // calls for place in random.Random(0).sample(range(calls), calls)]
    batches = [
        (audio.view(-1)[: rows * width].view(rows, width), torch.full((rows,), width, device=audio.device))
        for width in widths
    ]

    def on_the_next_batch(step: Step) -> Callable[[], object]:
        waiting = iter(batches)
        return lambda: step(*next(waiting))

    return _timed("Front end, a new shape each call", "baseline", map(on_the_next_batch, steps), rounds, audio.device)


def _timed(
    work: str, peer: str, calls: Iterable[Callable[[], object]], rounds: int, device: torch.device
) -> Comparison:
    named = dict(zip(("peer", "ours"), calls, strict=True))
    theirs, ours = interleave(named, rounds=rounds, warmup=_WARMUP, device=device).values()
    return Comparison(work, peer, Spread.of(theirs), Spread.of(ours), Spread.of_ratio(theirs, ours))


def compare_with_compiled(matchup: AgainstStock, *, rows: int, rounds: int) -> Comparison:
    pair = matchup.front_end(ASR_RECIPE, False)
    assert pair.compilable is not None
    rivals, batch = (torch.compile(pair.compilable), pair.ours), noise_batch(matchup.device, rows=rows)
    return compare("Front end, full rows, eval", "torch.compile of it", rivals, batch, rounds)


def compare_kernels(matchup: AgainstStock, *, rows: int, rounds: int) -> Iterator[Comparison]:
    device, many = matchup.device, 5 * rounds

    full = noise_batch(device, rows=rows)
    evaluating, training = matchup.front_end(ASR_RECIPE, False), matchup.front_end(ASR_RECIPE, True)
    steps = (evaluating.baseline, evaluating.ours)
    yield compare("Front end, full rows, eval", "baseline", steps, full, rounds)
    yield compare("Front end, full rows, train", "baseline", (training.baseline, training.ours), full, rounds)
    yield compare("Front end, ragged", "baseline", steps, noise_batch(device, rows=rows, shortest=2), rounds)
    yield compare_changing_shapes(steps, full[0], rounds)
    yield compare("Front end, one 5 s utterance", "baseline", steps, noise_batch(device, rows=1, seconds=5), 4 * many)
    for n_fft in (1024, 2048):
        recipe = tts_recipe(n_fft)
        pair, batch = matchup.front_end(recipe, False), noise_batch(device, rows=rows, rate=recipe["sample_rate"])
        yield compare(f"Front end, TTS, n_fft {n_fft}", "baseline", (pair.baseline, pair.ours), batch, rounds)

    features = evaluating.ours(*full)
    normalizer = matchup.normalizer()
    default = matchup.spec_augment(stock_legacy=False, our_legacy=False)
    legacy = matchup.spec_augment(stock_legacy=True, our_legacy=True)
    yield compare("Normalizer", "baseline", (normalizer.baseline, normalizer.ours), features, many)
    yield compare("SpecAugment", "baseline", (default.baseline, default.ours), features, many)
    yield compare("SpecAugment", "its legacy mode", (legacy.baseline, default.ours), features, many)
    yield compare("SpecAugment, legacy mode", "its legacy mode", (legacy.baseline, legacy.ours), features, many)

    def copy(values: Tensor, lengths: Tensor) -> Tensor:
        return values.clone()

    yield compare("Front end, full rows, eval", "a copy of the audio", (copy, evaluating.ours), full, rounds)
    yield compare("Normalizer", "a copy", (copy, normalizer.ours), features, many)
    yield compare("SpecAugment", "a copy", (copy, default.ours), features, many)


def tenfold_cost(matchup: AgainstStock, *, rows: int, rounds: int) -> Spread:
    """How many times longer our front end takes on rows ten times as long."""
    step = matchup.front_end(ASR_RECIPE, False).ours
    calls = {
        str(seconds): functools.partial(step, *noise_batch(matchup.device, rows=rows, seconds=seconds))
        for seconds in (160, 16)
    }
    return Spread.of_ratio(*interleave(calls, rounds=rounds, device=matchup.device).values())
