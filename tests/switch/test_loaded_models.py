"""`accelerate` and `convert`, asked for more than their defaults."""

import pytest
from nemo.collections.asr.models import ASRModel
from omegaconf import OmegaConf

from nemo_ext import accelerate
from nemo_ext.cli.convert.config import to_fast, to_stock
from nemo_ext.cli.main import main
from nemo_ext.errors import InputError
from nemo_ext.replacements import BY_FEATURE
from nemo_ext.training.manifests.manifest import read_manifest
from tests.support.tiny_asr import build_model
from tests.switch.jobs import MASKS, our_modules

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


def test_convert_leaves_the_encoder_under_a_pooling_head_unless_it_is_named():
    config = {
        "encoder": {"_target_": BY_FEATURE["encoder"].stock_targets[0]},
        "decoder": {"_target_": "SpeakerDecoder"},
    }
    assert to_fast(config) == config
    with pytest.warns(UserWarning, match="padded frames"):
        assert to_fast(config, modules=["all"]) == config
    assert to_fast(config, modules=["encoder"])["encoder"]["_target_"] == BY_FEATURE["encoder"].target
    with pytest.raises(InputError, match="no stock joint"):
        to_fast(config, modules=["joint"])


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
