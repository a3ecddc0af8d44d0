"""Whether `Prefetch` fits a run, and that it never stops or changes one that it is added to."""

import random

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel
from nemo.utils.callbacks import CUDAGraphCallback
from torch.utils.data import DataLoader, Dataset

from nemo_ext import LengthBucketing, Prefetch
from nemo_ext.errors import InputError
from tests.support.logs import nemo_log
from tests.support.simulated_device_or_cuda import on_second_device
from tests.support.tiny_asr import build_model, data, make_trainer
from tests.support.toy_runs import OnDevice, Remembering, Utterances


class Asked(Exception):
    pass


def reason_in_setup(model, *callbacks, stage="fit"):
    def ask(trainer, *_, **__):
        raise Asked(Prefetch().why_not_useful(trainer))

    with pytest.raises(Asked) as asked:
        getattr(make_trainer(1, [LambdaCallback(setup=ask), *callbacks]), stage)(model)
    return asked.value.args[0]


@pytest.fixture
def graph_callback(monkeypatch):
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1")  # Which the constructor overwrites.
    return CUDAGraphCallback


@pytest.mark.parametrize(
    ("train", "validation", "stage", "reason"),
    [
        ({}, None, "fit", "num_workers=0"),
        ({"use_lhotse": True}, {}, "fit", "num_workers=0"),
        ({"num_workers": 1}, {}, "validate", "num_workers=0"),
        ({"num_workers": 1}, None, "validate", "no torch DataLoader"),
        ({}, {"num_workers": 1}, "fit", None),
        ({"num_workers": 1, "defer_setup": True}, {}, "fit", None),
    ],
)
def test_prefetch_is_of_no_use_on_a_cpu_without_workers(corpus, train, validation, stage, reason):
    sections = {} if validation is None else {"validation_ds": data(corpus, 4, **validation)}
    found = reason_in_setup(build_model("ctc", train_ds=data(corpus, 4, **train), **sections), stage=stage)
    assert found is None if reason is None else reason in found


def test_asking_builds_no_loader():
    class Late(BoringModel):
        def train_dataloader(self):
            raise AssertionError("asked before setup")

    assert reason_in_setup(Late()) is None


def test_prefetch_is_refused_beside_a_cuda_graph_callback_that_captures(graph_callback):
    assert "CUDAGraphCallback" in reason_in_setup(BoringModel(), graph_callback(12))
    assert reason_in_setup(BoringModel(), graph_callback(-1)) is None
    with pytest.raises(InputError, match="CUDAGraphCallback captures in global mode"):
        make_trainer(1, [Prefetch(), graph_callback(12)]).fit(BoringModel())


def test_bucketing_is_refused_beside_it_too(graph_callback):
    with pytest.raises(InputError, match="CUDAGraphCallback needs batches of one shape"):
        make_trainer(1, [LengthBucketing(), graph_callback(12)]).fit(BoringModel())


class Drawing(Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        return random.random()


def draws_of_a_run(callbacks, model, **options):
    """Each batch's numbers, and one that the step draws from Python's generator."""
    seen = []

    def note(trainer, model, batch, index):
        seen.append((float(batch[0].double().sum()), random.random()))

    trainer = make_trainer(1, [*callbacks, LambdaCallback(on_train_batch_start=note)], limit_val_batches=0, **options)
    random.seed(0)
    trainer.fit(model)
    return seen


@pytest.mark.slow
@on_second_device
def test_a_dataset_without_workers_keeps_its_turn_at_the_global_generator(device):
    def draws(callbacks):
        loader = DataLoader(Drawing(), collate_fn=lambda numbers: torch.tensor(numbers, dtype=torch.float32))
        return draws_of_a_run(callbacks, Remembering(lambda: loader), strategy=OnDevice(device))

    assert draws([Prefetch()]) == draws([])


@pytest.mark.slow
def test_a_lhotse_sampler_that_truncates_at_random_keeps_its_turn_at_the_global_generator(corpus):
    def draws(callbacks):
        section = data(corpus, 2, use_lhotse=True, num_workers=1, truncate_duration=0.3)
        return draws_of_a_run(callbacks, build_model("ctc", train_ds=section), max_steps=6)

    with nemo_log() as messages:
        assert draws([Prefetch()]) == draws([])
    assert any("does not read ahead" in message for message in messages)


@pytest.mark.parametrize("persistent", [False, True])
def test_another_callback_may_look_into_the_loader_during_an_epoch(persistent):
    def batches(callbacks):
        look = lambda trainer, *_: trainer.global_step == 2 and next(iter(trainer.train_dataloader))  # noqa: E731
        model = Remembering(lambda: DataLoader(Utterances(9), num_workers=1, persistent_workers=persistent))
        make_trainer(1, [*callbacks, LambdaCallback(on_train_batch_end=look)], limit_val_batches=0).fit(model)
        return model.batches

    assert batches([Prefetch()]) == batches([])


def test_a_loader_that_was_started_before_setup_is_left_alone_with_a_message():
    estimate = LambdaCallback(setup=lambda trainer, *_, **__: trainer.estimated_stepping_batches)
    with nemo_log() as messages:
        make_trainer(1, [estimate, Prefetch()]).fit(Remembering(lambda: DataLoader(Utterances(2))))
    assert any("leaves the training loader alone" in message for message in messages)
