"""Timing contenders in turn, so that a drifting machine treats them all alike."""

import ctypes
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


@dataclass(frozen=True)
class Spread:
    """The quartiles of repeated measurements."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, samples: Sequence[float]) -> "Spread":
        if len(samples) == 1:
            return cls(samples[0], samples[0], samples[0])
        return cls(*statistics.quantiles(samples, n=4, method="inclusive"))

    @classmethod
    def of_ratio(cls, numerators: Sequence[float], denominators: Sequence[float]) -> "Spread":
        """Ratios are taken within each round, which cancels what the two shared."""
        return cls.of([top / bottom for top, bottom in zip(numerators, denominators, strict=True)])

    def format(self, unit: str = "", scale: float = 1.0, digits: int = 2) -> str:
        low, median, high = (f"{value * scale:.{digits}f}" for value in (self.low, self.median, self.high))
        return f"{median}{unit} ({low} to {high})"


def keep_allocator_warm() -> bool:
    """Stop glibc from returning freed memory, as `MALLOC_MMAP_MAX_=0` with a large trim threshold would.

    Page faults are about half of stock's time on a virtual machine; without them stock is the harder baseline.
    """
    try:
        mallopt = ctypes.CDLL(None).mallopt
    except (AttributeError, OSError, TypeError):
        return False
    return bool(mallopt(_M_MMAP_MAX, 0) and mallopt(_M_TRIM_THRESHOLD, -1))


def seconds_of(work: Callable[[], object], device: torch.device | str = "cpu") -> float:
    """Time one call: with CUDA events on a GPU, else with the wall clock."""
    if torch.device(device).type != "cuda":
        started = time.perf_counter()
        work()
        return time.perf_counter() - started
    with torch.cuda.device(device):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize()
        start.record()
        work()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1000


def interleave(
    contenders: Mapping[str, Callable[[], object]], *, rounds: int, warmup: int = 2, device: torch.device | str = "cpu"
) -> dict[str, list[float]]:
    """Seconds that each contender took in each round."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    for round_index in range(warmup + rounds):
        for name, work in contenders.items():
            taken = seconds_of(work, device)
            if round_index >= warmup:
                seconds[name].append(taken)
    return seconds
