"""A resumed run sees exactly the batches of an unbroken one, or says why not."""

import contextlib
import itertools
import os
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import GradientAccumulationScheduler, LambdaCallback
from nemo.utils.exp_manager import configure_no_restart_validation_training_loop
from torch.utils.data import DataLoader

from nemo_ext import LengthBucketing, Prefetch
from tests.support.logs import nemo_log
from tests.support.simulated_device_or_cuda import on_second_device
from tests.support.tiny_asr import make_trainer
from tests.support.toy_runs import Endless, OnDevice, Remembering, Utterances

pytestmark = [pytest.mark.timeout(600), pytest.mark.filterwarnings("ignore")]

EXAMPLES = int(os.environ.get("RESUME_EXAMPLES", 100))
EPOCHS = 3
EARLY_HOOKS = ["setup", "on_fit_start", "on_sanity_check_start", "on_validation_start", "on_train_start"]
STOP_HOOKS = [
    "on_train_start",
    "on_train_epoch_start",
    "on_train_batch_start",
    "on_before_backward",
    "on_before_optimizer_step",
    "on_train_batch_end",
    "on_validation_start",
    "on_validation_batch_end",
    "on_validation_end",
    "on_train_epoch_end",
]


class Killed(Exception):
    pass


@dataclass(frozen=True)
class Job:
    utterances: int = 24
    batch_duration: float | None = None
    accumulation: int | dict = 1
    limit_train_batches: int | float = 1.0
    validation: tuple = ()
    max_steps: int = -1
    reload_every: int = 0
    estimates_steps_in: str | None = None
    looks_into_loader_in: str | None = None
    skips_validation_on_resume: bool = False
    prefetch: bool = False
    ours_first: bool = True


@dataclass(frozen=True)
class Stop:
    hook: str
    call: int
    manner: str  # "save" in the hook and die; "crash", or "ask" Lightning to stop, and save afterwards


jobs = st.builds(
    Job,
    utterances=st.integers(9, 26),
    batch_duration=st.sampled_from([None, 9.0]),
    accumulation=st.sampled_from([1, 2, 3, {0: 2, 1: 3}, {0: 3, 1: 1}]),
    limit_train_batches=st.sampled_from([1.0, 0.7, 3]),
    validation=st.sampled_from(
        [
            (),
            (("limit_val_batches", 0),),
            (("val_check_interval", 2),),
            (("val_check_interval", 0.5),),
            (("check_val_every_n_epoch", 2),),
            (("check_val_every_n_epoch", None), ("val_check_interval", 4)),
        ]
    ),
    max_steps=st.sampled_from([-1, 5, 100]),
    reload_every=st.integers(0, 2),
    estimates_steps_in=st.sampled_from([None, "configure_optimizers", *EARLY_HOOKS]),
    looks_into_loader_in=st.sampled_from([None, "on_train_epoch_start", "on_train_batch_end"]),
    skips_validation_on_resume=st.booleans(),
    prefetch=st.booleans(),
    ours_first=st.booleans(),
)
stops = st.builds(Stop, st.sampled_from(STOP_HOOKS), st.integers(0, 8), st.sampled_from(["save", "crash", "ask"]))


def run(job, *, seed=None, checkpoint=None, stop=None, save_to=None, batch_size=4):
    """The model, after a run that ends at `stop`, if it gets that far, with a checkpoint in `save_to`."""
    data, calls = Utterances(job.utterances), itertools.count()
    model = Remembering(lambda: DataLoader(data, batch_size, shuffle=True))

    def stop_in_turn(*_, **__):
        if next(calls) != stop.call:
            return
        if stop.manner == "ask":
            trainer.should_stop = True
            return
        if stop.manner == "save":
            trainer.save_checkpoint(save_to)
        raise Killed

    hooks = [
        (job.estimates_steps_in, lambda *_, **__: trainer.estimated_stepping_batches),
        (job.looks_into_loader_in, lambda *_: next(iter(trainer.train_dataloader), None)),
        (stop and stop.hook, stop_in_turn),
    ]
    others = [LambdaCallback(**{name: hook}) for name, hook in hooks if name not in (None, "configure_optimizers")]
    if job.estimates_steps_in == "configure_optimizers":
        configure = model.configure_optimizers
        model.configure_optimizers = lambda: trainer.estimated_stepping_batches and configure()
    is_scheduled = isinstance(job.accumulation, dict)
    others += [GradientAccumulationScheduler(job.accumulation)] if is_scheduled else []
    ours = [LengthBucketing(job.batch_duration, seed=seed), *[Prefetch()] * job.prefetch]
    trainer = make_trainer(
        callbacks=ours + others if job.ours_first else others + ours,
        max_epochs=EPOCHS,
        max_steps=job.max_steps,
        accumulate_grad_batches=1 if is_scheduled else job.accumulation,
        limit_train_batches=job.limit_train_batches,
        reload_dataloaders_every_n_epochs=job.reload_every,
        num_sanity_val_steps=1,
        **dict(job.validation),
    )
    if job.skips_validation_on_resume:
        configure_no_restart_validation_training_loop(trainer)
    with contextlib.suppress(Killed):
        trainer.fit(model, ckpt_path=checkpoint)
    if save_to and not save_to.exists():
        trainer.save_checkpoint(save_to)
    return model


