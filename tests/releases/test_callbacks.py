"""Callbacks that releases 1 and 2 pickled open with their options, and run as new ones do.

Commits 66e4a62 and 27c1570 each wrote a `callbacks.pickle` of what `new_callbacks` returns.
"""

import pickle
from pathlib import Path

import pytest
from lightning.pytorch.callbacks import LambdaCallback

import nemo_ext
from tests.support.tiny_asr import build_model, data, make_trainer
from tests.switch.jobs import MASKS, our_modules


def new_callbacks(release):
    return [
        nemo_ext.FastFrontEnd("torch", {"time_warp": 3}),
        nemo_ext.SpecAugmentSchedule([0, 10], [0, 0.5]),
        nemo_ext.LengthBucketing(6.0, 2, 5),
        nemo_ext.ExactEvaluation(),
        nemo_ext.Prefetch(3),
        nemo_ext.OffloadAuxiliaryModels(codec=False),
        *([] if release == "v1" else [nemo_ext.Accelerate(encoder=False, joint=False)]),
    ]


def run_with(callbacks, corpus):
    """Each batch's lengths, the validation loss and the swapped modules."""
    lengths = []
    spy = LambdaCallback(on_train_batch_start=lambda trainer, model, batch, index: lengths.append(batch[1].tolist()))
    trainer = make_trainer(1, [*callbacks, spy], limit_train_batches=3)
    model = build_model("ctc", trainer, spec_augment=MASKS, train_ds=data(corpus, 4), validation_ds=data(corpus, 5))
    trainer.fit(model)
    return lengths, trainer.callback_metrics["val_loss"].item(), our_modules(model)


@pytest.mark.parametrize("release", ["v1", "v2"])
def test_pickled_callbacks_run_as_new_ones_with_the_same_options(release, corpus):
    stored = pickle.loads((Path(__file__).with_name(release) / "callbacks.pickle").read_bytes())
    new = new_callbacks(release)
    assert list(map(type, stored)) == list(map(type, new))
    assert (stored[4].depth, stored[5]._switches) == (3, {"codec": False})  # A run on a CPU shows neither.
    assert run_with(stored, corpus) == run_with(new, corpus)


def test_a_pickled_switch_that_swaps_no_module_trains(corpus):
    """Commit 7070901 pickled an `Accelerate` with these options, before it had the feature `timing`."""
    stored = pickle.loads((Path(__file__).with_name("v2") / "accelerate.pickle").read_bytes())
    new = nemo_ext.Accelerate(front_end=False, spec_augment=False, encoder=False)
    assert run_with([stored], corpus) == run_with([new], corpus)


def test_a_training_loader_that_prefetch_wrapped_still_yields_its_batches():
    """Commit 27c1570 pickled `trainer.train_dataloader` after a fit on six ones, in batches of two."""
    loader = pickle.loads((Path(__file__).with_name("v2") / "training_loader.pickle").read_bytes())
    assert [batch.tolist() for batch in loader] == [[[1], [1]]] * 3


def test_an_old_path_tells_a_program_where_to_import_from():
    from nemo_ext.callbacks.length_bucketing import LengthBucketing

    with pytest.raises(TypeError, match="import from nemo_ext itself"):
        LengthBucketing(batch_duration=300)
