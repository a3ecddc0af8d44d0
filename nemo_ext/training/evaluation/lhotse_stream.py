"""Turning a lhotse sampler into one finite stream of batches that every rank can read alike.

NeMo sets lhotse up for training: tarred sets repeat for ever, each rank and worker shuffles them by a seed of its own,
and the last batches are evened out with repeats.
"""

import itertools
from collections.abc import Iterator
from typing import Any

from lhotse import CutSet
from lhotse.dataset import DynamicBucketingSampler, DynamicCutSampler
from lhotse.lazy import LazyInfiniteApproximateMultiplexer, LazyRepeater

from nemo_ext.training.evaluation.coverage import check_loadable
from nemo_ext.training.evaluation.loaders import RoundRobinShard
from nemo_ext.training.loader_inspection import LAZY_INPUTS, is_lazy, lazy_nodes


class LhotseShard(RoundRobinShard):
    """One rank's part of one pass over a lhotse sampler."""

    _batches: Any = None

    def __init__(self, loader: Any, dataset: Any, sampler: Any, sort: bool, *, rank: int, world_size: int) -> None:
        self._batches = _CountedPass(sampler, sort)
        super().__init__(loader, dataset, self._batches, first_cut, rank=rank, world_size=world_size)

    def check_scored(self, utterances: int, batches: int) -> None:
        """NeMo's datasets leave out a cut whose audio does not load. `utterances` came of the first `batches`."""
        if utterances < sum(self._batches.sizes[:batches]):
            check_loadable(itertools.islice(self._batches(), batches))


class _CountedPass:
    def __init__(self, sampler: Any, sort: bool) -> None:
        self._sampler, self._sort = sampler, sort
        self.sizes: list[int] = []  # of the latest pass's batches

    def __call__(self) -> Iterator[CutSet]:
        sizes = self.sizes = []
        for cuts in one_pass(self._sampler, self._sort):
            sizes.append(len(cuts))
            yield cuts


def why_not_one_pass(sampler: Any) -> str | None:
    if not isinstance(sampler, (DynamicCutSampler, DynamicBucketingSampler)):
        return f"its {type(sampler).__name__} (multi_config) mixes several streams; list them as separate sets"
    for node in lazy_nodes(sampler.cuts):
        if isinstance(node, LazyInfiniteApproximateMultiplexer):
            return "max_open_streams draws shards at random and without end; leave it unset"
        if getattr(node, "slice_length", None) is not None:
            return "slice_length reads a random part of each shard; leave it unset"
    return None


def one_pass(sampler: Any, sort: bool) -> Iterator[CutSet]:
    """Each of the sampler's cuts once, in batches by its own rule. `sampler` is left as it was."""
    sampler = _shallow_copy(sampler)
    sampler.cuts = _repeatable(sampler.cuts)
    sampler.rank, sampler.world_size, sampler.seed = 0, 1, 0
    sampler.shuffle = sampler.drop_last = False
    if isinstance(sampler, DynamicBucketingSampler):
        sampler.concurrent = False  # Its thread makes the batches depend on timing.
    elif sort and len(sampler.cuts) == 1 and (cuts := _without_audio(sampler.cuts[0])) is not None:
        sampler.cuts = (sorted(cuts, key=lambda cut: -cut.duration),)
    yield from sampler  # Not the sampler itself, which starts again whenever `iter` is called on it.


def first_cut(cuts: CutSet) -> CutSet:
    return CutSet.from_cuts([next(iter(cuts))])


def _without_audio(cuts: Any) -> list[Any] | None:
    """All the cuts, or None if holding them would mean holding their audio."""
    held = []
    for cut in cuts:
        if getattr(cut, "is_in_memory", True):
            return None
        held.append(cut)
    return held


def _repeatable(node: Any) -> Any:
    """A copy of a tree of lazy iterators that ends, and draws the same on every rank."""
    if isinstance(node, (list, tuple)):
        return type(node)(map(_repeatable, node))
    if not is_lazy(node):
        return node
    node = _shallow_copy(node)
    attributes = vars(node)
    attributes.update({name: _repeatable(attributes[name]) for name in LAZY_INPUTS if name in attributes})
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