@pytest.mark.slow
@settings(max_examples=EXAMPLES, derandomize=True, deadline=None, database=None)
@given(jobs, st.lists(stops, min_size=1, max_size=2))
@example(Job(estimates_steps_in="setup"), [Stop("on_train_batch_end", 7, "save")])
@example(Job(estimates_steps_in="configure_optimizers", reload_every=1), [Stop("on_train_batch_end", 7, "save")])
@example(Job(accumulation={0: 2, 1: 3}), [Stop("on_train_batch_end", 7, "save")])
@example(Job(), [Stop("on_train_batch_end", 7, "save"), Stop("on_train_epoch_start", 0, "save")])
def test_a_resumed_run_takes_the_steps_of_an_unbroken_one(job, stops):
    unbroken = run(job, seed=5)
    if job.limit_train_batches == 1 and job.max_steps != 5:
        assert sorted(itertools.chain(*unbroken.batches)) == sorted([*range(job.utterances)] * EPOCHS)
    with tempfile.TemporaryDirectory() as folder, nemo_log() as messages:
        checkpoint = None
        for number, stop in enumerate(stops):
            saved = Path(folder) / f"{number}.ckpt"
            run(job, seed=None if checkpoint else 5, checkpoint=checkpoint, stop=stop, save_to=saved)
            checkpoint = saved
        assert run(job, checkpoint=checkpoint).steps == unbroken.steps
    assert not [message for message in messages if "the checkpoint was saved" in message]


def saved_after(batches, folder, job=Job()):
    run(job, seed=5, stop=Stop("on_train_batch_end", batches - 1, "save"), save_to=folder / "saved.ckpt")
    return folder / "saved.ckpt"


def test_lightning_does_not_call_a_bucketed_loader_unresumable(tmp_path):
    checkpoint = saved_after(8, tmp_path)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(Job(), checkpoint=checkpoint)
        assert not [each for each in caught if "not resumable" in str(each.message)]
        make_trainer(max_epochs=2).fit(Remembering(lambda: DataLoader(Utterances(24), 4)), ckpt_path=checkpoint)
        assert [each for each in caught if "not resumable" in str(each.message)]


@pytest.mark.parametrize(("batches", "said"), [(8, "starts epoch 1 again"), (6, "goes on with new batches")])
@pytest.mark.parametrize("change", [{"seed": 6}, {"batch_size": 3}])
def test_a_run_that_cannot_see_the_same_batches_says_why_and_loses_no_utterance(tmp_path, batches, said, change):
    checkpoint = saved_after(batches, tmp_path)
    with nemo_log() as messages:
        resumed = run(Job(), checkpoint=checkpoint, **change)
    assert sum(said in message for message in messages) == 1
    assert sorted(itertools.chain(*resumed.batches[batches:])) == sorted([*range(24)] * 2)


def test_data_that_changes_with_the_epoch_resumes_at_its_batch(tmp_path):
    def fit(checkpoint=None, **options):
        trainer = make_trainer(
            1, [LengthBucketing(seed=0)], max_epochs=3, reload_dataloaders_every_n_epochs=1, **options
        )
        model = Remembering(lambda: DataLoader(Utterances(12 + 4 * trainer.current_epoch), 4))
        trainer.fit(model, ckpt_path=checkpoint)
        return trainer

    fit(max_steps=5).save_checkpoint(tmp_path / "saved.ckpt")
    assert fit(tmp_path / "saved.ckpt").lightning_module.steps == fit().lightning_module.steps


def test_a_second_fit_without_a_checkpoint_says_that_it_leaves_the_epoch():
    trainer = make_trainer(1, [LengthBucketing()], max_epochs=2, max_steps=2)
    model = Remembering(lambda: DataLoader(Utterances(24), 4))
    trainer.fit(model)
    trainer.fit_loop.epoch_loop.max_steps = 4
    with nemo_log() as messages:
        trainer.fit(model)
    assert any("stopped 2 batches into an epoch" in message for message in messages)


def stream_items(callbacks, folder, stop, workers, device=None):
    """What an endless stream gives a run of two epochs of five batches that was saved after `stop`."""

    def fit(checkpoint, max_steps):
        options = {} if device is None else {"strategy": OnDevice(device)}
        trainer = make_trainer(
            1, callbacks, max_epochs=2, max_steps=max_steps, limit_train_batches=5, limit_val_batches=0, **options
        )
        save = lambda *_: trainer.global_step == stop and trainer.save_checkpoint(folder / "saved.ckpt")  # noqa: E731
        trainer.callbacks += [] if checkpoint else [LambdaCallback(on_train_batch_start=save)]
        model = Remembering(lambda: DataLoader(Endless(), num_workers=workers, persistent_workers=workers > 0))
        trainer.fit(model, ckpt_path=checkpoint)
        return [item for (item,) in model.batches[stop:]]

    fit(None, stop + 1)
    return fit(folder / "saved.ckpt", -1)


@pytest.mark.parametrize("stop", [3, 4])
def test_prefetch_drops_nothing_of_a_resumed_stream_with_workers(tmp_path, stop):
    assert stream_items([Prefetch(3)], tmp_path, stop, 1) == stream_items([], tmp_path, stop, 1)


@pytest.mark.slow
@on_second_device
def test_prefetch_drops_nothing_of_a_resumed_stream_on_a_device(device, tmp_path):
    assert stream_items([Prefetch()], tmp_path, 3, 0, device) == [1, 2, 3, 4, 5, 6, 7]
