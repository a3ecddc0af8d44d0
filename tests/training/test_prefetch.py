import itertools

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, ModelCheckpoint
from lightning.pytorch.demos.boring_classes import BoringModel, RandomDataset
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.utilities import CombinedLoader
from torch import distributed
from torch.utils.data import DataLoader, IterableDataset

from nemo_ext import ExactEvaluation, LengthBucketing, Prefetch, Prefetcher
from nemo_ext.errors import InputError
from tests.support.logs import nemo_log
from tests.support.ranks import on_ranks
from tests.support.tiny_asr import build_model, data, make_trainer
from tests.training.test_prefetcher import prefetch_threads

pytestmark = pytest.mark.timeout(300)

NOISE = {"augmentor": {"white_noise": {"prob": 1.0, "min_level": -40, "max_level": -20}}}


@pytest.fixture(autouse=True)
def _seed_variables_are_restored(monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "0")
    monkeypatch.setenv("PL_SEED_WORKERS", "0")


def trained_weights(world_size, corpus, callbacks, loader, **options):
    pl.seed_everything(3, workers=True, verbose=False)
    trainer = make_trainer(world_size, callbacks, max_epochs=2, num_sanity_val_steps=1, **options)
    sections = {
        "train_ds": data(corpus, 4, shuffle=True, **loader),
        "validation_ds": data(corpus, 12, num_workers=loader["num_workers"]),
    }
    model = build_model("ctc", trainer, encoder={"dropout": 0.1}, **sections)
    trainer.fit(model)
    return model.state_dict()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loader", "options"),
    [
        ({"num_workers": 2, **NOISE}, {}),
        ({"num_workers": 0, **NOISE}, {}),
        (
            {"num_workers": 1, "use_lhotse": True, "force_iterable_dataset": True, "shard_seed": 0},
            {"limit_train_batches": 1},
        ),
    ],
)
def test_final_weights_equal_those_without_prefetch(corpus, loader, options):
    with_prefetch = trained_weights(1, corpus, [Prefetch()], loader, **options)
    torch.testing.assert_close(with_prefetch, trained_weights(1, corpus, [], loader, **options), rtol=0, atol=0)
    assert not prefetch_threads()


def run_all(world_size, corpus):
    weights = [trained_weights(world_size, corpus, each, {"num_workers": 1, **NOISE}) for each in ([Prefetch()], [])]
    return {"weights": weights, "gathered state": state_after_two_batches()}


@pytest.fixture(scope="module")
def two_ranks(corpus):
    return on_ranks(2, run_all, corpus)


@pytest.mark.slow
@pytest.mark.xdist_group("prefetch")
def test_sharding_and_set_epoch_survive_on_two_ranks(two_ranks):
    for rank in two_ranks:
        torch.testing.assert_close(*rank["weights"], rtol=0, atol=0)


class Counting(IterableDataset):
    """Goes on from where the last epoch stopped, as NeMo's endless lhotse streams do."""

    def __init__(self):
        self.next = 0

    def __iter__(self):
        while True:
            self.next += 1
            yield torch.full((1, 32), float(self.next))


def first_values(callbacks, loader, checkpoint=None, **options):
    seen = []
    spy = LambdaCallback(on_train_batch_start=lambda trainer, model, batch, index: seen.append(int(batch[0, 0])))
    trainer = make_trainer(1, [spy, *callbacks], limit_val_batches=0, **options)
    trainer.fit(BoringModel(), loader, ckpt_path=checkpoint)
    return seen


def test_limit_train_batches_drops_no_more_of_a_stream_than_without_prefetch():
    def values(callbacks):
        loader = DataLoader(Counting(), batch_size=None, num_workers=1, persistent_workers=True)
        return first_values(callbacks, loader, max_epochs=3, limit_train_batches=4)

    assert values([Prefetch(depth=3)]) == values([])


class ResumableLoader(DataLoader):
    done = 0

    def __iter__(self):
        for batch in itertools.islice(super().__iter__(), self.done, None):
            self.done += 1
            yield batch

    def state_dict(self):
        return {"done": self.done}

    def load_state_dict(self, state):
        self.done = state["done"]


