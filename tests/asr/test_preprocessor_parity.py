import random

import librosa
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.parity import (
    assert_parity,
    assert_within,
    featurize,
    float64_features,
    fused,
    rms,
    stock,
    stock_with_bounds,
)
from tests.support.recipes import ASR, PREPROCESSORS
from tests.support.signals import noise, padded, speech, valid_cells
from tests.support.slow_targets import slow_in_the_interpreter
from tests.support.targets import Target

target = slow_in_the_interpreter()


@pytest.mark.parametrize("name", PREPROCESSORS)
def test_every_recipe_matches_stock(target, name):
    recipe = PREPROCESSORS[name]
    assert_parity(target, recipe, *speech(sample_rate=recipe["sample_rate"]))


def test_nearly_all_normalized_cells_are_far_inside_the_bound(target):
    audio, lengths = speech(["seven three nine"])
    errors = (featurize(fused(target), audio, lengths)[0] - featurize(stock(), audio, lengths)[0]).abs()
    assert errors.quantile(0.999) <= 3e-4


@pytest.mark.parametrize(
    "name",
    [
        "conformer-ctc",
        "streaming-conformer",
        "fastpitch-de-22k",
        "fastpitch-de-44k",
        "aligner",
        "fastpitch-22k",
        "ssl-tts",
    ],
)
def test_on_upsampled_speech_we_are_no_further_from_float64_than_stock(target, name):
    recipe, narrow = PREPROCESSORS[name], speech(["seven three nine"], 8000)[0][0].numpy()
    batch = padded([torch.from_numpy(librosa.resample(narrow, orig_sr=8000, target_sr=recipe["sample_rate"]))])
    ours, theirs = (featurize(module, *batch)[0] for module in (fused(target, recipe), stock(recipe)))
    truth = float64_features(recipe, *batch, theirs)
    assert rms(ours - truth) <= 1.1 * rms(theirs - truth)


