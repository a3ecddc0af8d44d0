"""The feature `timing`. Its clock here moves only when a module of stock's class or of ours is timed."""

import os
import random
import re
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback

from nemo_ext import Accelerate
from nemo_ext.cli.measuring.tally import Tally
from nemo_ext.replacements import BY_FEATURE
from nemo_ext.switch.guard import Swappable
from nemo_ext.switch.timing import calls, measure, trial
from tests.support.ranks import on_ranks
from tests.support.tiny_asr import INTER_CTC, data, make_trainer
from tests.switch.jobs import fit, model_of, our_modules

RANDOM = {
    "preprocessor": {"dither": 1e-3},
    "encoder": {"n_layers": 2, "conv_norm_type": "batch_norm", "dropout": 0.1, "dropout_att": 0.1},
}


@contextmanager
def a_clock(*slow):
    """Stock's call takes 2 s, and 2 more for each layer. Ours takes half that, or twice that if it is `slow`."""
    reading, forward = [0.0], measure._forward

    def charged(module, *args):
        is_slow = isinstance(module, tuple(BY_FEATURE[feature].our_class() for feature in slow))
        rate = 4 if is_slow else 1 if isinstance(module, Swappable) else 2
        reading[0] += rate * (1 + len(getattr(module, "layers", ())))
        return forward(module, *args)

    with mock.patch.object(measure, "_forward", charged), mock.patch.object(measure, "now", lambda _: reading[0]):
        yield


def rows_of(log):
    assert log.count("timed against stock") == 1
    return {
        name: f"{state}: {rest}" for name, state, rest in re.findall(r"^ +(\w+) +(stays|goes back) +(.*)$", log, re.M)
    }


@pytest.mark.parametrize(("family", "options"), [("ctc", INTER_CTC), ("tdt", {}), ("rnnt", {})])
def test_timing_changes_no_weight_statistic_generator_or_batch(corpus, family, options):
    def run(timing):
        model = model_of(family, corpus, loader={"shuffle": True}, **RANDOM, **options)
        random.seed(0), np.random.seed(0)
        with a_clock():
            losses, log = fit(model, Accelerate(timing=timing), max_epochs=2, limit_train_batches=2)
        return (losses, model.state_dict(), torch.rand(1), random.random(), np.random.rand()), log, our_modules(model)

    (expected, _, modules), (actual, log, same_modules) = run(False), run(True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert rows_of(log).keys() == modules == same_modules
    assert all(row.startswith("stays: 2.00× as fast") for row in rows_of(log).values()), log


@pytest.mark.parametrize("feature", BY_FEATURE)
def test_a_slower_module_goes_back_and_the_run_has_stocks_losses(corpus, feature):
    family = "rnnt" if feature == "joint" else "ctc"
    expected, _ = fit(model_of(family, corpus))
    with a_clock(feature):
        losses, log = fit(model := model_of(family, corpus), Accelerate(timing=True))
    assert rows_of(log)[feature].startswith("goes back: 0.50× as fast") and "without" not in rows_of(log)[feature]
    assert our_modules(model) == rows_of(log).keys() - {feature} and losses == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("choice", "free", "deterministic", "reason"),
    [
        (True, np.inf, False, "it was asked for"),
        ({"recompute": True}, np.inf, False, "it was asked for"),
        (None, np.inf, True, "a deterministic run"),
        (None, 1000, False, "the job needs the memory"),
    ],
)
def test_a_slower_module_stays_for_a_reason(corpus, monkeypatch, choice, free, deterministic, reason):
    monkeypatch.setattr(trial, "free_bytes", lambda device: free)
    model = model_of("ctc", corpus)
    try:
        with a_clock("encoder"):
            _, log = fit(model, Accelerate(timing=True, encoder=choice), deterministic=deterministic)
    finally:
        torch.use_deterministic_algorithms(False)
    assert re.fullmatch(f"stays: 0.50× .*; {reason}.*", rows_of(log)["encoder"]) and "encoder" in our_modules(model)


def test_memory_that_the_optimizer_has_yet_to_take_is_not_free(corpus, monkeypatch):
    monkeypatch.setattr(trial, "free_bytes", lambda device: 2**25)
    model = model_of("ctc", corpus, optim={"name": "adamw"})
    model.ballast = torch.nn.Parameter(torch.zeros(2**22))  # Adam's moments for it fill that memory.
    with a_clock("encoder"):
        _, log = fit(model, Accelerate(timing=True), accumulate_grad_batches=3, max_steps=1)
    assert rows_of(log)["encoder"].endswith("the job needs the memory")


