"""One notion of a number for every option: any real number, and no bool."""

import inspect
import math

import numpy as np
import pytest
import torch
from nemo.collections.asr.modules import SpectrogramAugmentation

from nemo_ext import FastSpecAugment, FusedMelPreprocessor, FusedNormalizer
from nemo_ext.errors import InputError
from tests.support.parity import assert_within, featurize, stock_with_bounds
from tests.support.signals import noise, speech

FRONT_END = {
    **{"sample_rate": 16000, "window_size": 0.025, "window_stride": 0.01, "n_fft": 512, "preemph": 0.97},
    **{"features": 40, "lowfreq": 20, "highfreq": 7000.0, "log_zero_guard_value": 1e-5, "dither": 1e-5, "pad_to": 16},
    **{"frame_splicing": 1, "pad_value": -1.5, "mag_power": 2.0, "nb_augmentation_prob": 0.5, "nb_max_freq": 4000},
    "mel_norm": 1.0,
}
IN_SAMPLES = {"window_size": None, "window_stride": None, "n_window_size": 400, "n_window_stride": 160}
MASKS = {
    **{"freq_masks": 2, "time_masks": 3, "freq_width": 5, "time_width": 0.1, "mask_value": -1.5},
    **{"rect_masks": 1, "rect_time": 5, "rect_freq": 4, "rng": 3},
}
EXTRAS = {"max_masked_share": 0.5, "time_mask_rate": 0.04, "probability": 0.9, "time_warp": 3}
NUMERIC = [
    *((FusedMelPreprocessor, name) for name in (*FRONT_END, "n_window_size", "n_window_stride", "rng")),
    *((FusedNormalizer, name) for name in FRONT_END if name != "mel_norm"),
    *((FastSpecAugment, name) for name in MASKS | EXTRAS),
]
BATCH = {"input_spec": noise(3, 20, 90), "length": torch.tensor([90, 90, 90])}


def in_numpy(options):
    kinds = {int: np.int32, float: np.float32}
    return {name: kinds.get(type(value), lambda same: same)(value) for name, value in options.items()}


@pytest.mark.parametrize("cls", [FusedMelPreprocessor, FastSpecAugment])
def test_every_numeric_option_is_tried_here(cls):
    parameters = inspect.signature(cls.__init__).parameters.values()
    numeric = {each.name for each in parameters if "int" in str(each.annotation) or "float" in str(each.annotation)}
    assert numeric == {name for owner, name in NUMERIC if owner is cls}


@pytest.mark.parametrize("value", [True, np.True_, "1", [1], 1j], ids=repr)
def test_what_is_no_real_number_is_refused_by_name(value):
    for cls, name in NUMERIC:
        with pytest.raises(InputError, match=f"^{name}="):
            cls(**{name: value})


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_only_a_fill_may_be_infinite_or_nan(value):
    for cls, name in NUMERIC:
        if name not in ("pad_value", "mask_value", "nb_max_freq", "mel_norm"):
            with pytest.raises(InputError, match=f"^{name}="):
                cls(**{name: value})
    results = []
    for cls in (FastSpecAugment, SpectrogramAugmentation):
        torch.manual_seed(0)
        results.append(cls(freq_masks=2, mask_value=value)(**BATCH))
    torch.testing.assert_close(*results, equal_nan=True)
    padded, _ = FusedNormalizer(pad_value=value)(input_signal=noise(1, 1, 3), length=torch.tensor([2]))
    torch.testing.assert_close(padded[0, 0, 2].item(), value, equal_nan=True)


@pytest.mark.parametrize("recipe", [FRONT_END, FRONT_END | IN_SAMPLES], ids=["seconds", "samples"])
def test_numpy_numbers_build_the_front_end_that_pythons_do(recipe):
    module = FusedMelPreprocessor(**in_numpy(recipe)).eval()
    assert_within(featurize(module, *speech()), stock_with_bounds(recipe, *speech()))
    features, _ = FusedNormalizer(**in_numpy(recipe))(input_signal=noise(1, 120), length=torch.tensor([120]))
    assert features.shape == (1, 40, 16)


@pytest.mark.parametrize("options", [MASKS, MASKS | {"time_width": 9}, MASKS | EXTRAS | {"sampling": "balanced"}])
def test_numpy_numbers_draw_the_masks_that_pythons_do(options):
    results = []
    for each in (options, in_numpy(options)):
        torch.manual_seed(0)
        results.append(FastSpecAugment(**each)(**BATCH))
    assert torch.equal(*results) and (results[0] == -1.5).any()


def test_fixed_statistics_take_numpy_and_refuse_bools():
    module = FusedNormalizer({"fixed_mean": np.ones(2), "fixed_std": [np.float32(2), np.int64(2)]})
    assert module(input_signal=torch.full((1, 2, 1), 5.0), length=torch.tensor([1]))[0].flatten().tolist() == [2, 2]
    with pytest.raises(InputError, match="lists of numbers"):
        FusedNormalizer({"fixed_mean": [0, 0], "fixed_std": [2.0, True]})


@pytest.mark.parametrize(("cls", "name"), [(FusedMelPreprocessor, "log"), (FastSpecAugment, "legacy_mode")])
def test_false_in_quotes_does_not_pass_for_true(cls, name):
    with pytest.raises(InputError, match=f"{name}='false'"):
        cls(**{name: "false"})
