from collections import Counter

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel
from nemo.utils.exp_manager import configure_no_restart_validation_training_loop
from torch.utils.data import DataLoader, WeightedRandomSampler

from nemo_ext import ExactEvaluation, LengthBucketing, Prefetch
from nemo_ext.cli.toys.synthetic_speech import write_corpus
from nemo_ext.errors import InputError
from tests.support import tiny_emtts
from tests.support.emtts_sets import emtts_data, with_phonemes, write_emtts_manifest
from tests.support.evaluation_sets import read_entries, write_entries
from tests.support.logs import nemo_log
from tests.support.ranks import launched_once
from tests.support.tiny_asr import INTER_CTC, build_model, data, make_trainer

pytestmark = [pytest.mark.timeout(400), pytest.mark.xdist_group("length_bucketing")]

COSINE = {"optim": {"lr": 1e-3, "sched": {"name": "CosineAnnealing", "min_lr": 1e-5}}}
# Seven utterances in batches of two: the last step has a rank with one on two ranks, and two dummies on three.
GRADIENT_CASES = {
    "ctc": ("ctc", {}),
    "ctc by tokens": ("ctc", {"ctc_reduction": "mean_volume", **INTER_CTC}),
    "ctc summed": ("ctc", {"ctc_reduction": "sum"}),
    "rnnt by tokens": ("rnnt", {"rnnt_reduction": "mean_volume"}),
    "hybrid, half by tokens": ("hybrid", {"rnnt_reduction": "mean_volume"}),
    "emtts": ("emtts", {}),
}


class Record(pl.Callback):
    """Utterances are told apart by their lengths."""

    def __init__(self):
        self.batches, self.epochs, self.gradients, self.validations = [], [], [], []

    def on_train_batch_start(self, trainer, model, batch, batch_idx):
        self.batches.append((batch["audio_codes_lens"] if isinstance(batch, dict) else batch[1]).tolist())
        self.epochs.append(trainer.current_epoch)

    def on_before_optimizer_step(self, trainer, model, optimizer):
        self.gradients.append(flat_gradient(model))

    def on_validation_end(self, trainer, model):
        self.validations.append(trainer.global_step)

    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if isinstance(value, list)}  # Not Lightning's `log`.

    def of_epoch(self, epoch):
        return [batch for batch, its_epoch in zip(self.batches, self.epochs, strict=True) if its_epoch == epoch]


def flat_gradient(model):
    return torch.cat([weight.grad.flatten() for weight in model.parameters() if weight.grad is not None])


def lengths_in(manifest):
    return sorted(int(entry["duration"] * 16000) for entry in read_entries(manifest))


def fit(manifest, callbacks, world_size=1, *, loader=None, model=None, checkpoint=None, prepare=None, **options):
    record = Record()
    options["enable_checkpointing"] = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    trainer = make_trainer(world_size, [record, *callbacks], **options)
    if prepare:
        prepare(trainer)
    section = data(manifest, **{"batch_size": 4, "shuffle": True, **(loader or {})})
    trainer.fit(build_model("ctc", trainer, train_ds=section, **(model or {})), ckpt_path=checkpoint)
    return record, trainer


@pytest.fixture(scope="module")
def sets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bucketing")
    entries = read_entries(write_corpus(folder / "all.json", 25, max_words=3))
    assert len(set(lengths_in(folder / "all.json"))) == 25
    write_entries(folder / "seven.json", entries[:7])
    write_entries(folder / "one.json", entries[:1])
    write_emtts_manifest(folder / "emtts", ["en"] * 7)
    return folder


def gradient_model(name, sets, trainer):
    family, options = GRADIENT_CASES[name]
    if family != "emtts":
        return build_model(family, trainer, train_ds=data(sets / "seven.json", 2), optim={"lr": 0.0}, **options)
    manifest = sets / "emtts" / "codes.json"
    options = {"optim": {"_target_": "torch.optim.SGD", "lr": 0.0}, **with_phonemes(manifest)}
    return tiny_emtts.build_model(trainer=trainer, train_ds=emtts_data(manifest, 2), **options)


def run_all(world_size, sets):
    results = {}
    for name in GRADIENT_CASES:
        results[name] = Record()
        strategy = "ddp_find_unused_parameters_true" if name == "emtts" else "ddp"
        trainer = make_trainer(world_size, [LengthBucketing(seed=1), results[name]], strategy=strategy)
        trainer.fit(gradient_model(name, sets, trainer))
    runs = {
        "batch size": (LengthBucketing(), {}),
        "batch duration": (LengthBucketing(batch_duration=3.0), {"num_workers": 1}),
        "semi-sorted": (LengthBucketing(), {"use_semi_sorted_batching": True, "drop_last": False}),
    }
    for name, (bucketing, loader) in runs.items():
        record, trainer = fit(
            sets / "all.json", [Prefetch(), bucketing], world_size, loader=loader, model=COSINE, max_epochs=2
        )
        results[name] = record, trainer.global_step, trainer.lr_scheduler_configs[0].scheduler.max_steps
    results["one utterance"] = fit(sets / "one.json", [LengthBucketing()], world_size)[0]
    return results


