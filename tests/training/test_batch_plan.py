import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from nemo_ext.cli.bench.batching.plans import PROFILES, measure_planning
from nemo_ext.errors import InputError
from nemo_ext.training.bucketing.batch_plan import BatchPlan


def profile(name="LibriSpeech dev", count=20_000):
    return PROFILES[name](np.random.default_rng(1), count)


def epoch_of(plan, epoch=0, seed=0):
    """`[rank][step]`."""
    return [list(plan.batches(seed=seed, epoch=epoch, rank=rank)) for rank in range(plan.world_size)]


def padding(durations, plan):
    padded = sum(len(batch) * durations[batch].max() for rank in epoch_of(plan) for batch in rank)
    return 1 - durations.sum() / padded


@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    durations=st.lists(st.integers(0, 3000).map(lambda centiseconds: centiseconds / 100), max_size=120),
    size=st.one_of(
        st.fixed_dictionaries({"batch_size": st.integers(1, 9)}),
        st.fixed_dictionaries({"batch_duration": st.floats(1, 100)}),
    ),
    num_buckets=st.none() | st.integers(1, 200),
    world_size=st.integers(1, 5),
    epoch=st.integers(0, 3),
    first_step=st.integers(0, 10),
)
def test_any_plan_covers_each_utterance_once_within_its_bounds(
    durations, size, num_buckets, world_size, epoch, first_step
):
    plan = BatchPlan(durations, num_buckets=num_buckets, world_size=world_size, **size)
    real = []
    for rank in range(world_size):
        batches = list(plan.batches(seed=0, epoch=epoch, rank=rank))
        assert len(batches) == len(plan)
        assert list(plan.batches(seed=0, epoch=epoch, rank=rank, first_step=first_step)) == batches[first_step:]
        for step, batch in enumerate(batches):
            if plan.is_dummy(step, rank):
                assert (step, len(batch)) == (len(plan) - 1, 1) and rank > 0
                continue
            real += batch
            if "batch_size" in size:
                assert len(batch) == size["batch_size"] or (step == len(plan) - 1 and len(batch) < size["batch_size"])
            elif len(batch) > 1:
                assert len(batch) * max(durations[index] for index in batch) <= size["batch_duration"] + 1e-9
    assert sorted(real) == list(range(len(durations)))


@pytest.mark.parametrize("name", PROFILES)
@pytest.mark.parametrize("world_size", [1, 8])
@pytest.mark.parametrize("size", [{"batch_size": 32}, {"batch_duration": 300.0}])
def test_padding_is_at_most_three_percent(name, world_size, size):
    durations = profile(name)
    assert padding(durations, BatchPlan(durations, world_size=world_size, **size)) <= 0.03


def test_an_utterance_gets_new_neighbours_each_epoch_and_each_seed():
    plan = BatchPlan(profile(), batch_size=32)
    first, next_epoch, other_seed = (
        {frozenset(batch) for batch in epoch_of(plan, epoch, seed)[0]} for epoch, seed in [(0, 0), (1, 0), (0, 1)]
    )
    assert not first & next_epoch and not first & other_seed and not next_epoch & other_seed
    assert epoch_of(plan) == epoch_of(BatchPlan(profile(), batch_size=32))


def test_one_bucket_is_plain_shuffling():
    durations = profile()
    shuffled = np.random.default_rng(0).permutation(durations).reshape(-1, 32)
    expected = 1 - durations.sum() / (32 * shuffled.max(axis=1).sum())
    assert padding(durations, BatchPlan(durations, batch_size=32, num_buckets=1)) == pytest.approx(expected, abs=0.01)


def test_ranks_get_similar_lengths_at_each_step():
    durations = profile()
    ranks = epoch_of(BatchPlan(durations, batch_size=32, world_size=4))
    longest = np.array([[durations[batch].max() for batch in rank] for rank in ranks])
    assert longest.mean() / longest.max(axis=0).mean() > 0.97


def test_planning_takes_under_a_hundred_bytes_an_utterance():
    assert measure_planning(200_000)["peak_bytes"] < 100 * 200_000


@pytest.mark.parametrize("duration", [float("nan"), float("inf"), -1.0])
def test_a_bad_duration_is_named(duration):
    with pytest.raises(InputError, match="Utterance 1 has duration"):
        BatchPlan([1.0, duration], batch_size=2)


@pytest.mark.parametrize("epoch", range(3))
def test_any_five_steps_in_a_row_hold_short_middling_and_long_utterances(epoch):
    durations = np.linspace(1, 16, 9600)
    batches = BatchPlan(durations, batch_size=8).batches(seed=0, epoch=epoch)
    thirds = [batch[0] * 3 // len(durations) for batch in batches]
    assert all(set(thirds[step : step + 5]) == {0, 1, 2} for step in range(len(thirds) - 4))
