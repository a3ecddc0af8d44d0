"""Inputs on which stock crashes or returns rounding noise."""

import copy
import inspect
import io
import pickle
import warnings

import librosa
import lightning.pytorch as pl
import pytest
import torch
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor, SpectrogramAugmentation

from nemo_ext import FastSpecAugment, FusedMelPreprocessor
from nemo_ext.ops import log_mel
from tests.support.parity import assert_within, featurize, fused, stock, stock_with_bounds
from tests.support.recipes import ASR
from tests.support.signals import float64_log_mel, noise, padded, speech
from tests.support.slow_targets import slow_in_the_interpreter

target = slow_in_the_interpreter()


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [(FusedMelPreprocessor, AudioToMelSpectrogramPreprocessor), (FastSpecAugment, SpectrogramAugmentation)],
)
def test_every_stock_argument_keeps_its_place_and_default(ours, theirs):
    ours, theirs = (
        [(each.name, each.default) for each in inspect.signature(cls.__init__).parameters.values()]
        for cls in (ours, theirs)
    )
    assert ours[: len(theirs)] == theirs


def test_casting_the_module_rounds_only_the_output(target):
    audio, lengths = speech()
    expected = stock_with_bounds(ASR, audio, lengths)
    module = fused(target).to(torch.bfloat16)
    features, _ = featurize(module, audio, lengths)
    assert features.dtype == torch.bfloat16
    torch.testing.assert_close(features.float(), expected[0], atol=2e-3, rtol=2**-7)
    assert {buffer.dtype for buffer in module.state_dict().values()} == {torch.float32}
    assert_within(featurize(module.float(), audio, lengths), expected)


@pytest.mark.parametrize("seconds", [1, 10])
def test_silence_normalizes_to_exactly_zero(target, seconds):
    features, _ = featurize(
        fused(target, features=16), torch.zeros(1, 16000 * seconds), torch.tensor([16000 * seconds])
    )
    assert not features.any()


def test_upsampled_telephone_speech_does_not_depend_on_its_batch(target):
    row = torch.from_numpy(librosa.resample(speech(["six two"], 8000)[0][0].numpy(), orig_sr=8000, target_sr=16000))
    alone, (frames,) = featurize(fused(target), *padded([row]))
    together, _ = featurize(fused(target), *padded([noise(30000), row]))
    # The kernels do the same arithmetic for a row wherever it is; torch's sums depend on the shape.
    atol = 2e-3 if target.backend == "torch" or target.device == "cuda" else 0
    torch.testing.assert_close(together[1, :, :frames], alone[0, :, :frames], atol=atol, rtol=0)


@pytest.mark.parametrize("padding", [0.5, torch.nan])
@pytest.mark.parametrize("changes", [{"preemph": None}, {}, {"preemph": None, "exact_pad": True}], ids=str)
def test_padding_is_never_read(target, padding, changes):
    assert_within(
        featurize(fused(target, **changes), *speech(padding=padding)), stock_with_bounds(ASR | changes, *speech())
    )


def test_a_row_of_one_frame_gives_zeros(target):
    features, frames = featurize(fused(target), noise(3, 1600), torch.tensor([160, 319, 1600]))
    assert frames.tolist() == [1, 1, 10]
    assert not features[:2].any()


def test_training_leaves_the_audio_untouched_and_takes_no_gradient(target):
    audio = noise(2, 1600).to(target.device).requires_grad_()
    features, _ = featurize(fused(target, dither=0.1).train(), audio, torch.tensor([1600, 900]))
    assert torch.equal(audio.cpu(), noise(2, 1600))
    assert not features.requires_grad


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module)), saved_and_loaded])
def test_a_copy_is_independent(target, clone):
    original = fused(target, dither=0.1).train()
    assert_within(featurize(clone(original).eval(), *speech()), stock_with_bounds(ASR, *speech()))
    assert original.featurizer.training


def test_fixed_statistics_broadcast_over_the_batch(target):
    audio, lengths = speech()
    mean, deviation = noise(80) - 8, noise(80, seed=1).abs() + 1
    features, frames = featurize(
        fused(target, normalize={"fixed_mean": mean.tolist(), "fixed_std": deviation.tolist()}), audio, lengths
    )
    raw, _ = featurize(stock(normalize=None), audio, lengths)
    for row, length in enumerate(frames):
        expected = (raw[row, :, :length] - mean[:, None]) / deviation[:, None]
        torch.testing.assert_close(features[row, :, :length], expected, atol=2e-3, rtol=0)
        assert not features[row, :, length:].any()


def test_a_misspelt_normalize_stays_off_with_a_suggestion():
    with pytest.warns(UserWarning, match="did you mean 'per_feature'"):
        module = fused(normalize="per_features")
    assert_within(featurize(module, *speech()), stock_with_bounds(ASR | {"normalize": None}, *speech()))


@pytest.mark.parametrize("normalize", ["NA", "None", None, False])
def test_the_recipes_spellings_of_none_give_no_warning(normalize):
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        assert fused(normalize=normalize).featurizer.normalize == normalize


