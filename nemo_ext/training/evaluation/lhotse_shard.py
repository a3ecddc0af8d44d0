"""Sharding a lhotse loader for evaluation, through one finite stream of batches that is the same on each rank.

NeMo sets lhotse up for training: tarred sets repeat for ever, each rank and worker shuffles them by a seed of its own,
and the last batches are evened out with repeats.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, DynamicCutSampler
from lhotse.lazy import LazyInfiniteApproximateMultiplexer, LazyRepeater
from torch.utils.data import Sampler

from nemo_ext.training.evaluation.coverage import check_loadable
from nemo_ext.training.loader_inspection import LAZY_INPUTS, is_lazy, lazy_nodes
from nemo_ext.training.loader_wrapper import LoaderWrapper, rebuild_loader


class LhotseShard(LoaderWrapper):
    """One rank's part of one pass over a lhotse sampler.

    Args:
        dataset: turns a batch of cuts into the model's batch.
        sort: whether to go from longest to shortest, if the cuts can be held without their audio.
    """

    def __init__(self, loader: Any, dataset: Any, sampler: Any, sort: bool, *, rank: int, world_size: int) -> None:
        round_robin = _RoundRobinSampler(sampler, sort, rank, world_size)
        super().__init__(rebuild_loader(loader, dataset, batch_size=None, sampler=round_robin))

    def is_dummy(self, step: int) -> bool:
        return step == self.sampler.dummy_step

    def check_scored(self, utterances: int, batches: int) -> None:
        """Raise for a cut whose audio does not load, which NeMo's datasets skip without an error.

        Args:
            utterances: how many the ranks scored in all.
            batches: how many batches the ranks took in all.
        """
        if utterances < sum(self.sampler.batch_sizes[:batches]):
            check_loadable(itertools.islice(self.sampler.all_batches(), batches))


class _RoundRobinSampler(Sampler[CutSet]):
    """Every rank reads the same stream of batches, and keeps each `world_size`-th."""

    def __init__(self, sampler: Any, sort: bool, rank: int, world_size: int) -> None:
        self._sampler, self._sort, self._rank, self._world_size = sampler, sort, rank, world_size
        self.dummy_step: int | None = None
        self.batch_sizes: list[int] = []  # Of all ranks' batches in the latest pass.

    def all_batches(self) -> Iterator[CutSet]:
        return _one_pass(self._sampler, self._sort)

    def __iter__(self) -> Iterator[CutSet]:
        self.dummy_step, self.batch_sizes = None, []
        stream = self.all_batches()
        for step in itertools.count():
            batches = list(itertools.islice(stream, self._world_size))
            if not batches:
                return
            self.batch_sizes += map(len, batches)
            if self._rank < len(batches):
                yield batches[self._rank]
            else:
                self.dummy_step = step
                yield CutSet.from_cuts([next(iter(batches[0]))])


def unsupported_lhotse_reason(sampler: Any) -> str | None:
    """Why one pass over `sampler` cannot give each cut once, or None."""
    if not isinstance(sampler, (DynamicCutSampler, DynamicBucketingSampler)):
        return f"its {type(sampler).__name__} (multi_config) mixes several streams; list them as separate sets"
    for node in lazy_nodes(sampler.cuts):
        if isinstance(node, LazyInfiniteApproximateMultiplexer):
            return "max_open_streams draws shards at random and without end; leave it unset"
        if getattr(node, "slice_length", None) is not None:
            return "slice_length reads a random part of each shard; leave it unset"
    return None


def _one_pass(sampler: Any, sort: bool) -> Iterator[CutSet]:
    """Each of the sampler's cuts once, in batches by its own rule. `sampler` is left as it was."""
    sampler = _shallow_copy(sampler)
    sampler.cuts = _finite_and_seeded(sampler.cuts)
    sampler.rank, sampler.world_size, sampler.seed = 0, 1, 0
    sampler.shuffle = sampler.drop_last = False
    if isinstance(sampler, DynamicBucketingSampler):
        sampler.concurrent = False  # Its thread makes the batches depend on timing.
    elif sort and len(sampler.cuts) == 1 and (cuts := _without_audio(sampler.cuts[0])) is not None:
        sampler.cuts = (sorted(cuts, key=lambda cut: -cut.duration),)
    yield from sampler  # A generator, because the sampler restarts whenever `iter` is called on it.


def _without_audio(cuts: Any) -> list[Any] | None:
    """All the cuts, or None if holding them would mean holding their audio."""
    held = []
    for cut in cuts:
        if getattr(cut, "is_in_memory", True):
            return None
        held.append(cut)
    return held


def _finite_and_seeded(node: Any) -> Any:
    """A copy of a tree of lazy iterators, with no endless repeat and the same seeds on every rank."""
    if isinstance(node, (list, tuple)):
        return type(node)(map(_finite_and_seeded, node))
    if not is_lazy(node):
        return node
    node = _shallow_copy(node)
    attributes = vars(node)
    attributes.update({name: _finite_and_seeded(attributes[name]) for name in LAZY_INPUTS if name in attributes})
    attributes.update({name: 0 for name in ("seed", "shard_seed") if name in attributes})
    attributes.update({name: False for name in ("shuffle_shards", "shuffle_iters") if name in attributes})
    if isinstance(node, LazyRepeater) and node.times is None:
        node.times = 1
    return node


def _shallow_copy(original: Any) -> Any:
    # `copy.copy` of a lhotse object shares its `__dict__` with the original.
    duplicate = object.__new__(type(original))
    vars(duplicate).update(vars(original))
    return duplicate
