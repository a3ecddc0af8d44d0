"""How much of the wait for a batch `Prefetcher` hides, on synthetic batches. Needs only torch."""

import itertools
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from nemo_ext.cli.measuring.report import table
from nemo_ext.cli.measuring.timing import Spread
from nemo_ext.ops.devices import now
from nemo_ext.training.prefetch.prefetcher import Prefetcher
from nemo_ext.training.prefetch.transfer import map_tensors

WORKERS = 2
WARM_UP_BATCHES = 4
_HEAVY = "Costs a step"
_HEAVY_BYTES = 8 * 2**20
_LIGHT_STEP_SECONDS = 0.02
_CALIBRATIONS = 4

Step = Callable[[Any], object]


@dataclass(frozen=True)
class Timing:
    """Seconds a batch in each round: of the step alone, and of the step fed in each way."""

    case: str
    step: list[float]
    baseline: list[float]
    prefetched: list[float]

    @classmethod
    def of(
        cls, case: str, loader: DataLoader, ready: list[Any], step: Step, device: torch.device, rounds: int
    ) -> "Timing":
        """`ready` stands in for the loader when the step is timed alone."""
        feeds = (ready, Copied(loader, device), Prefetcher(loader, device))
        seconds = [[seconds_a_batch(feed, step, device) for feed in feeds] for _ in range(rounds)]
        alone, baseline, prefetched = map(list, zip(*seconds, strict=True))
        return cls(case, alone, baseline, prefetched)

    def hidden(self) -> Spread:
        """The share of the baseline's wait that is gone."""
        saved = [slow - fast for slow, fast in zip(self.baseline, self.prefetched, strict=True)]
        return Spread.of_ratio(saved, [slow - step for slow, step in zip(self.baseline, self.step, strict=True)])

    def ratio(self) -> Spread:
        return Spread.of_ratio(self.prefetched, self.baseline)


class _Batches(Dataset[dict[str, Any]]):
    """Free to make, so that all the cost is in getting them to the step.

    For a GPU the payload is a tensor in shared memory, which must be copied to the device. For a CPU it is bytes,
    which must come through the worker's pipe, as lhotse's cuts do.
    """

    def __init__(self, count: int, payload_bytes: int, device: torch.device) -> None:
        self._count = count
        on_gpu = device.type == "cuda"
        self._payload = torch.ones(payload_bytes, dtype=torch.uint8).share_memory_() if on_gpu else b"1" * payload_bytes

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> dict[str, Any]:
        return {"index": index, "payload": self._payload}


def measure(device: torch.device, *, rounds: int, batches: int) -> list[Timing]:
    """A step that computes on a CPU uses one thread, and competes for cores with the hand-over."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        kinds: dict[str, Callable[[float], Step]] = {"computing": _computing_steps(device)}
        if device.type == "cpu":
            kinds = {"waiting": _waiting_step, **kinds}
        timings = []
        for kind, make_step in kinds.items():
            heavy, light = (_loader(batches, size, device) for size in (_HEAVY_BYTES, 1))
            step = _step_as_long_as_the_wait(heavy, make_step, device)
            timings.append(Timing.of(f"{_HEAVY}; {kind} step", heavy, [None] * len(heavy), step, device, rounds))
            step = make_step(_LIGHT_STEP_SECONDS)
            timings.append(Timing.of(f"Costs nothing; {kind} step", light, [None] * len(light), step, device, rounds))
        return timings
    finally:
        torch.set_num_threads(threads)


def seconds_a_batch(feed: Iterable[Any], step: Step, device: torch.device) -> float:
    """In the steady state: the clock starts once the workers are running."""
    batches = iter(feed)
    for batch in itertools.islice(batches, WARM_UP_BATCHES):
        step(batch)
    started, count = now(device), 0
    for batch in batches:
        step(batch)
        count += 1
    return (now(device) - started) / count


def describe(timings: Sequence[Timing]) -> str:
    rows = [
        [
            timing.case,
            *(f"{statistics.median(each) * 1000:.1f} ms" for each in (timing.step, timing.baseline, timing.prefetched)),
            timing.ratio().format(digits=3),
            timing.hidden().format("%", 100, 0) if timing.case.startswith(_HEAVY) else "",
        ]
        for timing in timings
    ]
    return table(["Hand-over", "Step alone", "DataLoader", "Prefetcher", "Time ratio (quartiles)", "Wait hidden"], rows)


class Copied:
    """The baseline: the training thread takes each batch and copies it."""

    def __init__(self, loader: DataLoader, device: torch.device) -> None:
        self._loader, self._device = loader, device

    def __iter__(self) -> Any:
        for batch in self._loader:
            yield map_tensors(batch, lambda tensor: tensor.to(self._device, non_blocking=True))


def _loader(batches: int, payload_bytes: int, device: torch.device) -> DataLoader:
    dataset = _Batches(WARM_UP_BATCHES + batches, payload_bytes, device)
    pinned = device.type == "cuda"
    return DataLoader(
        dataset, batch_size=None, collate_fn=dict, num_workers=WORKERS, persistent_workers=True, pin_memory=pinned
    )


def _step_as_long_as_the_wait(loader: DataLoader, make_step: Callable[[float], Step], device: torch.device) -> Step:
    """The wait depends on the step, during which the workers get ahead, so the two are brought together in turns."""
    seconds = seconds_a_batch(Copied(loader, device), lambda _: None, device)
    for _ in range(_CALIBRATIONS):
        step = make_step(seconds)
        alone, fed = (seconds_a_batch(feed, step, device) for feed in ([None] * len(loader), Copied(loader, device)))
        seconds *= (fed / 2) / alone
    return make_step(seconds)


def _waiting_step(seconds: float) -> Step:
    """As a host thread waits for an accelerator."""
    return lambda _: time.sleep(seconds)


def _computing_steps(device: torch.device) -> Callable[[float], Step]:
    """Makes steps of matrix products that take about the seconds asked for."""
    size = 1024 if device.type == "cuda" else 256
    matrix, product = torch.randn(size, size, device=device), torch.empty(size, size, device=device)

    def multiply(times: int) -> None:
        for _ in range(times):
            torch.mm(matrix, matrix, out=product)

    each = statistics.median(seconds_a_batch([10] * 20, multiply, device) for _ in range(5)) / 10
    return lambda seconds: lambda _: multiply(max(1, round(seconds / each)))
