"""Dividing an evaluation loader between the ranks: each utterance once, and equally many steps on every rank.

Ranks must keep in step because NeMo's encoders communicate in `forward`. A rank that runs out of data gets a dummy
batch: real data, which the model can run, and which `is_dummy` marks to be left out of the metrics.
"""

import itertools
import math
import zlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from nemo.collections.common.data.dataset import CodeSwitchedDataset, ConcatDataset
from numpy.typing import ArrayLike
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from nemo_ext.training import loader_inspection as inspection
from nemo_ext.training.evaluation.lhotse_shard import LhotseShard, unsupported_lhotse_reason
from nemo_ext.training.families.scorer import unsupported
from nemo_ext.training.lightning_internals import batch_limit
from nemo_ext.training.loader_wrapper import LoaderWrapper, rebuild_loader
from nemo_ext.training.ranks import all_gather, rank_slice


def check_loader(loader: Any) -> None:
    """Raise unless `shard` can hold each of the loader's utterances once."""
    if reason := inspection.unsupported_loader_reason(loader):
        raise unsupported(reason)
    if parts := inspection.lhotse_parts(loader):
        reason = unsupported_lhotse_reason(parts[1])
    elif isinstance(loader.dataset, (ConcatDataset, CodeSwitchedDataset)):
        reason = "is_concat and is_code_switched draw utterances at random; list the manifests as separate sets"
    elif not isinstance(loader.dataset, IterableDataset):
        reason = inspection.unsupported_sampler_reason(loader)
    if reason:
        raise unsupported(f"an evaluation loader would not hold each utterance once: {reason}")


def shard(trainer: Trainer, loader: DataLoader) -> "LhotseShard | IndexedShard | PaddedShard":
    """This rank's part of `loader`. Every rank must call this, after `check_loader`."""
    ranks = {"rank": trainer.global_rank, "world_size": trainer.world_size}
    limit = batch_limit(trainer)
    sort = isinstance(limit, float) and limit == 1  # Under a limit, sorting would score only the longest utterances.
    if parts := inspection.lhotse_parts(loader):
        dataset, sampler = parts
        return LhotseShard(loader, dataset, sampler, sort, **ranks)
    if isinstance(loader.dataset, IterableDataset):
        return _pad_stream(trainer, rebuild_loader(loader, batch_size=loader.batch_size), limit)

    durations, batch_size = inspection.known_durations(loader.dataset), inspection.batch_size_of(loader)
    fingerprint = (len(loader.dataset), None if durations is None else zlib.crc32(durations.data))  # type: ignore[arg-type]
    # Without durations, equal lengths do not prove equal data, but a DistributedSampler assumes it.
    is_same_on_all_ranks = len(set(all_gather(trainer, fingerprint))) == 1 and (
        durations is not None or isinstance(inspection.sampler_of(loader), DistributedSampler)
    )
    if is_same_on_all_ranks:
        return IndexedShard(loader, batch_size=batch_size, durations=durations if sort else None, **ranks)
    # The ranks may hold different data, so each scores all of its own. If it is the same, the means are unchanged.
    own = IndexedShard(loader, batch_size=batch_size, durations=durations if sort else None, rank=0, world_size=1)
    return _pad_to_longest(trainer, own, len(own), limited=False)


def _pad_stream(trainer: Trainer, loader: DataLoader, limit: int | float) -> "PaddedShard":
    """A stream shards itself, and only reading it shows how many batches a rank gets."""
    limited = isinstance(limit, int)
    with isolate_rng():
        steps = sum(1 for _ in itertools.islice(loader, int(limit) if limited else None))
    return _pad_to_longest(trainer, loader, steps, limited)


def _pad_to_longest(trainer: Trainer, loader: Any, own_steps: int, limited: bool) -> "PaddedShard":
    """Give every rank as many steps as the one with most. A rank with no batch at all borrows one."""
    steps = all_gather(trainer, own_steps)
    spare = None
    if min(steps) == 0 < max(steps):
        donor = steps.index(max(steps))
        with isolate_rng():
            spare = all_gather(trainer, next(iter(loader)) if trainer.global_rank == donor else None)[donor]
    return PaddedShard(loader, max(steps), spare=spare, limited=limited)


class IndexedShard(LoaderWrapper):
    """One rank's part of a dataset that is read by index.

    Args:
        batch_size: None if each item of the dataset is a whole batch.
        durations: `[utterances]`, to go from longest to shortest; None keeps the dataset's order.
    """

    _real_steps = 0

    def __init__(
        self, loader: DataLoader, *, batch_size: int | None, durations: ArrayLike | None, rank: int, world_size: int
    ) -> None:
        count = len(loader.dataset)  # type: ignore[arg-type]
        order = np.arange(count) if durations is None else np.argsort(-np.asarray(durations), kind="stable")
        stride = (batch_size or 1) * world_size
        steps = [order[start : start + stride] for start in range(0, count, stride)]
        shares = [rank_slice(step, rank, world_size).tolist() for step in steps]
        self._real_steps = sum(map(bool, shares))
        batches = [share or [int(order[-1])] for share in shares]
        if batch_size is None:
            super().__init__(rebuild_loader(loader, batch_size=None, sampler=[index for (index,) in batches]))
        else:
            super().__init__(rebuild_loader(loader, batch_sampler=batches))

    def is_dummy(self, step: int) -> bool:
        return step >= self._real_steps


class PaddedShard(LoaderWrapper):
    """A loader that already yields this rank's part, lengthened to `steps` by repeating its last batch.

    Args:
        spare: a batch to repeat if the loader yields none.
        limited: whether `steps` may cut the loader short. If not, a loader that has more is an error.
    """

    _steps = 0
    _spare: Any = None
    _limited = False
    _real_steps: float = math.inf

    def __init__(self, loader: Iterable[Any], steps: int, *, spare: Any = None, limited: bool = False) -> None:
        super().__init__(loader)
        self._steps, self._spare, self._limited = steps, spare, limited

    def __len__(self) -> int:
        return self._steps

    def __iter__(self) -> Iterator[Any]:
        self._real_steps = math.inf
        return self._padded(iter(self.loader))

    def is_dummy(self, step: int) -> bool:
        return step >= self._real_steps

    def _padded(self, batches: Iterator[Any]) -> Iterator[Any]:
        batch, real_steps = self._spare, 0
        for batch in itertools.islice(batches, self._steps):
            real_steps += 1
            # Check before the last batch: a caller that knows the length never asks for one more.
            if real_steps == self._steps and not self._limited and list(itertools.islice(batches, 1)):
                raise RuntimeError(
                    f"The evaluation loader had at most {self._steps} batches when it was counted and now has more; "
                    "make its length the same in every pass."
                )
            yield batch
        self._real_steps = real_steps
        yield from itertools.repeat(batch, self._steps - real_steps)
