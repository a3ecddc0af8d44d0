import itertools

import pytest
from torch.utils.data import DataLoader

from nemo_ext import Prefetcher
from nemo_ext.training.bucketing.batch_plan import BatchPlan
from nemo_ext.training.bucketing.loader import BucketedLoader


def bucketed(workers):
    loader = DataLoader(range(30), collate_fn=list, num_workers=workers)
    return BucketedLoader(loader, BatchPlan(range(30), batch_size=4), seed=0)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("wrap", [lambda loader: loader, lambda loader: Prefetcher(loader, "cpu")])
def test_a_loader_starts_where_it_is_told_before_set_epoch(workers, wrap):
    whole, first, second = bucketed(0), wrap(bucketed(workers)), wrap(bucketed(workers))
    for loader in (whole, first):
        loader.sampler.set_epoch(3)
    seen = list(itertools.islice(first, 3))
    second.start_at(epoch=3, step=3)
    rest = iter(second)
    second.sampler.set_epoch(3)
    assert seen + list(rest) == list(whole)
    assert len(second) == len(list(second)) == 8