def test_a_larger_validation_batch_is_not_the_one_that_is_timed(corpus):
    model = model_of("ctc", corpus, validation_ds=data(corpus, 24))
    with a_clock():
        _, log = fit(model, Accelerate(timing=True), limit_val_batches=1, num_sanity_val_steps=1, val_check_interval=1)
    assert "; keeps " in rows_of(log)["encoder"]  # Only a call with gradients keeps anything.


def test_a_hook_that_is_added_after_the_first_step_sees_only_the_jobs_calls(corpus):
    model, seen = model_of("ctc", corpus), []

    def add_hook(trainer, *_):
        if trainer.global_step == 1:
            model.encoder.layers[0].register_forward_hook(lambda *_: seen.append(trainer.global_step))

    fit(model, Accelerate(timing=True), LambdaCallback(on_train_batch_start=add_hook))
    assert seen == [1, 2]


def test_a_joint_stays_where_stocks_loss_cannot_run(corpus):
    with a_clock("joint"):
        _, log = fit(model_of("tdt", corpus), Accelerate(timing=True))
    assert rows_of(log)["joint"].startswith("stays: not timed: ValueError: TDT is not yet implemented")


def recorded_calls(model):
    found = {}

    def keep(trainer, model, *_):
        for row in BY_FEATURE.values():
            found[row.feature] = (module := getattr(model, row.attribute)), calls.stop_recording(module)

    fit(model, Accelerate(timing=True), LambdaCallback(on_before_optimizer_step=keep), max_steps=1)
    return found


def test_a_deep_encoder_is_worked_out_from_two_shallow_copies(corpus, monkeypatch):
    encoder, call = recorded_calls(model_of("tdt", corpus, encoder={"n_layers": 7}))["encoder"]
    with a_clock():
        worked_out = measure.compare("encoder", encoder, call)
        monkeypatch.setattr(measure, "_MOST_LAYERS", 7)
        whole = measure.compare("encoder", encoder, call)
    assert worked_out.remark and not whole.remark
    assert [*worked_out.stock, *worked_out.ours] == pytest.approx([*whole.stock, *whole.ours], rel=0.01)


def test_stock_runs_only_on_rows_that_fit(corpus, monkeypatch):
    class Peak(Tally):
        most = 0

        def __torch_dispatch__(self, *args, **kwargs):
            result = super().__torch_dispatch__(*args, **kwargs)
            self.most = max(self.most, self.bytes_alive())
            return result

    for feature, (module, call) in recorded_calls(model_of("tdt", corpus, **RANDOM)).items():
        with a_clock(), Peak() as peak:
            measure.compare(feature, module, call)
        monkeypatch.setattr(measure, "free_bytes", lambda device: peak.most)
        fitting = measure.fitting_rows(feature, module, call)
        assert fitting is None or len(fitting.example) < len(call.example), feature
    monkeypatch.setattr(measure, "free_bytes", lambda device: 0)
    _, log = fit(model_of("ctc", corpus), Accelerate(timing=True))
    assert set(rows_of(log).values()) == {"stays: not timed: stock's may not fit in memory"}


def test_a_copy_joins_no_collective(corpus):
    encoder, call = recorded_calls(model_of("tdt", corpus, **RANDOM))["encoder"]
    copy = measure._encoder_copy(torch.nn.SyncBatchNorm.convert_sync_batchnorm(encoder), call, 2)
    assert [type(each.layers[0].conv.batch_norm).__name__ for each in (encoder, copy)] == [
        "SyncBatchNorm",
        "BatchNorm1d",
    ]


def train_with_a_slow_rank(world_size, corpus):
    """The other rank times nothing."""
    switch = Accelerate(timing=os.environ["LOCAL_RANK"] == "1")
    trainer = make_trainer(world_size, [switch], max_epochs=2, limit_val_batches=0, log_every_n_steps=3)
    model = model_of("rnnt", corpus, trainer, **RANDOM)
    with a_clock(*BY_FEATURE):
        trainer.fit(model)
    return our_modules(model), dict(model.named_parameters())


@pytest.mark.slow
def test_ranks_that_decide_differently_train_together(corpus):
    (first, weights), (second, same_weights) = on_ranks(2, train_with_a_slow_rank, corpus)
    assert first == BY_FEATURE.keys() and second == set()
    torch.testing.assert_close(weights, same_weights, rtol=0, atol=0)
