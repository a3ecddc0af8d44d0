"""Reading NeMo's `normalize` setting."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from nemo_ext.checks import closest
from nemo_ext.errors import InputError

# Plain integers, because they cross into numba, Triton and operator schemas.
NONE, PER_FEATURE, ALL_FEATURES, FIXED = range(4)

EPSILON = 1e-5  # NeMo adds this to every measured deviation

_BY_NAME = {"per_feature": PER_FEATURE, "all_features": ALL_FEATURES}
_MEANS_NONE = ("", "na", "none", "null", "false")


def kind_of(normalize: Any) -> int:
    if isinstance(normalize, Mapping):
        return FIXED if "fixed_mean" in normalize and "fixed_std" in normalize else NONE
    return _BY_NAME.get(normalize, NONE) if isinstance(normalize, str) else NONE


def warn_if_unknown(normalize: Any) -> None:
    """An unknown value stays off, as in stock, because a model may have been trained that way."""
    if kind_of(normalize) == NONE and normalize and str(normalize).lower() not in _MEANS_NONE:
        guess = closest(str(normalize), _BY_NAME)
        hint = "give both fixed_mean and fixed_std" if isinstance(normalize, Mapping) else f"did you mean {guess!r}?"
        warnings.warn(f"normalize={normalize!r:.80} is unknown, so normalization is off; {hint}", stacklevel=3)


def fixed_statistics(normalize: Mapping[str, Any], device: torch.device | None = None) -> Tensor:
    """The means and the deviations as float32 `[2, values]`."""
    try:
        values = [normalize[key] for key in ("fixed_mean", "fixed_std")]
        if any(map(_holds_a_bool, values)):
            raise TypeError
        statistics = torch.stack([torch.as_tensor(value, dtype=torch.float32).flatten() for value in values])
    except (TypeError, ValueError, RuntimeError):
        raise InputError("normalize: fixed_mean and fixed_std must be two lists of numbers of one length.") from None
    is_readable = statistics.is_cpu and not torch.compiler.is_compiling()
    if is_readable and not (statistics.isfinite().all() and (statistics[1] > 0).all()):
        raise InputError("normalize: fixed_mean must be finite and fixed_std above 0; `nemo-ext stats` computes both.")
    return statistics.to(device, non_blocking=True)


def _holds_a_bool(values: Any) -> bool:
    if isinstance(values, Sequence) and not isinstance(values, str):
        return any(map(_holds_a_bool, values))
    return isinstance(values, bool) or "bool" in str(getattr(values, "dtype", ""))


def check_statistics(statistics: Tensor, batch: int, features: int) -> None:
    """They need one value for each feature, or as in stock, one for each feature of each row."""
    if statistics.shape[1] not in (features, batch * features):
        raise InputError(
            f"normalize: fixed_mean and fixed_std have {statistics.shape[1]} values, but there are {features} "
            "features; give one for each."
        )
