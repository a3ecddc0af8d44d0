"""Whatever `convert --to stock` writes runs on stock."""

import contextlib

import pytest
import torch
from hypothesis import HealthCheck, assume, example, given, settings
from hypothesis import strategies as st
from nemo.collections.asr.models import ASRModel
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor, SpectrogramAugmentation

from nemo_ext import FastSpecAugment, FusedMelPreprocessor
from nemo_ext.cli.convert.checkpoints import convert
from nemo_ext.cli.convert.config import to_stock
from nemo_ext.errors import InputError
from nemo_ext.replacements import BY_FEATURE, EMTTS_TARGET, STOCK_EMTTS_TARGETS
from tests.support.signals import noise
from tests.support.small_model import quiet_trainer
from tests.support.tiny_asr import WIDTH, build_model, data

FIXED = {"fixed_mean": [0.0] * WIDTH, "fixed_std": [1.0] * WIDTH}
FRONT_END = {
    "sample_rate": [16000, 16000.0],
    "features": [WIDTH, float(WIDTH)],
    "frame_splicing": [1, 1.0],
    "normalize": ["all_features", "NA", None, True, 1, False, "fixed_mean fixed_std", {"fixed_mean": [0]}, FIXED],
    "window": ["hamming", "bartlett", "blackman", None, "ones"],
    "n_fft": [None, False, 512, 401],
    "n_window_size": [None, False],
    "preemph": [None, False, 0.5],
    "highfreq": [None, False, 7000],
    "log": [True, None, 1],
    "log_zero_guard_value": ["tiny", "eps", 1],
    "dither": [None, 0, 1e-5],
    "pad_to": [0, -1, 7, 16, "max"],
    "exact_pad": [True, None],
    "mag_power": [1, 1.5],
    "mel_norm": [None, 1, "slaney"],
    "nb_augmentation_prob": [0, 0.5, 1],
    "nb_max_freq": [4000, 9000.0],
    "rng": [None, 3],
    "backend": ["torch"],
}
MASKS = {
    "freq_masks": [0, 2],
    "freq_width": [0, 3, 99],
    "time_masks": [0, 2],
    "time_width": [0, 5, 999, 0.1, 1.0],
    "rect_masks": [0, 2],
    "rect_freq": [3, 99],
    "rng": [None, 3],
    "mask_value": [0, -1.5, "mean"],
    "use_vectorized_spec_augment": [False, None, 1],
    "legacy_mode": [True, False, None],
    "inplace": [True],
    "backend": ["torch"],
    "sampling": ["stock", "balanced"],
    "time_mask_rate": [None, 0.04],
    "probability": [1, 1.0, 0.5],
    "time_warp": [0, 3],
}


def options_from(table):
    return st.fixed_dictionaries({}, optional={name: st.sampled_from(values) for name, values in table.items()})


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=20, derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
@given(front_end=options_from(FRONT_END), masks=options_from(MASKS))
@example(front_end={"normalize": True, "dither": None, "features": float(WIDTH), "nb_augmentation_prob": 1}, masks={})
@example(front_end={}, masks={"legacy_mode": True, "freq_masks": 2, "freq_width": 99, "rect_masks": 1, "rect_freq": 99})
def test_a_file_for_stock_trains_a_step_and_transcribes_a_batch_on_stock(corpus, tmp_path, front_end, masks):
    try:
        FusedMelPreprocessor(**front_end), FastSpecAugment(**masks)
    except InputError:
        assume(False)
    sections = {
        "preprocessor": front_end | {"_target_": BY_FEATURE["front_end"].target},
        "spec_augment": masks | {"_target_": BY_FEATURE["spec_augment"].target},
    }
    ours = build_model("ctc", **sections).eval()
    ours.save_to(tmp_path / "ours.nemo")
    is_beyond = front_end.get("normalize") == FIXED or front_end.get("pad_to") == "max"
    is_beyond |= front_end.get("window", "hann") in (None, "ones")
    with pytest.raises(InputError, match=r"preprocessor\.\w+=") if is_beyond else contextlib.nullcontext():
        convert(tmp_path / "ours.nemo", tmp_path / "stock.nemo", "stock", drop_augmentation=True)
    if is_beyond:
        return
    stock = ASRModel.restore_from(tmp_path / "stock.nemo").eval()
    assert type(stock.preprocessor) is AudioToMelSpectrogramPreprocessor
    assert type(stock.spec_augmentation) is SpectrogramAugmentation
    batch = {"input_signal": 0.1 * noise(2, 8000), "length": torch.tensor([8000, 5000])}
    torch.testing.assert_close(stock.preprocessor(**batch), ours.preprocessor(**batch), atol=2e-3, rtol=2e-3)
    assert len(stock.transcribe(list(batch["input_signal"]), batch_size=2, verbose=False)) == 2
    stock.set_trainer(trainer := quiet_trainer(max_steps=1))
    stock.setup_training_data(data(corpus, 2))
    trainer.fit(stock.train())
    assert trainer.global_step == 1


FRONT_END_NAMES = [
    BY_FEATURE["front_end"].target,
    *BY_FEATURE["front_end"].stock_targets,
    "nemo_ext.FusedMelPreprocessor",
]


@pytest.mark.parametrize("target", FRONT_END_NAMES)
def test_a_value_is_respelt_or_refused_whichever_class_the_config_names(target):
    converted = to_stock({"preprocessor": {"_target_": target, "normalize": True}})["preprocessor"]
    assert converted["normalize"] is None and converted["_target_"] in BY_FEATURE["front_end"].stock_targets
    with pytest.raises(InputError, match=r"preprocessor\.normalize=\{'fixed_mean'"):
        to_stock({"preprocessor": {"_target_": target, "normalize": FIXED}}, drop_augmentation=True)


def test_the_options_of_our_tts_class_are_dropped():
    config = {"target": EMTTS_TARGET, "recompute": True, "activation_budget": 0.5, "offload": {}}
    assert to_stock(config) == {"target": STOCK_EMTTS_TARGETS[0]}


def test_what_stock_runs_under_its_own_name_is_left_alone():
    config = {
        "spec_augment": {"_target_": BY_FEATURE["spec_augment"].stock_targets[1], "rect_masks": 2, "mask_value": 1}
    }
    assert to_stock(config) == config
