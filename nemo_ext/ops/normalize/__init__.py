"""Mean and variance normalization of padded feature batches."""

from importlib import metadata
from typing import Any, NamedTuple

import torch
from torch import Tensor

from nemo_ext.errors import InputError
from nemo_ext.ops.arguments import checked_lengths
from nemo_ext.ops.backend import KERNEL_DTYPES, KernelSet, expect_close, noise
from nemo_ext.ops.custom_op import CustomOp, is_exporting, needs_gradient
from nemo_ext.ops.normalize import options, reference
from nemo_ext.ops.normalize.reference import Kernels


class Variant(NamedTuple):
    kind: int
    fills_padding: bool
    dtype: torch.dtype


def _stock_zeroes_padding() -> bool:
    """NeMo's `per_feature` zeroes padding from 3.0 on. This reads the version, because the ops never import NeMo."""
    try:
        return not metadata.version("nemo_toolkit").startswith("2.")
    except metadata.PackageNotFoundError:
        return True


_PER_FEATURE_PADDING = 0.0 if _stock_zeroes_padding() else None


def normalize_batch(
    x: Tensor, seq_len: Tensor, normalize_type: Any, *, backend: str = "auto"
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """A drop-in for NeMo's `normalize_batch`, with its argument names and its results.

    Args:
        x: `[batch, features, frames]`.
        seq_len: valid frames of each row, `[batch]`.
        normalize_type: `per_feature`, `all_features`, or a mapping with `fixed_mean` and `fixed_std`.

    Returns:
        The features, the mean and the deviation: `[batch, features]`, `[batch]`, or the fixed values as given.
        As in the installed NeMo, padding is scaled too, except that from 3.0 on `per_feature` zeroes it.

    Example:
        features, mean, deviation = normalize_batch(features, lengths, "per_feature")
    """
    kind = options.kind_of(normalize_type)
    if kind == options.NONE:
        options.warn_if_unknown(normalize_type)
        return x, None, None
    fixed = options.fixed_statistics(normalize_type, x.device) if kind == options.FIXED else None
    padding = _PER_FEATURE_PADDING if kind == options.PER_FEATURE else None
    result, statistics = normalize(x, seq_len, kind, fixed, padding, backend)
    if fixed is not None:
        mean, deviation = fixed.view(2, *torch.as_tensor(normalize_type["fixed_mean"]).shape)
        return result, mean, deviation
    mean, deviation = (statistics[:, :, 0] if kind == options.ALL_FEATURES else statistics).to(x.dtype).unbind()
    return result, mean, deviation


def normalize(
    features: Tensor, lengths: Tensor, kind: int, fixed: Tensor | None, pad_value: float | None, backend: str = "auto"
) -> tuple[Tensor, Tensor]:
    """Normalize each row by the statistics of its valid frames.

    Args:
        features: `[batch, features, frames]`.
        lengths: valid frames of each row, `[batch]`.
        kind: from `options`, other than `NONE`.
        fixed: from `options.fixed_statistics`.
        pad_value: what padding becomes; with None it is scaled like the rest.

    Returns:
        The features, and the means and deviations as `[2, batch, features]`.
    """
    if features.dim() != 3 or not features.is_floating_point():
        raise InputError(f"features must be floats, [batch, features, frames]; got {features.dtype} {features.shape}.")
    lengths = checked_lengths(lengths, features)
    if fixed is not None and not is_exporting():
        options.check_statistics(fixed, *features.shape[:2])
    return _custom_op(features, lengths, kind, fixed, pad_value, backend)


def _run(
    features: Tensor, lengths: Tensor, kind: int, fixed: Tensor | None, pad_value: float | None, backend: str
) -> tuple[Tensor, Tensor]:
    if features.numel() == 0:
        result, statistics = _allocate(features)
        return result, statistics.zero_()
    variant = Variant(kind, fills_padding=pad_value is not None, dtype=features.dtype)
    kernels = KERNEL_SET.kernels(backend, features.device, variant, _unsupported_option(features))
    return kernels.normalize(features.contiguous(), lengths, kind, fixed, pad_value)


def _run_reference(
    features: Tensor, lengths: Tensor, kind: int, fixed: Tensor | None, pad_value: float | None, backend: str
) -> tuple[Tensor, Tensor]:
    return reference.normalize(features, lengths, kind, fixed, pad_value)


def _unsupported_option(features: Tensor) -> str:
    if needs_gradient(features):
        return "gradients"
    return "" if features.dtype in KERNEL_DTYPES else str(features.dtype)


def _allocate(features: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    wide = torch.promote_types(features.dtype, torch.float32)
    return features.new_empty(features.shape), features.new_empty((2, *features.shape[:2]), dtype=wide)


def probe(kernels: Kernels, device: torch.device, variant: Variant) -> None:
    kind, fills_padding, dtype = variant
    features = (3 * noise(2, 3, 70, device=device) - 8).to(dtype)
    fixed = noise(2, 3, device=device).exp() if kind == options.FIXED else None
    args = (features, torch.tensor([70, 41], device=device), kind, fixed, -1.0 if fills_padding else None)
    for actual, expected in zip(kernels.normalize(*args), reference.normalize(*args), strict=True):
        expect_close(actual, expected)


def load(backend: str) -> Kernels:
    if backend == "numba":
        from nemo_ext.ops.normalize import cpu

        return cpu
    from nemo_ext.ops.normalize import cuda

    return cuda


KERNEL_SET = KernelSet[Kernels, Variant](
    "normalize",
    reference=reference,
    load=load,
    probe=probe,
    typical_variants=[Variant(options.PER_FEATURE, fills_padding=True, dtype=torch.float32)],
)
_custom_op = CustomOp("normalize", run=_run, reference=_run_reference, fake=_allocate)
