import inspect
import re
import runpy
import subprocess
import sys
from unittest import mock

import nemo
import pytest
import torch
from transformers import AutoConfig

from nemo_ext import OffloadedEasyMagpieTTSModel as Ours
from nemo_ext.errors import InputError
from nemo_ext.tts import options, stock
from nemo_ext.tts.batches import needs_codec
from tests.support.tiny_emtts import MULTI_TURN, Stock, assets, build_model, loader, make_batch, make_trainer

CODES = {"audio_codes": torch.zeros(1, 2, 3), "context_audio_codes": torch.zeros(1, 2, 0)}
TURN = {"user_audio_turn_splitted": torch.zeros(1, 320)}


@pytest.mark.parametrize(
    ("batch", "config", "expected"),
    [
        (CODES, {}, False),
        (CODES | {"audio": torch.zeros(1, 320)}, MULTI_TURN, False),
        ({"audio_codes": CODES["audio_codes"]}, {}, True),
        ({"context_audio_codes": CODES["context_audio_codes"]}, {}, True),
        (CODES | TURN, MULTI_TURN, True),
        (CODES | TURN, {"use_multiturn_dataset": True}, False),
        (CODES | TURN, {"condition_on_user_speech": True}, False),
        (CODES | {"user_audio_turn_splitted": None}, MULTI_TURN, False),
        (CODES | {"user_audio_turn_splitted": torch.zeros(0, 320)}, MULTI_TURN, False),
    ],
)
def test_a_batch_needs_the_codec_for_missing_codes_or_a_user_turn_that_is_listened_to(batch, config, expected):
    assert needs_codec(batch, config) is expected


@pytest.mark.parametrize("key", ["use_user_speaking_token", "phoneme_tokenizer", "phoneme_as_text_prob"])
def test_an_option_that_is_not_implemented_is_refused_by_name(key):
    with pytest.raises(InputError, match=rf"model\.{key}: .*not implemented"):
        build_model(Ours, **MULTI_TURN, **{key: 1})


def test_no_option_that_is_refused_as_unknown_is_one_that_this_nemos_model_reads():
    source = inspect.getsource(Stock) + inspect.getsource(Stock.__base__)
    refused = options.NOT_IMPLEMENTED + options.NOT_IMPLEMENTED_IN_RECIPES
    assert not set(refused) & set(re.findall(r"\w+", source))


def test_those_options_are_accepted_when_they_are_off():
    assert options.is_multi_turn(build_model(Ours, **MULTI_TURN, **dict.fromkeys(options.NOT_IMPLEMENTED, 0)).cfg)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"offload": False}, "model.offload is False; give a mapping with any of: codec, validation_models"),
        ({"offload": {"codecs": True}}, "model.offload.codecs is not an option"),
        ({"offload": {"codec": "yes"}}, "model.offload.codec is 'yes'; give true or false"),
        ({"eval_models": {"asr": 3}}, "model.eval_models.asr is 3; give a model name or a path"),
        ({**MULTI_TURN, "train_ds": {"use_lhotse": False}}, "set model.train_ds.use_lhotse=true"),
        ({"train_ds": {"load_normalized_text_percent": 0.5}}, "model.train_ds.load_normalized_text_percent"),
        (
            {"train_ds": {"dataset": {"context_audio_shuffle_batch_prob": 0.1}}},
            "model.train_ds.dataset.context_audio_sh",
        ),
        ({"validation_ds": {"challenging_texts_path": "a.txt"}}, "model.validation_ds.challenging_texts_path"),
        ({"recompute": "always"}, "model.recompute='always' is not valid"),
        ({"activation_budget": "1GiB", "lean_steps": False}, "need the lean steps, but model.lean_steps is false"),
    ],
)
def test_a_bad_option_is_named(given, message):
    with pytest.raises(InputError, match=message):
        build_model(Ours, **given)


def test_a_decoder_whose_config_names_bfloat16_trains_in_float32_and_speaks_from_its_file(tmp_path):
    AutoConfig.from_pretrained(assets() / "decoder", dtype="bfloat16").save_pretrained(tmp_path / "decoder")
    given = {"transformer_hf_backend": str(tmp_path / "decoder"), "optim": {"_target_": "torch.optim.Adam", "lr": 1e-4}}
    assert build_model(Stock, **given).decoder.norm.weight.dtype == torch.bfloat16
    model = build_model(Ours, **given)
    make_trainer(tmp_path, precision="bf16-mixed").fit(model, loader([make_batch()]))
    assert (model.decoder.norm.weight != 1).all()
    model.save_to(str(tmp_path / "model.nemo"))
    restored = Ours.restore_from(str(tmp_path / "model.nemo"), map_location="cpu").eval()
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)
    assert restored.do_tts("hi", use_local_transformer=False, temperature=0.0, max_steps=5)[1] > 0


def test_conditioning_without_the_multi_turn_dataset_warns():
    with pytest.warns(UserWarning, match="model.condition_on_user_speech: no effect without"):
        build_model(Ours, condition_on_user_speech=True)


def test_the_default_validation_models_are_the_ones_stock_names():
    source = inspect.getsource(Stock.__init__).replace("'", '"')
    for name in options.eval_model_sources({"eval_models": {"asr": None}}).values():
        assert f'"{name}"' in source


@pytest.mark.parametrize(("name", "message"), [("nowhere.nemo", "does not exist"), ("speaker.nemo", "an ASRModel")])
def test_a_wrong_validation_model_is_named_when_the_trainer_sets_up(tmp_path, name, message):
    model = build_model(Ours, run_val_inference=True, eval_models={"asr": str(assets() / name)})
    with pytest.raises(InputError, match=f"model.eval_models.asr: .*{name}.*{message}"):
        make_trainer(tmp_path).fit(model, loader([make_batch()]))


@pytest.mark.slow
def test_converting_a_config_imports_neither_torch_nor_nemo():
    code = "import sys, nemo_ext.cli.convert.emtts; sys.exit(bool({'torch', 'nemo'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 0


def test_an_older_nemo_is_told_that_tts_needs_3_0():
    with mock.patch.object(nemo, "__version__", "2.7.3"), pytest.raises(InputError, match=r"TTS needs NeMo 3\.0"):
        runpy.run_path(stock.__file__)
