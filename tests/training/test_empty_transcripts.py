"""Bucketing can gather clips with no tokens into one batch. The oracle is stock NeMo in one process."""

from unittest import mock

import pytest
import torch
from torch import distributed
from torch.utils.data import DataLoader

from nemo_ext import LengthBucketing
from nemo_ext.cli.measuring.tally import count_on_meta
from nemo_ext.training.bucketing.loss_weights import StepWeights
from nemo_ext.training.families import family_of
from tests.support.evaluation_sets import read_entries, write_entries
from tests.support.logs import nemo_log
from tests.support.ranks import launched_once
from tests.support.tiny_asr import INTER_CTC, build_model, data, make_trainer
from tests.training.test_length_bucketing import Record

pytestmark = [pytest.mark.timeout(400), pytest.mark.xdist_group("length_bucketing")]

BY_TOKENS = {
    "ctc": {"ctc_reduction": "mean_volume", **INTER_CTC},
    "rnnt": {"rnnt_reduction": "mean_volume"},
    "fused": {"rnnt_reduction": "mean_volume"},
    "hybrid": {"rnnt_reduction": "mean_volume"},
}


@pytest.fixture(scope="module")
def manifest(corpus, tmp_path_factory):
    """Three short clips with no text, then three with: one clip a rank makes steps with 2, 1 and 0 empty ranks."""
    entries = read_entries(corpus)[:6]
    rows = [
        {**entry, "duration": seconds, "text": "a" * (seconds > 0.15)}
        for entry, seconds in zip(entries, (0.1, 0.11, 0.12, 0.2, 0.21, 0.22), strict=True)
    ]
    return write_entries(tmp_path_factory.mktemp("empty") / "clips.json", rows)


def model_for(family, manifest, trainer, batch_size, **options):
    return build_model(family, trainer, train_ds=data(manifest, batch_size), optim={"lr": 0.0}, **options)


def bucketed(family, manifest, world_size, options):
    """Six buckets, so that the steps are the clips in pairs by length."""
    record = Record()
    trainer = make_trainer(world_size, [LengthBucketing(num_buckets=100, seed=0), record], max_epochs=2)
    with nemo_log() as messages:
        trainer.fit(model_for(family, manifest, trainer, 2 // world_size, **options))
    return record, sum("a step had no tokens" in message for message in messages)


def assert_gradients_of_one_process(family, manifest, records):
    alone = Record()
    trainer = make_trainer(1, [alone])
    model = model_for(family, manifest, trainer, 2, **BY_TOKENS[family])
    stock = model.train_dataloader()
    samples = {int(sample[1]): sample for sample in map(stock.dataset.__getitem__, range(6))}
    steps = [[samples[length] for record in records for length in record.batches[step]] for step in range(3)]
    tokens = [sum(int(sample[3]) for sample in step) for step in steps]
    assert sorted(tokens) == [0, 1, 2]
    order = sorted(range(3), key=lambda step: -tokens[step])[:2]  # Stock's step with no tokens is not finite.
    trainer.fit(model, DataLoader([steps[step] for step in order], batch_size=None, collate_fn=stock.collate_fn))
    for record in records:
        for step, expected in zip(order, alone.gradients, strict=True):
            assert (record.gradients[step] - expected).norm() < 1e-4 * expected.norm()
        empty = record.gradients[tokens.index(0)]
        assert empty.isfinite().all() and empty.any() == (family == "hybrid")  # Whose CTC half counts utterances.


@pytest.mark.parametrize("family", BY_TOKENS)
def test_a_step_with_no_tokens_adds_no_gradient_and_the_log_says_so_once(manifest, family):
    record, reports = bucketed(family, manifest, 1, BY_TOKENS[family])
    assert reports == 1
    assert_gradients_of_one_process(family, manifest, [record])


def test_a_transducer_that_divides_each_row_by_its_tokens_stays_finite(manifest):
    record, _ = bucketed("rnnt", manifest, 1, {"rnnt_reduction": "mean"})
    assert all(gradient.isfinite().all() and gradient.any() for gradient in record.gradients)


def run_all(world_size, manifest):
    results = {family: bucketed(family, manifest, world_size, options) for family, options in BY_TOKENS.items()}
    for reduction in ("mean_batch", "sum", "mean_volume"):
        with mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as spy:
            trainer = make_trainer(world_size, [LengthBucketing()], accumulate_grad_batches=3)
            trainer.fit(model_for("ctc", manifest, trainer, 1, ctc_reduction=reduction))
            ours = spy.call_count
            trainer = make_trainer(world_size, accumulate_grad_batches=3)
            trainer.fit(model_for("ctc", manifest, trainer, 1, ctc_reduction=reduction))
            results[reduction] = ours - (spy.call_count - ours)
    return results


@pytest.fixture(scope="module")
def results(manifest):
    return launched_once(run_all, manifest)


@pytest.mark.slow
@pytest.mark.parametrize("family", BY_TOKENS)
def test_a_rank_with_no_tokens_gives_the_gradient_of_one_process(results, manifest, family):
    records, reports = zip(*(rank[family] for rank in results(2)), strict=True)
    assert reports[0] == 1
    assert_gradients_of_one_process(family, manifest, records)


@pytest.mark.slow
def test_only_a_loss_that_counts_tokens_costs_a_collective(results):
    assert [results(2)[0][reduction] for reduction in ("mean_batch", "sum", "mean_volume")] == [0, 0, 3]


def weighted_step(device):
    """From the rows' losses to their gradients, in a rank's half of a short step."""
    family = family_of(build_model("rnnt", rnnt_reduction="mean_volume"))
    losses, tokens = torch.ones(2, device=device, requires_grad=True), torch.ones(2, dtype=torch.long, device=device)

    def step():
        weights = StepWeights(family, [tokens] * 4, weight=0.5)
        loss = family.model.loss.reduce(losses, tokens) / 1
        weights.apply(loss)
        loss.backward()

    return step


def test_weighting_reads_nothing_back_and_copies_nothing_from_the_host():
    step, refused = weighted_step("meta"), mock.Mock(side_effect=AssertionError("a copy from the host"))
    with mock.patch.multiple(torch, tensor=refused, as_tensor=refused):
        counts = count_on_meta(step)
    assert counts.launches > 0 and counts.host_syncs == 0


@pytest.mark.cuda
def test_weighting_does_not_make_the_host_wait_for_the_gpu():
    step = weighted_step("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
