"""Choosing how an evaluation loader is divided among the ranks."""

import itertools
import zlib
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities.seed import isolate_rng
from nemo.collections.common.data.dataset import CodeSwitchedDataset, ConcatDataset
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from nemo_ext.training import loader_inspection as inspection
from nemo_ext.training.evaluation import lhotse_stream
from nemo_ext.training.evaluation.loaders import IndexedShard, PaddedShard, RoundRobinShard
from nemo_ext.training.families.scorer import refusal
from nemo_ext.training.loader_wrapper import rebuilt
from nemo_ext.training.trainer.ranks import gathered
from nemo_ext.training.trainer.sources import batch_limit

Shard = RoundRobinShard | IndexedShard | PaddedShard


def check_loader(loader: Any) -> None:
    """Raise unless `shard` can hold each of the loader's utterances once."""
    if reason := inspection.why_not_a_plain_loader(loader):
        raise refusal(reason)
    if parts := inspection.lhotse_parts(loader):
        reason = lhotse_stream.why_not_one_pass(parts[1])
    elif isinstance(loader.dataset, (ConcatDataset, CodeSwitchedDataset)):
        reason = "is_concat and is_code_switched draw utterances at random; list the manifests as separate sets"
    elif not isinstance(loader.dataset, IterableDataset):
        reason = inspection.why_not_each_index_once(loader)
    if reason:
        raise refusal(f"an evaluation loader would not hold each utterance once: {reason}")


def shard(trainer: Trainer, loader: DataLoader) -> Shard:
    """This rank's part of `loader`. Every rank must call this, after `check_loader`."""
    place = {"rank": trainer.global_rank, "world_size": trainer.world_size}
    limit = batch_limit(trainer)
    sort = isinstance(limit, float) and limit == 1  # The first batches of a sorted set would be no fair sample.
    if parts := inspection.lhotse_parts(loader):
        dataset, sampler = parts
        return lhotse_stream.LhotseShard(loader, dataset, sampler, sort, **place)
    if isinstance(loader.dataset, IterableDataset):
        return _padded_stream(trainer, rebuilt(loader, batch_size=loader.batch_size), limit)

    durations, batch_size = inspection.durations_of(loader.dataset), inspection.batch_size_of(loader)
    identity = (len(loader.dataset), None if durations is None else zlib.crc32(durations.data))  # type: ignore[arg-type]
    is_shared = len(set(gathered(trainer, identity))) == 1 and (
        durations is not None or isinstance(inspection.sampler_of(loader), DistributedSampler)
    )
    if is_shared:
        return IndexedShard(loader, batch_size=batch_size, durations=durations if sort else None, **place)
    # Each rank may have data of its own. If it is the same data, counting it once a rank changes no mean.
    own = IndexedShard(loader, batch_size=batch_size, durations=durations if sort else None, rank=0, world_size=1)
    return _padded(trainer, own, len(own), limited=False)


def _padded_stream(trainer: Trainer, loader: DataLoader, limit: int | float) -> PaddedShard:
    """A stream shards itself, and only reading it shows how many batches a rank gets."""
    limited = isinstance(limit, int)
    with isolate_rng():
        steps = sum(1 for _ in itertools.islice(loader, int(limit) if limited else None))
    return _padded(trainer, loader, steps, limited)


def _padded(trainer: Trainer, loader: Any, own_steps: int, limited: bool) -> PaddedShard:
    steps = gathered(trainer, own_steps)
    spare = None
    if min(steps) == 0 < max(steps):
        donor = steps.index(max(steps))
        with isolate_rng():
            spare = gathered(trainer, next(iter(loader)) if trainer.global_rank == donor else None)[donor]
    return PaddedShard(loader, max(steps), spare=spare, limited=limited)
