"""Timing contenders in turn, so that a drifting machine treats them all alike."""

import ctypes
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

from nemo_ext.ops.devices import now

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Spread:
    """The quartiles of repeated measurements. A single measurement has only a median."""

    low: float | None
    median: float
    high: float | None

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Spread":
        if len(samples) == 1:
            return cls(None, samples[0], None)
        return cls(*statistics.quantiles(samples, n=4, method="inclusive"))

    @classmethod
    def of_ratio(cls, numerators: Sequence[float], denominators: Sequence[float]) -> "Spread":
        """Ratios are taken within each round, which cancels the machine's drift between rounds."""
        return cls.of([top / bottom for top, bottom in zip(numerators, denominators, strict=True)])


def keep_allocator_warm() -> bool:
    """Stop glibc from returning freed memory, as `MALLOC_MMAP_MAX_=0` with a large trim threshold would.

    Page faults are about half of stock's time on a virtual machine, which would flatter us. Measure peaks before
    calling this: from then on the heap fragments, which raises stock's peak more than ours.
    """
    return _mallopt(_M_MMAP_MAX, 0) and _mallopt(_M_TRIM_THRESHOLD, -1)


def _mallopt(option: int, value: int) -> bool:
    try:
        return bool(ctypes.CDLL(None).mallopt(option, value))
    except (AttributeError, OSError, TypeError):  # not glibc
        return False


@contextmanager
def one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def seconds_of(work: Callable[[], object], device: torch.device | str = "cpu") -> float:
    """The wall-clock time of one call, until a GPU has finished it on every stream."""
    started = now(device := torch.device(device))
    work()
    return now(device) - started


def take_turns(
    contenders: Mapping[str, Callable[[], _Result]], *, rounds: int, warmup: int = 0, back_and_forth: bool = False
) -> dict[str, list[_Result]]:
    """What each contender returned in each round after the warm-up. `back_and_forth` reverses every other round."""
    results: dict[str, list[_Result]] = {name: [] for name in contenders}
    for index in range(warmup + rounds):
        for name in reversed(results) if back_and_forth and index % 2 else results:
            results[name].append(contenders[name]())
    return {name: own[warmup:] for name, own in results.items()}


def summarize(seconds: Mapping[str, Sequence[float]], baseline: str = "stock") -> dict[str, Any]:
    """Each contender's `seconds`, its `speed_up` over the baseline, and the inverse of that, its `time_ratio`."""
    others = {name: own for name, own in seconds.items() if name != baseline and baseline in seconds}
    return {
        "seconds": {name: Spread.of(own) for name, own in seconds.items()},
        "speed_up": {name: Spread.of_ratio(seconds[baseline], own) for name, own in others.items()},
        "time_ratio": {name: Spread.of_ratio(own, seconds[baseline]) for name, own in others.items()},
    }


def compare(
    contenders: Mapping[str, Callable[[], object]],
    device: torch.device,
    *,
    rounds: int,
    warmup: int,
    baseline: str = "stock",
) -> dict[str, Any]:
    """Time one call of each contender in each round, and summarize the times."""
    timed = {name: functools.partial(seconds_of, work, device) for name, work in contenders.items()}
    return summarize(take_turns(timed, rounds=rounds, warmup=warmup), baseline)
