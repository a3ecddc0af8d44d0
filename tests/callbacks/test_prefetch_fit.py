"""Whether `Prefetch` fits a run, as a callback that adds it during `setup` would ask."""

import pytest
from lightning.pytorch.callbacks import LambdaCallback
from lightning.pytorch.demos.boring_classes import BoringModel
from nemo.utils.callbacks import CUDAGraphCallback

from nemo_ext import Prefetch
from nemo_ext.errors import InputError
from tests.support.tiny_asr import build_model, data, make_trainer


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
