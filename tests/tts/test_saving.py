"""Weights and .nemo files pass between stock and our class."""

import pytest
import torch
from nemo.core.classes import ModelPT

from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.cli.convert.checkpoints import convert
from nemo_ext.cli.convert.emtts import to_fast, to_stock
from nemo_ext.errors import InputError
from tests.support.simulated_device_or_cuda import on_second_device
from tests.support.tiny_emtts import CONVERTER, MULTI_TURN, Stock, build_model, loader, make_batch, make_trainer
from tests.support.tiny_emtts_on_device import auxiliary_models, trainer_on


def assert_same_weights(one, other):
    torch.testing.assert_close(one.state_dict(), other.state_dict(), rtol=0, atol=0, check_device=False)


def trained(kind, folder, **options):
    model = build_model(kind, **options)
    make_trainer(folder).fit(model, loader([make_batch()]))
    return model


@pytest.mark.parametrize(("source", "target"), [(Ours, Stock), (Stock, Ours)])
def test_weights_load_into_the_other_class(tmp_path, source, target):
    options = {"run_val_inference": True, **CONVERTER, **MULTI_TURN}
    model, other = trained(source, tmp_path, **options), build_model(target, **options)
    other.load_state_dict(model.state_dict())
    assert_same_weights(other, model)


@pytest.mark.slow
@on_second_device
def test_a_checkpoint_written_while_offloaded_restores_with_its_options(device, tmp_path):
    model = build_model(Ours, run_val_inference=True, **CONVERTER)
    trainer = trainer_on(device, tmp_path, enable_checkpointing=True)
    trainer.fit(model, loader([make_batch()]))
    restored = Ours.load_from_checkpoint(trainer.checkpoint_callback.best_model_path, map_location="cpu")
    assert restored.run_val_inference
    assert_same_weights(restored, model)


def test_restoring_opens_neither_the_validation_models_nor_the_training_data(tmp_path):
    gone = str(tmp_path / "gone.nemo")
    data = {"use_lhotse": True, "volume_norm": False, "dataset": {"shar_path": gone, "batch_size": 1}}
    model = build_model(Ours, run_val_inference=True, use_utmos=True, eval_models={"asr": gone}, train_ds=None)
    model.cfg.train_ds = data
    model.save_to(str(tmp_path / "model.nemo"))
    restored = ModelPT.restore_from(str(tmp_path / "model.nemo"), map_location="cpu")
    assert type(restored) is Ours
    assert set(auxiliary_models(restored)) == {"codec"}
    assert (restored.run_val_inference, restored.use_utmos, restored.cfg.train_ds) == (True, True, data)


def test_convert_goes_both_ways_and_keeps_the_weights(tmp_path):
    model = trained(Ours, tmp_path, offload={"codec": False})
    model.save_to(str(tmp_path / "ours.nemo"))
    for source, to, kind in (("ours", "stock", Stock), ("stock", "fast", Ours)):
        convert(tmp_path / f"{source}.nemo", tmp_path / f"{to}.nemo", to=to)
        restored = ModelPT.restore_from(str(tmp_path / f"{to}.nemo"), map_location="cpu")
        assert type(restored) is kind
        assert not {"offload", "eval_models"} & set(restored.cfg)
        assert_same_weights(restored, model)


def test_convert_refuses_to_make_a_stock_model_of_a_multi_turn_one(tmp_path):
    build_model(Ours, **MULTI_TURN).save_to(str(tmp_path / "ours.nemo"))
    with pytest.raises(InputError, match="cannot reproduce use_multiturn_dataset, condition_on_user_speech"):
        convert(tmp_path / "ours.nemo", tmp_path / "stock.nemo", to="stock")
    assert not (tmp_path / "stock.nemo").exists()


def test_converting_to_stock_does_not_swap_the_validation_models_silently():
    config = {
        "target": "nemo.collections.ext.OffloadedEasyMagpieTTSModel",
        "run_val_inference": True,
        "eval_models": {"asr": "mine.nemo", "whisper": "unused"},
    }
    with pytest.warns(UserWarning, match=r"cannot use eval_models\.asr, so run_val_inference is now off"):
        to_stock(config)
    assert config == {"target": f"{Stock.__module__}.{Stock.__name__}", "run_val_inference": False}


def test_a_stock_model_with_multi_turn_options_is_not_converted():
    with pytest.raises(InputError, match="sets use_multiturn_dataset"):
        to_fast({"target": f"{Stock.__module__}.{Stock.__name__}", "use_multiturn_dataset": True})


@pytest.mark.parametrize("edit", [to_fast, to_stock])
def test_other_configs_are_left_alone(edit):
    config = {"target": "nemo.collections.asr.models.EncDecCTCModel", "offload": 1}
    edit(config)
    assert config == {"target": "nemo.collections.asr.models.EncDecCTCModel", "offload": 1}
