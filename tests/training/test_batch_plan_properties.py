import pytest

from nemo_ext.training.bucketing.batch_plan import BatchPlan

hypothesis = pytest.importorskip("hypothesis")
st = hypothesis.strategies


@hypothesis.settings(derandomize=True, max_examples=300, deadline=None, database=None)
@hypothesis.given(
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
