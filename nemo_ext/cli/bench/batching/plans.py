"""Padding and planning cost of batch plans, on synthetic durations."""

import tracemalloc
from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from nemo_ext.cli.measuring.report import Report, Row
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
_PADDING = {
    "Padding on durations like": "{profile}",
    "Padded to the longest": "{to_longest:.1%}",
    "NeMo's default": "{shuffled:.1%}",
    "`LengthBucketing`": "{bucketed:.1%}",
}
_PLANNING = (
    "Planning an epoch of {utterances:,} utterances takes {seconds:.1f} s, and {peak_bytes:MiB} MiB at the peak."
)


def measure(planned: int, report: Report) -> None:
    report.table("padding", _PADDING, [measure_padding(profile) for profile in PROFILES])
    report.sentence("planning", _PLANNING, measure_planning(planned))


def padding_share(durations: Durations, batches: Iterable[Sequence[int]]) -> float:
    rows = [durations[batch] for batch in batches]
    return float(1 - sum(row.sum() for row in rows) / sum(row.max() * len(row) for row in rows))


def measure_padding(profile: str) -> Row:
    """The share of padding under each way of batching, for durations drawn from `PROFILES`."""
    generator = np.random.default_rng(0)
    durations = PROFILES[profile](generator, UTTERANCES)
    return {
        "profile": profile,
        "to_longest": float(1 - durations.mean() / durations.max()),
        "shuffled": padding_share(durations, generator.permutation(UTTERANCES).reshape(-1, BATCH_SIZE)),
        "bucketed": padding_share(durations, BatchPlan(durations, batch_size=BATCH_SIZE).batches(seed=0, epoch=0)),
    }


def measure_planning(utterances: int) -> Row:
    """Building the plan and listing every batch of an epoch. Memory includes the durations."""
    durations = PROFILES["LibriSpeech dev"](np.random.default_rng(0), utterances)

    def plan_an_epoch() -> None:
        for _ in BatchPlan(durations, batch_size=BATCH_SIZE).batches(seed=0, epoch=0):
            pass

    seconds = seconds_of(plan_an_epoch)
    tracemalloc.start()  # Apart from the timing, which it would slow.
    try:
        plan_an_epoch()
        peak_bytes = tracemalloc.get_traced_memory()[1] + durations.nbytes
        return {"utterances": utterances, "seconds": seconds, "peak_bytes": peak_bytes}
    finally:
        tracemalloc.stop()
