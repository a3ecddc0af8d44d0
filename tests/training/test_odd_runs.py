"""Runs with untrue durations, with nothing for a callback to do, or that end abnormally."""

import math

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel
from lightning.pytorch.utilities.exceptions import _TunerExitException
from torch.utils.data import ConcatDataset, DataLoader, Subset

from nemo_ext import ExactEvaluation, LengthBucketing, Prefetch, Prefetcher, SpecAugmentSchedule
from nemo_ext.errors import InputError
from tests.support.evaluation_sets import read_entries, write_entries
from tests.support.logs import nemo_log
from tests.support.tiny_asr import build_model, data, make_trainer
from tests.support.toy_runs import Remembering, Utterances


def said(text, messages):
    return sum(text in message for message in messages)


def with_sixth_duration(corpus, folder, duration):
    entries = read_entries(corpus)[:8]
    entries[0]["duration"], entries[5]["duration"] = 99, duration  # NeMo leaves the first out.
    manifest = write_entries(folder / "odd.json", entries)
    return build_model("ctc", train_ds=data(manifest, 4, max_duration=None if duration == math.inf else 50)), entries[5]


@pytest.mark.parametrize(
    ("duration", "shown", "batch_duration"),
    [(0, "0", 2), (-1, "-1", 2), (None, "null", 2), (math.nan, "NaN", None), (math.inf, "Infinity", None)],
)
def test_a_duration_that_is_not_the_length_is_refused_by_its_row(corpus, tmp_path, duration, shown, batch_duration):
    model, row = with_sixth_duration(corpus, tmp_path, duration)
    with pytest.raises(InputError) as refused:
        make_trainer(1, [LengthBucketing(batch_duration)]).fit(model)
    assert f"row 6 of the manifest ({row['audio_filepath']}) has duration {shown}" in str(refused.value)


def test_the_row_is_found_inside_subsets_and_concatenations(corpus, tmp_path):
    model, _ = with_sixth_duration(corpus, tmp_path, 0)
    whole = model.train_dataloader().dataset
    loader = DataLoader(ConcatDataset([Subset(whole, [0, 1]), Subset(whole, [2, 4])]), 2)
    with pytest.raises(InputError, match="row 6 of"):
        make_trainer(1, [LengthBucketing(2)]).fit(model, loader)


def test_a_zero_duration_in_batches_of_a_fixed_size_is_a_warning(corpus, tmp_path):
    trainer = make_trainer(1, [LengthBucketing()])
    with nemo_log() as messages:
        trainer.fit(with_sixth_duration(corpus, tmp_path, 0)[0])
    assert trainer.global_step == 2 and said("row 6 of the manifest", messages) == 1


@pytest.mark.parametrize("validation", [{}, {"validation_ds": data(None, 4)}])
def test_a_fit_with_no_validation_data_trains_and_says_that_nothing_is_evaluated(corpus, validation):
    trainer = make_trainer(1, [ExactEvaluation(), Prefetch()], limit_train_batches=1, num_sanity_val_steps=1)
    with nemo_log() as messages:
        trainer.fit(build_model("ctc", trainer, train_ds=data(corpus, 2), **validation))
    assert trainer.global_step == 1
    assert said("ExactEvaluation has nothing to do", messages) == 1 and not said("alone", messages)


def test_each_callback_says_once_that_it_is_on_or_that_it_never_acted(corpus):
    trainer = make_trainer(1, [ExactEvaluation(), LengthBucketing(), Prefetch()], limit_val_batches=1)
    model = build_model("ctc", trainer, validation_ds=data(corpus, 2))
    with nemo_log() as messages:
        for _ in range(2):
            trainer.validate(model, verbose=False)
        make_trainer(1, [Prefetch()]).predict(BoringModel())
    for text in ("ExactEvaluation is on", "LengthBucketing has nothing to do:", "Prefetch has nothing to do:"):
        assert said(text, messages) == 1
    assert not said("ExactEvaluation has nothing", messages)


def test_the_training_loader_is_not_evaluated_when_an_evaluation_sets_it_up(corpus):
    estimate = LambdaCallback(on_sanity_check_start=lambda trainer, _: trainer.estimated_stepping_batches)
    options = {"limit_train_batches": 1, "limit_val_batches": 1, "num_sanity_val_steps": 1}
    trainer = make_trainer(1, [ExactEvaluation(), estimate], **options)
    trainer.fit(build_model("ctc", trainer, train_ds=data(corpus, 2), validation_ds=data(corpus, 2)))
    assert type(trainer.train_dataloader) is DataLoader


def test_callbacks_that_are_added_during_setup_act(corpus):
    def add(trainer, *_, **__):
        trainer.callbacks.extend([Prefetch(), ExactEvaluation(), LengthBucketing()])

    trainer = make_trainer(1, [LambdaCallback(setup=add)], limit_train_batches=1, limit_val_batches=1)
    trainer.fit(build_model("ctc", trainer, train_ds=data(corpus, 2), validation_ds=data(corpus, 2)))
    for loader in (trainer.train_dataloader, trainer.val_dataloaders):
        assert isinstance(loader, Prefetcher) and hasattr(type(loader.loader), "is_dummy")


def test_a_loader_that_the_model_builds_in_its_setup_is_bucketed():
    def batches(model):
        make_trainer(1, [LengthBucketing(seed=0)]).fit(model)
        return model.batches

    loader, late = DataLoader(Utterances(24), 4), Remembering(lambda: None)
    late.setup = lambda stage: setattr(late, "make_loader", lambda: loader)
    assert batches(late) == batches(Remembering(lambda: loader))


def changeable_state(model, trainer):
    """The names of all attributes and hooks, with the values that callbacks set."""
    owners = [model.loss, model.wer, trainer._data_connector, trainer.fit_loop.epoch_loop]
    return (
        [sorted(name for name, value in vars(owner).items() if callable(value)) for owner in owners],
        (len(model.loss._forward_hooks), model.loss.config_reduction, model.wer.distributed_available_fn),
        (model.spec_augmentation.sampler.strength, "max_steps" in model.cfg.optim.sched, model.validation_step_outputs),
    )


@pytest.mark.parametrize("error", [ZeroDivisionError, _TunerExitException])  # NeMo's time limit raises the second.
@pytest.mark.parametrize("hook", ["setup", "on_train_batch_start", "on_validation_batch_end"])
def test_a_run_that_ends_abnormally_leaves_the_model_as_a_normal_end_does(corpus, hook, error):
    def fail(*_, **__):
        raise error

    def state_after(*failing):
        ours = [Prefetch(), ExactEvaluation(), LengthBucketing(), SpecAugmentSchedule([0], [0.25])]
        trainer = make_trainer(1, [*ours, *failing], limit_train_batches=1, limit_val_batches=1)
        options = {
            "spec_augment": {"_target_": "nemo.collections.ext.FastSpecAugment", "backend": "torch"},
            "optim": {"sched": {"name": "CosineAnnealing"}},
            "ctc_reduction": "mean_volume",
        }
        model = build_model("ctc", trainer, train_ds=data(corpus, 2), validation_ds=data(corpus, 2), **options)
        if failing and error is not _TunerExitException:
            with pytest.raises(error):
                trainer.fit(model)
        else:
            trainer.fit(model)
        return changeable_state(model, trainer)

    assert state_after(LambdaCallback(**{hook: fail})) == state_after()
