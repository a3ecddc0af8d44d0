"""Whether the fused preprocessor computes what the installed stock one does."""

from typing import Any

import torch
from nemo.collections.asr.parts.preprocessing.features import FilterbankFeatures
from torch import Tensor

from nemo_ext.ops.backend import noise
from nemo_ext.ops.log_mel import KERNEL_SET
from nemo_ext.ops.normalize.options import ALL_FEATURES, EPSILON, PER_FEATURE
from nemo_ext.switch.checks.rounding import has_coarse_products
from nemo_ext.switch.guard import shallow_copy, stock_twin
from nemo_ext.switch.watch import Watch, full_name

# The bounds of docs/asr.md.
_RAW_BOUND, _BOUND_TIMES_DEVIATION = 2e-3, 2e-5
_COARSE_PRODUCTS_FACTOR = 10  # stock's mel product may then round both its factors to bfloat16
_FRAMES = 24
_LIVE = ("dither", "pad_to", "_rng")


def watch(module: Any) -> Watch:
    if not module.is_switched:  # It calls its featurizer, which has a guard of its own.
        return Watch({"": module}, (*_LIVE, "featurizer"))
    return Watch({"": module, "the featurizer that this is a copy of": module.running_featurizer}, _LIVE)


def unsupported_reason(module: Any, watch: Watch) -> str | None:
    """Ours differs from stock on purpose in these cases, so the switch leaves them to stock."""
    if not module.is_switched:
        return None
    featurizer = module.running_featurizer
    if type(featurizer) is not FilterbankFeatures:
        return f"its featurizer is a {full_name(type(featurizer))}, not NeMo's own"
    if featurizer.use_grads:
        return "use_grads is on, and ours passes no gradient to the audio"
    if featurizer.nb_augmentation_prob > 0:
        return "stock draws nb_augmentation_prob from a generator of its own, which ours would not follow"
    if featurizer.pad_to == "max":
        return "pad_to='max' makes stock cut long rows short, and ours does not"
    return "it has no window" if featurizer.window is None else None


def kernel_failure(module: Any, device: torch.device) -> str | None:
    return KERNEL_SET.failure(module.backend, device) if module.is_switched else None


def compare(module: Any, *, watch: Watch, device: torch.device, backend: str) -> None:
    """Compare the features of noise, in eval mode."""
    module, featurizer = shallow_copy(module), shallow_copy(module.running_featurizer)  # Other threads may be using it.
    vars(featurizer).pop("forward", None)
    module.featurizer, featurizer.training = featurizer, False
    kind, fixed = module.normalization(device)
    audio, lengths = _noise_batch(featurizer, fixed, device)
    stock = stock_twin(module)
    stock.dtype_sentinel_tensor = audio[:0]
    with torch.no_grad():
        actual, frames = module.fused_features(audio, lengths)
        expected, expected_frames = type(stock).forward(stock, input_signal=audio, length=lengths)
        featurizer.normalize = None
        raw, _ = type(stock).forward(stock, input_signal=audio, length=lengths)

    if actual.shape != expected.shape or not frames.equal(expected_frames):
        raise AssertionError(
            f"features of shape {tuple(actual.shape)} and lengths {frames.tolist()}, "
            f"where stock's are {tuple(expected.shape)} and {expected_frames.tolist()}"
        )
    # Without the logarithm, the bound is relative.
    relative = 2 * torch.finfo(actual.dtype).eps + (0 if featurizer.log else _RAW_BOUND)
    bounds = _bounds(kind, fixed, raw, frames) + relative * expected.abs()
    errors = (actual.float() - expected).abs()
    is_same = (actual == expected.to(actual.dtype)) | (actual.isnan() & expected.isnan())
    if (is_wrong := ~(is_same | (errors <= bounds))).any():
        raise AssertionError(f"features differ from stock's by up to {errors[is_wrong].max():.3g}")


def _noise_batch(featurizer: Any, fixed: Tensor | None, device: torch.device) -> tuple[Tensor, Tensor]:
    """A full row and a padded one. With fixed statistics stock takes only as many rows as they describe."""
    rows = 2 if fixed is None else fixed.shape[1] // (featurizer.fb.shape[1] * max(featurizer.frame_splicing, 1))
    samples = featurizer.n_fft + _FRAMES * featurizer.hop_length
    lengths = torch.full((rows,), samples, device=device)
    lengths[1:] -= 5 * featurizer.hop_length + 1
    is_padding = torch.arange(samples, device=device) >= lengths.unsqueeze(1)
    return (0.1 * noise(rows, samples, device=device)).masked_fill(is_padding, 0), lengths


def _bounds(kind: int, fixed: Tensor | None, raw: Tensor, frames: Tensor) -> Tensor:
    """The error allowed in each band of each row, `[batch, bands, 1]`."""
    bounds = torch.full_like(raw[:, :, :1], _RAW_BOUND)
    if fixed is not None:
        bounds /= fixed[1].view_as(bounds).clamp(max=1)
    elif kind in (PER_FEATURE, ALL_FEATURES):
        deviations = [row[:, :count].std(1, keepdim=True) for row, count in zip(raw, frames.tolist(), strict=True)]
        bounds += _BOUND_TIMES_DEVIATION / (torch.stack(deviations) + EPSILON)
    return bounds * _COARSE_PRODUCTS_FACTOR if has_coarse_products(raw.device) else bounds
