"""How much of the wait for a batch `Prefetcher` hides. The synthetic cases need only torch."""

import itertools
import statistics
import tempfile
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset

from nemo_ext.cli.bench.harness import is_installed, warm_allocator
from nemo_ext.cli.measuring.report import Report, Row
from nemo_ext.cli.measuring.timing import Spread, one_thread, summarize, take_turns
from nemo_ext.ops.devices import now
from nemo_ext.quiet_nemo import import_nemo_quietly
from nemo_ext.training.prefetch.prefetcher import Prefetcher
from nemo_ext.training.prefetch.transfer import map_tensors

_WORKERS, _WARM_UP_BATCHES, _BATCH_SIZE = 2, 4, 8
_HEAVY_BYTES = 8 * 2**20
_LIGHT_STEP_SECONDS = 0.02
_CALIBRATIONS = 4
_COLUMNS = {
    "Hand-over": "{hand_over}",
    "Step": "{step}",
    "Step alone, ms": "{seconds[alone].median:ms}",
    "With the loader, ms": "{seconds:ms}",
    "Time ratio": "{time_ratio[ours]:.2f}",
    "Wait hidden": "{hidden:.0%}",
}

Step = Callable[[Any], object]


def measure(args: Namespace, report: Report) -> None:
    if not is_installed("nemo"):
        report.say("NeMo is not installed, so its loader is left out.")
    warm_allocator(report)
    report.table("timings", _COLUMNS, _cases(args))


def _cases(args: Namespace) -> Iterator[Row]:
    with one_thread():  # A step that computes on a CPU competes for cores with the hand-over.
        kinds = {"waiting": _waiting_step} if args.device.type == "cpu" else {}
        for kind, make_step in {**kinds, "computing": _computing_steps(args.device)}.items():
            heavy, light = (_loader(args.batches, size, args.device) for size in (_HEAVY_BYTES, 1))
            seconds = _time_feeds(heavy, _step_as_long_as_the_wait(heavy, make_step, args.device), args)
            yield {"hand_over": "Costs a step", "step": kind, "hidden": _share_hidden(**seconds)} | summarize(seconds)
            seconds = _time_feeds(light, make_step(_LIGHT_STEP_SECONDS), args)
            yield {"hand_over": "Costs nothing", "step": kind} | summarize(seconds)
    if is_installed("nemo") and not args.synthetic_only:
        yield {"hand_over": "NeMo's loader", "step": "small Conformer"} | summarize(_time_nemos_loader(args))


def _time_feeds(
    loader: DataLoader, step: Step, args: Namespace, ready: list[Any] | None = None
) -> dict[str, list[float]]:
    """Seconds a batch in each round. `ready` stands in for the loader when the step is timed alone."""
    feeds: dict[str, Iterable[Any]] = {
        "alone": ready or [None] * len(loader),
        "stock": _Copied(loader, args.device),
        "ours": Prefetcher(loader, args.device),
    }
    timed = {name: partial(_seconds_a_batch, feed, step, args.device) for name, feed in feeds.items()}
    return take_turns(timed, rounds=args.rounds)


def _share_hidden(alone: list[float], stock: list[float], ours: list[float]) -> Spread:
    """The share of the baseline's wait that is gone."""
    return Spread.of([(slow - fast) / (slow - step) for step, slow, fast in zip(alone, stock, ours, strict=True)])


def _time_nemos_loader(args: Namespace) -> dict[str, list[float]]:
    """Every contender gets the same batches: the manifest's first, repeated if it is short."""
    import_nemo_quietly()
    from nemo.collections.asr.models import EncDecCTCModel

    from nemo_ext.cli.bench.small_conformer import small_recipe, training_step, utterances_of
    from nemo_ext.training.manifests.manifest import write_manifest

    with tempfile.TemporaryDirectory() as folder:
        utterances = itertools.cycle(utterances_of(args.manifest, Path(folder)))
        chosen = itertools.islice(utterances, (_WARM_UP_BATCHES + args.batches) * _BATCH_SIZE)
        manifest = write_manifest(Path(folder) / "train.json", chosen)
        config, pinned = small_recipe(manifest, manifest).model, args.device.type == "cuda"
        config.train_ds.update(batch_size=_BATCH_SIZE, shuffle=False, num_workers=_WORKERS, pin_memory=pinned)
        model = EncDecCTCModel(config).to(args.device)
        loader = model.train_dataloader()
        return _time_feeds(loader, training_step(model), args, ready=list(_Copied(loader, args.device)))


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


def _seconds_a_batch(feed: Iterable[Any], step: Step, device: torch.device) -> float:
    """In the steady state: the clock starts once the workers are running."""
    batches = iter(feed)
    for batch in itertools.islice(batches, _WARM_UP_BATCHES):
        step(batch)
    started, count = now(device), 0
    for batch in batches:
        step(batch)
        count += 1
    return (now(device) - started) / count


class _Copied:
    """The baseline: the training thread takes each batch and copies it."""

    def __init__(self, loader: DataLoader, device: torch.device) -> None:
        self._loader, self._device = loader, device

    def __iter__(self) -> Any:
        for batch in self._loader:
            yield map_tensors(batch, lambda tensor: tensor.to(self._device, non_blocking=True))


def _loader(batches: int, payload_bytes: int, device: torch.device) -> DataLoader:
    dataset = _Batches(_WARM_UP_BATCHES + batches, payload_bytes, device)
    pinned = device.type == "cuda"
    return DataLoader(
        dataset, batch_size=None, collate_fn=dict, num_workers=_WORKERS, persistent_workers=True, pin_memory=pinned
    )


def _step_as_long_as_the_wait(loader: DataLoader, make_step: Callable[[float], Step], device: torch.device) -> Step:
    """A step that takes half of each iteration. A step lets the workers get ahead, so this takes a few tries."""
    seconds = _seconds_a_batch(_Copied(loader, device), lambda _: None, device)
    for _ in range(_CALIBRATIONS):
        step = make_step(seconds)
        alone, fed = (_seconds_a_batch(feed, step, device) for feed in ([None] * len(loader), _Copied(loader, device)))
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

    each = statistics.median(_seconds_a_batch([10] * 20, multiply, device) for _ in range(5)) / 10
    return lambda seconds: lambda _: multiply(max(1, round(seconds / each)))