@st.composite
def kernel_options(draw):
    n_fft = draw(st.sampled_from([64, 128, 256, 512]))
    return {
        "window_size": None,
        "window_stride": None,
        "n_fft": n_fft,
        "n_window_size": draw(st.integers(n_fft // 3, n_fft)),
        "n_window_stride": 2 * draw(st.integers(10, n_fft // 2)),
        "window": draw(st.sampled_from(["hann", "hamming", "blackman", "bartlett"])),
        "features": draw(st.integers(2, n_fft // 8)),
        "normalize": draw(st.sampled_from(["per_feature", "all_features", None])),
        "preemph": draw(st.sampled_from([0.97, 0.0, None])),
        "lowfreq": draw(st.sampled_from([0, 300])),
        "highfreq": draw(st.sampled_from([None, 7000])),
        "log_zero_guard_type": draw(st.sampled_from(["add", "clamp"])),
        "log_zero_guard_value": draw(st.sampled_from([2**-24, 1e-3, "tiny", "eps"])),
        "mag_power": draw(st.sampled_from([1.0, 2.0])),
        "exact_pad": draw(st.booleans()),
        "pad_to": draw(st.sampled_from([0, 1, 7, 16])),
        "pad_value": draw(st.sampled_from([0, -11.5])),
        "mel_norm": draw(st.sampled_from(["slaney", None])),
    }


@settings(max_examples=15, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(recipe=kernel_options(), lengths=st.lists(st.integers(0, 3000), max_size=2), longest=st.integers(1100, 3000))
def test_any_options_and_lengths_match_stock(target, recipe, lengths, longest):
    assert_parity(target, recipe, *padded([0.1 * noise(length, seed=length) for length in [*lengths, longest]]))


@pytest.mark.parametrize(
    "changes",
    [{"frame_splicing": 3}, {"mag_power": 1.5}, {"n_fft": 400}, {"n_fft": 401}, {"log_zero_guard_value": 0.0}],
    ids=str,
)
def test_options_without_a_kernel_match_stock_on_the_torch_path(changes):
    assert_parity(Target("auto", "cpu"), ASR | changes, *speech())


def test_features_without_a_logarithm_match_stock(target):
    actual, expected = (
        featurize(module, *speech())[0]
        for module in (fused(target, log=False, normalize=None), stock(log=False, normalize=None))
    )
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-9)


def test_the_linear_spectrum_matches_stock():
    audio, lengths = speech()
    actual, expected = (module.featurizer(audio, lengths, linear_spec=True) for module in (fused(), stock()))
    torch.testing.assert_close(actual, expected, rtol=2e-3, atol=1e-7)


def test_narrowband_augmentation_matches_stock_given_the_same_rng(target):
    audio, lengths = speech(["one"] * 4)
    options = {"nb_augmentation_prob": 0.5, "dither": 0, "normalize": None}
    actual, expected = (
        featurize(module.train(), audio, lengths)[0]
        for module in (fused(target, **options, rng=random.Random(1)), stock(**options, rng=random.Random(1)))
    )
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0)
    assert not torch.equal(actual[0], actual[1])


def test_dither_raises_silence_as_far_as_stock_does(target):
    torch.manual_seed(0)
    audio, lengths, options = torch.zeros(1, 48000), torch.tensor([48000]), {"dither": 1e-2, "normalize": None}
    actual, expected = (
        featurize(module.train(), audio.clone(), lengths)[0][..., :-1]
        for module in (fused(target, **options), stock(**options))
    )
    assert (actual - expected).mean().abs() < 0.05
    assert (actual.mean(2) - expected.mean(2)).abs().max() < 0.45


def test_a_loaded_window_and_filterbank_take_effect(target):
    audio, lengths = speech()
    ours, theirs = fused(target, normalize=None), stock(normalize=None)
    featurize(ours, audio, lengths)
    state = {"featurizer.window": torch.hamming_window(400), "featurizer.fb": theirs.filter_banks.flip(1) + 1e-4}
    assert ours.state_dict().keys() == theirs.state_dict().keys() == state.keys()
    ours.load_state_dict(state)
    theirs.load_state_dict(state)
    torch.testing.assert_close(featurize(ours, audio, lengths), featurize(theirs, audio, lengths), atol=2e-3, rtol=0)


def test_settings_changed_at_run_time_take_effect(target):
    audio, lengths = speech()
    module = fused(target, dither=0.1, pad_to=64).train()
    noisy, frames = featurize(module, audio, lengths)
    assert noisy.shape[2] % 64 == 0
    assert not noisy.masked_select(~valid_cells(frames, noisy.shape[2])).any()
    module.featurizer.dither, module.featurizer.pad_to, module.featurizer.normalize = 0.0, 0, "NA"
    assert_within(featurize(module, audio, lengths), stock_with_bounds(ASR | {"normalize": "NA"}, audio, lengths))


@pytest.mark.parametrize("mode", ["autocast", "inference", "default dtype"])
def test_ambient_modes_change_nothing(target, mode):
    audio, lengths = speech()
    expected = stock_with_bounds(ASR, audio, lengths)
    if mode == "default dtype":
        torch.set_default_dtype(torch.bfloat16)
    try:
        with torch.autocast(target.device, enabled=mode == "autocast"), torch.inference_mode(mode == "inference"):
            actual = featurize(fused(target), audio, lengths)
    finally:
        torch.set_default_dtype(torch.float32)
    assert actual[0].dtype == torch.float32
    assert_within(actual, expected)


def test_the_attributes_that_nemo_reads_are_stocks():
    ours, theirs = fused(exact_pad=True), stock(exact_pad=True)
    for name in ("sample_rate", "hop_length", "n_fft", "stft_pad_amount", "win_length", "nfilt"):
        assert getattr(ours.featurizer, name) == getattr(theirs.featurizer, name)
    assert (ours._sample_rate, ours.hop_length) == (theirs._sample_rate, theirs.hop_length)
    assert ours.featurizer.get_seq_len(torch.tensor(999)) == theirs.featurizer.get_seq_len(torch.tensor(999))
    assert not hasattr(ours, "log")  # streaming would change its silence value
