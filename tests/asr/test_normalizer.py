import pytest
import torch
from nemo.collections.asr.parts.preprocessing.features import normalize_batch as stock_normalize_batch

from nemo_ext import FusedNormalizer, normalize_batch
from tests.support.parity import assert_within, featurize, stock, stock_with_bounds
from tests.support.recipes import ASR
from tests.support.signals import noise, speech
from tests.support.small_model import small_model

ROW_STATISTICS = {"fixed_mean": noise(3, 5).tolist(), "fixed_std": noise(3, 5).exp().tolist()}


@pytest.mark.parametrize("kind", ["per_feature", "all_features", ROW_STATISTICS], ids=lambda kind: str(kind)[:12])
def test_all_three_results_equal_stocks_padding_included(target, kind):
    features, lengths = 3 * noise(3, 5, 77) - 8, torch.tensor([77, 40, 2])
    actual = normalize_batch(features.to(target.device), lengths.to(target.device), kind, backend=target.backend)
    torch.testing.assert_close(
        [each.cpu() for each in actual], list(stock_normalize_batch(features, lengths, kind)), atol=2e-5, rtol=1e-5
    )


def test_no_normalization_returns_the_input_as_stock_does():
    features = noise(1, 2, 3)
    result, mean, deviation = normalize_batch(x=features, seq_len=torch.tensor([3]), normalize_type="NA")
    assert result is features and mean is None and deviation is None


@pytest.mark.parametrize("normalize", ["per_feature", "all_features", None])
def test_the_module_finishes_raw_features_as_the_preprocessor_would(target, normalize):
    recipe, batch = ASR | {"normalize": normalize, "pad_to": 16, "pad_value": -2, "features": 20}, speech()
    raw, frames = featurize(stock(normalize=None, features=20, pad_value=torch.nan), *batch)
    module = FusedNormalizer(**recipe, backend=target.backend)
    actual = module(input_signal=raw.to(target.device), length=frames.to(target.device))
    assert_within([each.cpu() for each in actual], stock_with_bounds(recipe, *batch))


def test_a_model_takes_precomputed_features_once_its_target_line_changes():
    audio, lengths = speech()
    raw, frames = featurize(stock(normalize=None), audio, lengths)
    expected = small_model(fast=False).eval()(input_signal=audio, input_signal_length=lengths)
    model = small_model("model.preprocessor._target_=nemo.collections.ext.FusedNormalizer").eval()
    actual = model(input_signal=raw.transpose(1, 2).flatten(1), input_signal_length=frames * 80)
    torch.testing.assert_close(actual[:2], expected[:2], atol=1e-3, rtol=0)


def test_audio_and_misspelt_options_are_refused():
    with pytest.raises(ValueError, match="not whole frames of features=80"):
        FusedNormalizer(features=80)(input_signal=noise(1, 1601), length=torch.tensor([1601]))
    with pytest.raises(ValueError, match="no option normalise"):
        FusedNormalizer(normalise="per_feature")