@pytest.fixture(scope="module")
def results(sets):
    return launched_once(run_all, sets)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["batch size", "batch duration", "semi-sorted"])
@pytest.mark.parametrize("world_size", [2, 3])
def test_ranks_share_each_epoch_in_equally_many_steps(results, sets, world_size, name):
    records = [rank[name][0] for rank in results(world_size)]
    for epoch in range(2):
        steps = list(zip(*(record.of_epoch(epoch) for record in records), strict=True))
        full = [length for step in steps[:-1] for batch in step for length in batch]
        last = {length for batch in steps[-1] for length in batch}  # Dummies repeat an utterance of this step.
        assert sorted([*full, *last]) == lengths_in(sets / "all.json")
    assert records[0].of_epoch(0) != records[0].of_epoch(1)
    for _, steps_taken, schedule_length in (rank[name] for rank in results(world_size)):
        assert steps_taken == schedule_length


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 3])
def test_one_utterance_trains_on_several_ranks(results, sets, world_size):
    alone, _ = fit(sets / "one.json", [])
    for rank in results(world_size):
        torch.testing.assert_close(rank["one utterance"].gradients, alone.gradients, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", GRADIENT_CASES)
@pytest.mark.parametrize("world_size", [2, 3])
def test_gradient_equals_that_of_one_process_on_the_real_utterances(results, sets, world_size, name):
    records = [rank[name] for rank in results(world_size)]
    alone = Record()
    trainer = make_trainer(1, [alone])
    model = gradient_model(name, sets, trainer)
    stock = model.train_dataloader()
    samples = {
        int(sample["audio_codes_len"] if isinstance(sample, dict) else sample[1]): sample
        for sample in map(stock.dataset.__getitem__, range(7))
    }
    steps = [{length for record in records for length in record.batches[step]} for step in range(2)]
    assert Counter(length for step in steps for length in step) == Counter(samples.keys())
    batches = [[samples[length] for length in step] for step in steps]
    trainer.fit(model, DataLoader(batches, batch_size=None, collate_fn=stock.collate_fn))
    for record in records:
        for gradient, expected in zip(record.gradients, alone.gradients, strict=True):
            assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("bucketing", "loader", "options"),
    [
        ({"batch_duration": 2.5}, {}, {}),
        ({"batch_duration": 2.5}, {"defer_setup": True}, {"accumulate_grad_batches": 3}),
        ({}, {"drop_last": True}, {"limit_train_batches": 0.8}),
        ({"batch_duration": 2.5}, {}, {"limit_train_batches": 5, "accumulate_grad_batches": 2}),
    ],
)
def test_the_schedule_ends_on_the_last_step_and_leaves_no_trace_in_the_config(sets, bucketing, loader, options):
    _, trainer = fit(
        sets / "all.json", [LengthBucketing(**bucketing)], loader=loader, model=COSINE, max_epochs=2, **options
    )
    assert trainer.lr_scheduler_configs[0].scheduler.max_steps == trainer.global_step
    assert trainer.optimizers[0].param_groups[0]["lr"] == pytest.approx(1e-5)
    assert "max_steps" not in trainer.lightning_module.cfg.optim.sched


def test_a_schedule_length_from_the_user_stands(sets):
    model = {"optim": {"sched": {**COSINE["optim"]["sched"], "max_steps": 1234}}}
    _, trainer = fit(sets / "seven.json", [LengthBucketing()], model=model)
    assert trainer.lr_scheduler_configs[0].scheduler.max_steps == 1234


def test_batches_follow_seed_everything(sets, monkeypatch):
    def batches(seed):
        monkeypatch.setenv("PL_GLOBAL_SEED", str(seed))
        return fit(sets / "all.json", [LengthBucketing()])[0].batches

    assert batches(1) == batches(1) != batches(2)


