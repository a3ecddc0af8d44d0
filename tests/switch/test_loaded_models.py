"""`accelerate` and `convert`, asked for more than their defaults."""

import pytest
import torch
from nemo.collections.asr.models import ASRModel, EncDecClassificationModel
from omegaconf import OmegaConf

from nemo_ext import accelerate
from nemo_ext.cli.convert.config import to_fast, to_stock
from nemo_ext.cli.main import main
from nemo_ext.errors import InputError
from nemo_ext.replacements import BY_FEATURE
from nemo_ext.training.manifests.manifest import read_manifest
from tests.support.tiny_asr import WIDTH, build_model
from tests.switch.jobs import MASKS, batch_of, our_modules, packed_passes
from tests.switch.test_changes import ADAPTER

FAST_MASKS = MASKS | {"_target_": BY_FEATURE["spec_augment"].target}


def test_one_call_gives_a_loaded_model_everything_and_the_same_transcripts(corpus, tmp_path):
    model, files = build_model("tdt", spec_augment=MASKS), [str(each.audio) for each in read_manifest(corpus)][:4]
    expected = [each.text for each in model.transcribe(files, verbose=False)]
    assert our_modules(accelerate(model)) == {"front_end", "spec_augment"}
    accelerate(model, modules="all").save_to(tmp_path / "model.nemo")
    for each in (model, ASRModel.restore_from(tmp_path / "model.nemo")):
        assert our_modules(each) == set(BY_FEATURE)
        assert [hypothesis.text for hypothesis in each.transcribe(files, verbose=False)] == expected


@pytest.mark.parametrize(("modules", "message"), [(["joint"], "has no joint"), ("encodr", "did you mean 'encoder'")])
def test_a_module_that_is_named_must_exist(modules, message):
    with pytest.raises(InputError, match=message):
        accelerate(build_model("ctc"), modules=modules)


def test_accelerate_reads_an_old_section():
    model = build_model("ctc")
    options = {name: value for name, value in model.cfg.preprocessor.items() if name != "_target_"}
    model.preprocessor._cfg = OmegaConf.create({"cls": model.cfg.preprocessor._target_, "params": options})
    assert accelerate(model).cfg.preprocessor == {"_target_": BY_FEATURE["front_end"].target, **options}


def test_convert_takes_every_module_there_and_back(tmp_path):
    stock, fast, back = (str(tmp_path / f"{name}.nemo") for name in ("stock", "fast", "back"))
    build_model("tdt", spec_augment=MASKS).save_to(stock)
    assert main(["convert", stock, fast, "--to", "fast", "--modules", "all"]) == 0
    assert main(["convert", fast, back, "--to", "stock"]) == 0
    assert [our_modules(ASRModel.restore_from(path)) for path in (fast, back)] == [set(BY_FEATURE), set()]


def test_a_converted_model_whose_head_averages_over_padded_frames_gives_stocks_output(tmp_path):
    stock, fast = (str(tmp_path / f"{name}.nemo") for name in ("stock", "fast"))
    config = build_model("ctc").cfg
    head = {"_target_": "nemo.collections.asr.modules.ConvASRDecoderClassification", "feat_in": WIDTH, "num_classes": 3}
    sections = {"preprocessor": config.preprocessor, "encoder": config.encoder, "decoder": head, "labels": list("abc")}
    EncDecClassificationModel(OmegaConf.create(sections)).save_to(stock)
    assert main(["convert", stock, fast, "--to", "fast", "--modules", "all"]) == 0
    audio, lengths, *_ = batch_of()
    with packed_passes() as passes, torch.no_grad():
        models = (EncDecClassificationModel.restore_from(path, map_location="cpu").eval() for path in (stock, fast))
        expected, actual = (model(input_signal=audio, input_signal_length=lengths) for model in models)
    assert len(passes) == 1
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_convert_refuses_a_named_module_that_the_model_lacks():
    with pytest.raises(InputError, match="no stock joint"):
        to_fast(OmegaConf.to_container(build_model("ctc").cfg), modules=["encoder", "joint"])


def test_adapters_in_our_encoder_survive_the_conversion_to_stock(tmp_path):
    fast, stock = (str(tmp_path / f"{name}.nemo") for name in ("fast", "stock"))
    model = build_model("ctc", encoder={"_target_": BY_FEATURE["encoder"].target})
    model.add_adapter("encoder:extra", OmegaConf.create(ADAPTER))
    model.save_to(fast)
    assert main(["convert", fast, stock, "--to", "stock"]) == 0
    restored = ASRModel.restore_from(stock, map_location="cpu")
    assert not our_modules(restored) and restored.get_enabled_adapters() == ["extra"]
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("options", [{"time_warp": 5}, {"mask_value": "mean"}, {"rect_masks": 5, "mask_value": -5}])
def test_augmentation_that_stock_lacks_is_refused_or_dropped_on_request(options):
    config, name = {"spec_augment": FAST_MASKS | options}, list(options)[-1]
    with pytest.raises(InputError, match=f"spec_augment.{name}=.*--drop-augmentation"):
        to_stock(config)
    with pytest.warns(UserWarning, match=f"Dropped spec_augment.{name}"):
        dropped = to_stock(config, drop_augmentation=True)
    assert dropped == {"spec_augment": MASKS | {key: value for key, value in options.items() if key != name}}


def test_dropping_augmentation_never_drops_what_inference_uses():
    with pytest.raises(InputError, match=r"preprocessor\.window"):
        to_stock({"preprocessor": {"_target_": BY_FEATURE["front_end"].target, "window": None}}, drop_augmentation=True)
