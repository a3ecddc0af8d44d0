"""Stock's results, and the bounds within which ours must match them."""

import math
import random

import torch
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor, SpectrogramAugmentation

from nemo_ext import FastSpecAugment, FusedMelPreprocessor
from tests.support.recipes import ASR
from tests.support.signals import float64_log_mel, valid_cells
from tests.support.targets import Target

RAW_BOUND = 2e-3
AUTO = Target("auto", "cpu")


def fused(target=AUTO, recipe=ASR, **changes):
    return FusedMelPreprocessor(**recipe | changes, backend=target.backend).to(target.device).eval()


def stock(recipe=ASR, **changes):
    return AudioToMelSpectrogramPreprocessor(**recipe | changes).eval()


def featurize(module, audio, lengths):
    device = module.filter_banks.device
    features, frames = module(input_signal=audio.to(device), length=lengths.to(device))
    return features.cpu(), frames.cpu()


def exported(module, path):
    module.export(str(path))
    if path.suffix == ".ts":
        return torch.jit.load(path)
    import onnxruntime

    session = onnxruntime.InferenceSession(path)
    return lambda audio, lengths: [
        torch.from_numpy(each) for each in session.run(None, {"input_signal": audio.numpy(), "length": lengths.numpy()})
    ]


def stock_with_bounds(recipe, audio, lengths):
    """Stock's features and lengths, and the error allowed in each cell: none in the padding."""
    features, frames = featurize(stock(recipe), audio, lengths)
    is_valid = valid_cells(frames, features.shape[2])
    bounds = torch.full_like(features, RAW_BOUND)
    if recipe.get("normalize", "per_feature") in ("per_feature", "all_features"):
        raw = featurize(stock(recipe, normalize=None), audio, lengths)[0].double()
        for row, length in enumerate(frames.tolist()):
            if length > 1:
                bounds[row] += 2e-5 / (raw[row, :, :length].std(dim=1, keepdim=True) + 1e-5)
    return features, frames, bounds * is_valid


def float64_features(recipe, audio, lengths, padded_like):
    """The truth for a setting of `PREPROCESSORS`, with the padding of `padded_like`."""
    settings, truth = stock(recipe).featurizer, padded_like.double()
    clamps, guard = settings.log_zero_guard_type == "clamp", settings.log_zero_guard_value
    for row, length in enumerate(lengths):
        sizes = (settings.window, settings.fb, settings.n_fft, settings.hop_length)
        values = float64_log_mel(
            audio[row, :length], *sizes, settings.preemph or 0, settings.mag_power, 0 if clamps else guard
        )
        values = values.clamp(min=math.log(guard))
        if settings.normalize == "per_feature":
            values = (values - values.mean(1, keepdim=True)) / (values.std(1, keepdim=True) + 1e-5)
        truth[row, :, : values.shape[1]] = values
    return truth


def rms(errors):
    return errors.double().square().mean().sqrt().item()


def assert_within(actual, expected):
    (features, frames), (stock_features, stock_frames, bounds) = actual, expected
    assert features.shape == stock_features.shape
    assert frames.dtype == stock_frames.dtype
    assert frames.tolist() == stock_frames.tolist()
    excess = (features - stock_features).abs() - bounds
    assert (excess <= 0).all(), f"over the bound by {excess.max()}"


def assert_parity(target, recipe, audio, lengths):
    assert_within(featurize(fused(target, recipe), audio, lengths), stock_with_bounds(recipe, audio, lengths))


def assert_same_masks(target, recipe, features, lengths, *, seed=0, **ours_only):
    """Same cells within each row, padding untouched, and both generators left where stock leaves them."""
    outcomes = []
    for build in (
        SpectrogramAugmentation,
        lambda **options: FastSpecAugment(**options, **ours_only, backend=target.backend),
    ):
        rng = random.Random(seed)
        torch.manual_seed(seed)
        result = build(**recipe, rng=rng)(
            input_spec=features.to(target.device, copy=True), length=lengths.to(target.device)
        )
        outcomes.append((result.cpu(), rng.random(), torch.rand(1, device=target.device).item()))
    (expected, *stock_state), (actual, *our_state) = outcomes
    assert torch.equal(actual, expected.where(valid_cells(lengths, features.shape[2]), features))
    assert our_state == stock_state