def test_batch_duration_bounds_the_padded_audio(sets):
    record, _ = fit(sets / "all.json", [LengthBucketing(batch_duration=3.0)])
    assert max(len(batch) * max(batch) for batch in record.batches) <= 3.0 * 16000
    assert len(set(map(len, record.batches))) > 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saving", "name", "trained", "options"),
    [
        ({"every_n_train_steps": 1}, "step=3", 3, {}),
        ({"every_n_train_steps": 1}, "step=7", 7, {}),
        ({"every_n_train_steps": 1}, "step=7", 7, {"prepare": configure_no_restart_validation_training_loop}),
        ({"every_n_train_steps": 1}, "step=9", 9, {"loader": {"num_workers": 1}}),
        ({"every_n_train_steps": 1}, "step=5", 9, {"accumulate_grad_batches": 2}),
        ({"every_n_train_steps": 1}, "step=5", 5, {"limit_train_batches": 5}),
        ({}, "step=3", 3, {"val_check_interval": 3}),
        ({}, "step=1", 2, {"val_check_interval": 3, "accumulate_grad_batches": 2}),
        ({"save_on_train_epoch_end": True}, "step=7", 7, {"loader": {"num_workers": 1}}),
        ({"save_on_train_epoch_end": True}, "step=7", 7, {"max_steps": 100}),
    ],
)
def test_a_resumed_run_repeats_and_loses_nothing(sets, tmp_path, saving, name, trained, options):
    def run(seed, **more):
        callbacks = [Prefetch(), ExactEvaluation(), LengthBucketing(seed=seed), *more.pop("callbacks", [])]
        model = {"validation_ds": data(sets / "one.json", 1), **COSINE}
        return fit(sets / "all.json", callbacks, model=model, max_epochs=2, **options, **more)

    whole, whole_trainer = run(5, callbacks=[ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **saving)])
    resumed, trainer = run(None, checkpoint=tmp_path / f"{name}.ckpt")
    assert (resumed.batches, resumed.epochs) == (whole.batches[trained:], whole.epochs[trained:])
    assert resumed.validations[-1] == whole.validations[-1]
    expected = whole_trainer.lightning_module.state_dict()
    torch.testing.assert_close(trainer.lightning_module.state_dict(), expected, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("stop", [3, 7])
@pytest.mark.parametrize("limits", [{"max_epochs": 2}, {"max_epochs": 2, "max_steps": 14}])
def test_a_run_stopped_by_max_steps_goes_on_where_it_stopped(sets, tmp_path, stop, limits):
    first, trainer = fit(sets / "all.json", [LengthBucketing(seed=0)], max_steps=stop)
    trainer.save_checkpoint(tmp_path / "stopped.ckpt")
    rest, _ = fit(sets / "all.json", [LengthBucketing()], checkpoint=tmp_path / "stopped.ckpt", **limits)
    assert first.batches + rest.batches == fit(sets / "all.json", [LengthBucketing(seed=0)], **limits)[0].batches


@pytest.fixture(scope="module")
def mid_epoch(sets):
    saving = ModelCheckpoint(sets / "checkpoints", "{step}", every_n_train_steps=3, save_top_k=-1)
    fit(sets / "all.json", [LengthBucketing(seed=0), saving])
    return sets / "checkpoints" / "step=3.ckpt"


def test_resuming_with_another_batch_size_starts_the_epoch_again_and_says_so(sets, mid_epoch):
    with nemo_log() as messages:
        record, _ = fit(sets / "all.json", [LengthBucketing()], loader={"batch_size": 5}, checkpoint=mid_epoch)
    assert sorted(length for batch in record.batches for length in batch) == lengths_in(sets / "all.json")
    assert any("starts epoch 0 again" in message for message in messages)


def test_a_checkpoint_resumes_without_the_callback(sets, mid_epoch):
    _, trainer = fit(sets / "all.json", [], checkpoint=mid_epoch)
    assert trainer.global_step > 3


def test_checkpoint_state_is_versioned_and_a_later_version_is_refused(sets, mid_epoch, tmp_path):
    checkpoint = torch.load(mid_epoch, weights_only=False)
    state = checkpoint["callbacks"]["LengthBucketing"]
    assert state["version"] == 1 and {type(value) for value in state.values()} == {int}
    state["version"] = 2
    torch.save(checkpoint, tmp_path / "later.ckpt")
    with pytest.raises(InputError, match="upgrade nemo_ext"):
        fit(sets / "all.json", [LengthBucketing()], checkpoint=tmp_path / "later.ckpt")


def test_a_lhotse_loader_is_left_alone_with_a_message(sets):
    loader = {"use_lhotse": True, "shuffle": False}
    with nemo_log() as messages:
        record, _ = fit(sets / "seven.json", [LengthBucketing()], loader=loader)
    assert record.batches == fit(sets / "seven.json", [], loader=loader)[0].batches
    assert any("lhotse does its own bucketing" in message for message in messages)


def test_a_stream_is_refused_at_start_up(sets):
    loader = {"is_concat": True, "concat_sampling_technique": "temperature"}
    with pytest.raises(InputError, match="ConcatDataset is a stream"):
        fit([sets / "seven.json"] * 2, [LengthBucketing()], loader=loader)


def test_a_weighted_sampler_is_refused(sets):
    model = build_model("ctc", train_ds=data(sets / "seven.json", 2))
    loader = DataLoader(model.train_dataloader().dataset, 2, sampler=WeightedRandomSampler([1, 1], 8))
    with pytest.raises(InputError, match="WeightedRandomSampler"):
        make_trainer(1, [LengthBucketing()]).fit(model, loader)


def test_a_dataset_without_durations_is_refused():
    with pytest.raises(InputError, match="RandomDataset does not give the duration"):
        make_trainer(1, [LengthBucketing()]).fit(BoringModel())


def test_listing_a_callback_twice_is_refused():
    with pytest.raises(InputError, match="Prefetch is listed twice"):
        make_trainer(1, [Prefetch(), Prefetch(depth=1)]).fit(BoringModel())


@pytest.mark.parametrize("options", [{"batch_duration": 0}, {"batch_duration": "60"}, {"num_buckets": 0}, {"seed": -1}])
def test_a_bad_option_is_named(options):
    with pytest.raises(InputError, match=next(iter(options))):
        LengthBucketing(**options)
