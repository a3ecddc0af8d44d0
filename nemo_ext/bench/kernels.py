"""Timing the front end, the normalizer and SpecAugment against their peers."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from nemo_ext.bench.contenders import ASR_RECIPE, AgainstStock, Step, noise_batch, tts_recipe
from nemo_ext.measuring.timing import Spread, interleave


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
    calls = {name: functools.partial(step, batch[0].clone(), batch[1]) for name, step in zip("ab", steps, strict=True)}
    theirs, ours = interleave(calls, rounds=rounds, device=batch[0].device).values()
    return Comparison(work, peer, Spread.of(theirs), Spread.of(ours), Spread.of_ratio(theirs, ours))


def compare_kernels(matchup: AgainstStock, *, rows: int, rounds: int, compiled: bool) -> Iterator[Comparison]:
    device, many = matchup.device, 5 * rounds

    full = noise_batch(device, rows=rows)
    evaluating, training = matchup.front_end(ASR_RECIPE, False), matchup.front_end(ASR_RECIPE, True)
    steps = (evaluating.baseline, evaluating.ours)
    yield compare("Front end, full rows, eval", "baseline", steps, full, rounds)
    yield compare("Front end, full rows, train", "baseline", (training.baseline, training.ours), full, rounds)
    yield compare("Front end, ragged", "baseline", steps, noise_batch(device, rows=rows, shortest=2), rounds)
    if compiled:
        assert evaluating.compilable is not None
        rivals = (torch.compile(evaluating.compilable), evaluating.ours)
        yield compare("Front end, full rows, eval", "torch.compile of it", rivals, full, rounds)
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