def test_a_stateful_loader_resumes_after_what_was_consumed(tmp_path):
    def loader():
        return ResumableLoader(torch.arange(8.0)[:, None].repeat(1, 32), num_workers=1)

    saving = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
    assert first_values([Prefetch(), saving], loader(), enable_checkpointing=True) == list(range(8))
    assert first_values([Prefetch()], loader(), tmp_path / "step=3.ckpt") == [3, 4, 5, 6, 7]


class GatheringLoader(ResumableLoader):
    """Its state holds every rank's position, so `state_dict` is a collective."""

    gathers = 0

    def state_dict(self):
        self.gathers += 1
        positions = [None] * distributed.get_world_size()
        distributed.all_gather_object(positions, self.done)
        return {"done": positions}


def state_after_two_batches():
    prefetcher = Prefetcher(GatheringLoader(range(8), num_workers=1), "cpu")
    with pytest.warns(UserWarning, match="does not read ahead of GatheringLoader"):
        batches = iter(prefetcher)
        next(batches), next(batches)
    return prefetcher.state_dict(), prefetcher.gathers


@pytest.mark.slow
@pytest.mark.xdist_group("prefetch")
def test_on_several_ranks_a_loaders_state_is_read_only_when_asked_for(two_ranks):
    assert [rank["gathered state"] for rank in two_ranks] == [({"done": [2, 2]}, 1)] * 2


@pytest.mark.parametrize("order", itertools.permutations([Prefetch, ExactEvaluation, LengthBucketing]))
def test_prefetch_is_outermost_in_any_order(corpus, order):
    trainer = make_trainer(1, [kind() for kind in order], limit_train_batches=1, limit_val_batches=1)
    trainer.fit(build_model("ctc", trainer, train_ds=data(corpus, 2), validation_ds=data(corpus, 2)))
    for loader in (trainer.train_dataloader, trainer.val_dataloaders):
        assert isinstance(loader, Prefetcher)
        assert hasattr(type(loader.loader), "is_dummy")


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_an_interrupted_fit_leaves_no_thread(error, monkeypatch):
    def interrupt(trainer, model, batch, index):
        if index == 2:
            assert prefetch_threads()
            raise error

    monkeypatch.setattr("signal.signal", lambda *_: None)  # Lightning would ignore Ctrl-C from here on.
    trainer = make_trainer(1, [Prefetch(), LambdaCallback(on_train_batch_start=interrupt)], limit_val_batches=0)
    with pytest.raises(SystemExit if error is KeyboardInterrupt else error):
        trainer.fit(BoringModel(), DataLoader(RandomDataset(32, 20), num_workers=1))
    assert not prefetch_threads()


def test_a_combined_loader_that_is_offered_again_is_not_wrapped_twice():
    trainer, combined = make_trainer(1, [Prefetch()]), CombinedLoader(DataLoader(RandomDataset(32, 2)), "sequential")
    for _ in range(2):
        trainer.validate(BoringModel(), combined, verbose=False)
        assert type(combined.flattened[0].loader) is DataLoader


def test_another_kind_of_iterable_is_left_alone_with_a_message():
    class Batches:
        def __iter__(self):
            return iter([torch.ones(1, 32)])

    with nemo_log() as messages:
        assert first_values([Prefetch()], Batches()) == [1]
    assert any("Batches alone" in message for message in messages)


def test_the_copy_is_left_to_lightning_for_a_model_that_prepares_batches_on_the_cpu():
    class Preparing(BoringModel):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch

    def device_of_batches(model):
        trainer = make_trainer(1, strategy=SingleDeviceStrategy("meta"))
        trainer.strategy.connect(model)
        return next(iter(Prefetch().wrap_loader(trainer, model.val_dataloader()))).device.type

    assert (device_of_batches(BoringModel()), device_of_batches(Preparing())) == ("meta", "cpu")


@pytest.mark.parametrize("depth", [0, 1.5, "2", True])
def test_a_bad_depth_is_named(depth):
    with pytest.raises(InputError, match="depth="):
        Prefetch(depth)


@pytest.mark.cuda
def test_training_on_a_gpu_sees_the_same_batches():
    def loader():
        return DataLoader(torch.arange(8.0)[:, None].repeat(1, 32), num_workers=1)

    assert first_values([Prefetch()], loader(), accelerator="cuda") == list(range(8))
