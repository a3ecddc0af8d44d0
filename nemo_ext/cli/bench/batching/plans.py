"""Padding and planning cost of batch plans, on synthetic durations."""

import tracemalloc
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from nemo_ext.cli.measuring.report import table
from nemo_ext.cli.measuring.timing import seconds_of
from nemo_ext.training.bucketing.batch_plan import BatchPlan

Durations = NDArray[np.float64]
UTTERANCES, BATCH_SIZE = 20_000, 32


def _librispeech_train(generator: np.random.Generator, count: int) -> Durations:
    long = generator.normal(14.4, 1.4, count).clip(10, 17.2)
    return np.where(generator.random(count) < 0.75, long, generator.uniform(1.5, 11, count))


PROFILES: dict[str, Callable[[np.random.Generator, int], Durations]] = {
    "LibriSpeech train": _librispeech_train,
    "LibriSpeech dev": lambda generator, count: generator.lognormal(np.log(6), 0.62, count).clip(1.4, 33),
    "Common Voice": lambda generator, count: generator.lognormal(np.log(5), 0.36, count).clip(1, 15),
}


@dataclass(frozen=True)
class Padding:
    """Shares of the frames that are padding."""

    profile: str
    to_longest: float
    shuffled: float
    bucketed: float


@dataclass(frozen=True)
class PlanningCost:
    utterances: int
    seconds: float
    peak_bytes: int


def padding_share(durations: Durations, batches: Iterable[Sequence[int]]) -> float:
    rows = [durations[batch] for batch in batches]
    return float(1 - sum(row.sum() for row in rows) / sum(row.max() * len(row) for row in rows))


def measure_padding(profile: str) -> Padding:
    generator = np.random.default_rng(0)
    durations = PROFILES[profile](generator, UTTERANCES)
    return Padding(
        profile,
        to_longest=float(1 - durations.mean() / durations.max()),
        shuffled=padding_share(durations, generator.permutation(UTTERANCES).reshape(-1, BATCH_SIZE)),
        bucketed=padding_share(durations, BatchPlan(durations, batch_size=BATCH_SIZE).batches(seed=0, epoch=0)),
    )


def measure_planning(utterances: int) -> PlanningCost:
    """Building the plan and listing every batch of an epoch. Memory includes the durations."""
    durations = PROFILES["LibriSpeech dev"](np.random.default_rng(0), utterances)

    def plan_an_epoch() -> None:
        for _ in BatchPlan(durations, batch_size=BATCH_SIZE).batches(seed=0, epoch=0):
            pass

    seconds = seconds_of(plan_an_epoch)
    tracemalloc.start()  # Apart from the timing, which it would slow.
    try:
        plan_an_epoch()
        return PlanningCost(utterances, seconds, tracemalloc.get_traced_memory()[1] + durations.nbytes)
    finally:
        tracemalloc.stop()


def describe(paddings: Sequence[Padding], cost: PlanningCost) -> str:
    rows = [[row.profile, *(f"{x:.1%}" for x in (row.to_longest, row.shuffled, row.bucketed))] for row in paddings]
    return (
        f"Padding share, {UTTERANCES:,} utterances in batches of {BATCH_SIZE}:\n\n"
        + table(["Durations like", "Padded to the longest", "NeMo's default", "LengthBucketing"], rows)
        + f"\n\nPlanning an epoch of {cost.utterances:,} utterances: {cost.seconds:.1f} s, "
        + f"{cost.peak_bytes / 2**20:.0f} MiB at the peak."
    )
