import pytest
import torch
from lhotse import CutSet
from lhotse.dataset import DynamicCutSampler
from lhotse.testing.dummies import dummy_cut
from torch.utils.data import DataLoader

from nemo_ext.training.evaluation.lhotse_shard import LhotseShard
from nemo_ext.training.evaluation.sharding import IndexedShard, PaddedShard
from nemo_ext.training.families.scorer import Totals


class CutNumbers(torch.utils.data.Dataset):
    def __getitem__(self, cuts):
        return [int(cut.id) for cut in cuts]


def real_items(shards):
    steps = [list(shard) for shard in shards]
    assert len(set(map(len, steps))) == 1
    assert all(batch for batches in steps for batch in batches)
    return sorted(
        item
        for shard, batches in zip(shards, steps, strict=True)
        for step, batch in enumerate(batches)
        if not shard.is_dummy(step)
        for item in batch
    )


@pytest.mark.parametrize("count", [0, 1, 2, 7, 12, 17])
@pytest.mark.parametrize("batch_size", [1, 4])
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_shards_hold_each_item_once_in_equally_many_steps(count, batch_size, world_size):
    items = list(range(count))
    loader = DataLoader(items, collate_fn=list)
    places = [{"rank": rank, "world_size": world_size} for rank in range(world_size)]
    assert real_items([IndexedShard(loader, batch_size=batch_size, durations=items, **at) for at in places]) == items

    endless = CutSet.from_cuts(dummy_cut(item).with_id(str(item)) for item in items).repeat(preserve_id=True)
    sampler = DynamicCutSampler(endless, max_cuts=batch_size, shuffle=True, drop_last=True)
    assert real_items([LhotseShard(loader, CutNumbers(), sampler, sort=False, **at) for at in places]) == items

    stream = [items[start : start + batch_size] for start in range(0, count, batch_size)]
    padded = [PaddedShard(stream[rank::world_size], len(stream[::world_size]), spare=[0]) for rank in range(world_size)]
    assert real_items(padded) == items


def test_a_stream_that_has_grown_is_an_error_unless_it_is_limited():
    assert list(PaddedShard([1, 2, 3], 2, limited=True)) == [1, 2]
    with pytest.raises(RuntimeError, match="now has more"):
        list(PaddedShard([1, 2, 3], 2))


def test_totals_with_different_names_merge_in_float64():
    first, second = Totals(), Totals()
    first.add("cer", torch.tensor(0.0), 24)
    first.add("words", torch.tensor(2.0**24))
    second.add("cer", 1.0, 1)
    second.add("words", torch.tensor(1.0))
    second.add("german", 1.0)
    whole = Totals.merged([first, second])
    assert (whole.mean("cer"), whole.sums["words"], whole.mean("german")) == (0.04, 2**24 + 1, 1)