def test_lengths_outside_the_tensor_are_clamped(target):
    audio = noise(2, 16000)
    actual = featurize(fused(target), audio, torch.tensor([32000, -160]))
    assert_within(actual, stock_with_bounds(ASR, audio, torch.tensor([16000, 0])))


@pytest.mark.parametrize("dtype", [torch.int32, torch.float32])
def test_lengths_of_other_dtypes_work(target, dtype):
    audio, lengths = speech()
    assert_within(featurize(fused(target), audio, lengths.to(dtype)), stock_with_bounds(ASR, audio, lengths))


def test_one_length_for_three_rows_is_refused(target):
    with pytest.raises(ValueError, match="3 rows need as many lengths"):
        featurize(fused(target), noise(3, 1600), torch.tensor([1600]))


@pytest.mark.parametrize(("shape", "expected"), [((1, 0), (1, 80, 0)), ((0, 1600), (0, 80, 11))])
def test_empty_input_gives_an_empty_result(target, shape, expected):
    features, frames = featurize(fused(target), torch.zeros(shape), torch.full(shape[:1], shape[1]))
    assert features.shape == expected
    assert frames.tolist() == [0] * shape[0]


def test_audio_shorter_than_a_hop_gives_one_frame_of_padding(target):
    features, frames = featurize(fused(target, pad_value=-3), noise(1, 1), torch.tensor([1]))
    assert frames.tolist() == [0]
    assert torch.equal(features, torch.full((1, 80, 1), -3.0))


def test_int16_audio_is_scaled(target):
    audio, lengths = speech()
    pcm = (audio * 32767).short()
    expected = stock_with_bounds(ASR | {"normalize": None}, pcm / 32768, lengths)
    assert_within(featurize(fused(target, normalize=None), pcm, lengths), expected)


def test_rounded_audio_warns_once():
    log_mel._warn_of_rounded_audio.cache_clear()
    audio, lengths = speech()
    with pytest.warns(UserWarning, match="reached the front end as torch.bfloat16") as caught:
        featurize(fused(), audio.bfloat16(), lengths)
        featurize(fused(), audio.bfloat16(), lengths)
    assert len(caught) == 1


def test_narrowband_works_without_n_fft_and_follows_the_seed(target):
    def narrowed_rows(seed):
        pl.seed_everything(seed)
        module = fused(target, n_fft=None, features=16, nb_augmentation_prob=0.5, normalize=None).train()
        return (featurize(module, noise(12, 480), torch.full((12,), 480))[0][:, -1, 1] < -16).tolist()

    assert narrowed_rows(0) == narrowed_rows(0) != narrowed_rows(1)


@pytest.mark.parametrize("window", ["none", None])
def test_no_window_means_a_rectangular_one(target, window):
    audio, module = noise(1, 3200), fused(target, window=window, normalize=None)
    expected = float64_log_mel(audio[0], torch.ones(400), stock().filter_banks, 512, 160)
    torch.testing.assert_close(
        featurize(module, audio, torch.tensor([3200]))[0][0, :, :20].double(), expected, atol=2e-3, rtol=0
    )


def test_pad_to_max_pads_and_never_truncates(target):
    module = fused(target, pad_to="max", features=8)
    assert featurize(module, noise(1, 1600), torch.tensor([1600]))[0].shape[2] == 1670
    features, frames = featurize(module, noise(1, 270_000), torch.tensor([270_000]))
    assert (features.shape[2], frames.item()) == (1688, 1687)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"window": "han"}, "window='han'.*hann"),
        ({"n_fft": 256}, "n_fft=256 is shorter than the 400-sample window"),
        ({"n_window_size": 400}, "window_size=0.025 and n_window_size=400 are both set"),
        ({"n_window_stride": 160}, "window_stride=0.01 and n_window_stride=160 are both set"),
        ({"window_size": None}, "give window_size in seconds or n_window_size"),
        ({"log_zero_guard_type": "max"}, "log_zero_guard_type"),
        ({"log_zero_guard_value": "small"}, "log_zero_guard_value"),
        ({"exact_pad": True, "window_stride": 0.0101}, "exact_pad needs an even"),
        ({"features": 0}, "features=0"),
        ({"features": "80"}, "features='80'.*without quotes"),
        ({"sample_rate": "16k"}, "sample_rate='16k'"),
        ({"pad_to": "longest"}, "pad_to='longest'"),
        ({"lowfreq": 9000}, "lowfreq=9000"),
        ({"rng": "x"}, "rng='x'"),
        ({"normalize": {"fixed_mean": [0], "fixed_std": [1]}}, "80 values each"),
    ],
)
def test_bad_options_are_refused_by_name_at_construction(changes, message):
    with pytest.raises(ValueError, match=message):
        fused(**changes)


@pytest.mark.parametrize(("changes", "message"), [({"highfreq": 8100}, "Nyquist"), ({"features": 256}, "are empty")])
def test_empty_filters_give_a_warning(changes, message):
    with pytest.warns(UserWarning, match=message):
        fused(**changes)
