"""Whether the fused preprocessor computes what a given stock one does."""

from contextlib import ExitStack
from typing import Any

import torch
from nemo.collections.asr.modules import AudioToMelSpectrogramPreprocessor
from nemo.collections.asr.parts.preprocessing.features import FilterbankFeatures
from torch import Tensor

from nemo_ext.ops.normalize.options import ALL_FEATURES, EPSILON, PER_FEATURE
from nemo_ext.ops.probe_tools import noise
from nemo_ext.plumbing.attributes import overridden

# The bounds of docs/parity.md.
_RAW_BOUND, _BOUND_TIMES_DEVIATION = 2e-3, 2e-5
_COARSE_PRODUCTS_FACTOR = 10  # stock's mel product may then round both its factors to bfloat16
_FRAMES = 24


def why_features_would_change(stock: AudioToMelSpectrogramPreprocessor, model: Any) -> str | None:
    """The deliberate difference from stock, if any, that `model`'s job would meet."""
    featurizer = stock.featurizer
    if type(featurizer) is not FilterbankFeatures:
        return f"its featurizer is a {type(featurizer).__name__}, not NeMo's own"
    if featurizer.use_grads:
        return "use_grads is on, and ours passes no gradient to the audio"
    if featurizer.nb_augmentation_prob > 0:
        return "stock draws nb_augmentation_prob from a generator of its own, which ours would not follow"
    if featurizer.pad_to == "max":
        return "pad_to='max' makes stock cut long rows short, and ours does not"
    precision = getattr(getattr(model, "_trainer", None), "precision", None)
    if precision in ("16-true", "bf16-true") and featurizer.fb.dtype == torch.float32:
        return f"precision={precision} rounds stock's window and filters, and ours stay float32"
    return None


def check_same_features(ours: AudioToMelSpectrogramPreprocessor, stock: AudioToMelSpectrogramPreprocessor) -> None:
    """Raise AssertionError unless both give the same features for noise in eval mode, on the device of `ours`."""
    audio, lengths = _noise_batch(ours.featurizer)
    with torch.no_grad(), ExitStack() as stack:
        for module in (ours.featurizer, stock.featurizer):
            stack.enter_context(overridden(module, "training", False))
        # Lightning may have moved or cast only one of the two.
        stack.enter_context(overridden(stock, "dtype_sentinel_tensor", audio[:0]))
        for name in ("window", "fb"):
            buffer = _before_rounding(getattr(stock.featurizer, name), getattr(ours.featurizer, name))
            stack.enter_context(overridden(stock.featurizer, name, buffer))

        actual, frames = ours.forward(input_signal=audio, length=lengths)
        expected, expected_frames = stock.forward(input_signal=audio, length=lengths)
        with overridden(stock.featurizer, "normalize", None):
            raw, _ = stock.forward(input_signal=audio, length=lengths)

    if actual.shape != expected.shape or not frames.equal(expected_frames):
        raise AssertionError(
            f"features of shape {tuple(actual.shape)} and lengths {frames.tolist()}, "
            f"where stock's are {tuple(expected.shape)} and {expected_frames.tolist()}"
        )
    # Without the logarithm, the bound is relative.
    relative = 2 * torch.finfo(actual.dtype).eps + (0 if ours.featurizer.log else _RAW_BOUND)
    bounds = _bounds(ours.featurizer, raw, frames) + relative * expected.abs()
    errors = (actual.float() - expected).abs()
    is_same = (actual == expected.to(actual.dtype)) | (actual.isnan() & expected.isnan())
    if (is_wrong := ~(is_same | (errors <= bounds))).any():
        raise AssertionError(f"features differ from stock's by up to {errors[is_wrong].max():.3g}")


def _noise_batch(featurizer: Any) -> tuple[Tensor, Tensor]:
    """A full row and a padded one. With fixed statistics stock takes only as many rows as they describe."""
    fixed, features = featurizer.fixed_statistics, featurizer.fb.shape[1] * max(featurizer.frame_splicing, 1)
    rows = 2 if fixed is None else fixed.shape[1] // features
    samples, device = featurizer.n_fft + _FRAMES * featurizer.hop_length, featurizer.fb.device
    lengths = torch.full((rows,), samples, device=device)
    lengths[1:] -= 5 * featurizer.hop_length + 1
    is_padding = torch.arange(samples, device=device) >= lengths.unsqueeze(1)
    return (0.1 * noise(rows, samples, device=device)).masked_fill(is_padding, 0), lengths


def _before_rounding(stock: Tensor, ours: Tensor) -> Tensor:
    stock = stock.to(ours.device)
    return ours if ours.to(stock.dtype).equal(stock) else stock


def _bounds(featurizer: Any, raw: Tensor, frames: Tensor) -> Tensor:
    """The error allowed in each band of each row, `[batch, bands, 1]`."""
    bounds = torch.full_like(raw[:, :, :1], _RAW_BOUND)
    if featurizer.fixed_statistics is not None:
        bounds /= featurizer.fixed_statistics[1].view_as(bounds).clamp(max=1)
    elif featurizer.normalize_kind in (PER_FEATURE, ALL_FEATURES):
        deviations = [row[:, :count].std(1, keepdim=True) for row, count in zip(raw, frames.tolist(), strict=True)]
        bounds += _BOUND_TIMES_DEVIATION / (torch.stack(deviations) + EPSILON)
    return bounds * _COARSE_PRODUCTS_FACTOR if _allows_coarse_products() else bounds


def _allows_coarse_products() -> bool:
    try:
        return torch.get_float32_matmul_precision() != "highest"
    except RuntimeError:  # it was set through `fp32_precision`, and torch will not translate
        return True
