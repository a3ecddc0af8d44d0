"""Checking a mel preprocessor's arguments before stock meets them, so that errors name the option and the fix."""

import warnings
from typing import Any

from nemo_ext.checks import is_number, is_whole, require
from nemo_ext.errors import InputError

TAPERED_WINDOWS = ("hann", "hamming", "blackman", "bartlett")
RECTANGULAR_WINDOWS = ("none", "None", "null", "ones", None)

_POSITIVE_WHOLE = ("sample_rate", "features", "frame_splicing")
_NUMBERS = ("lowfreq", "dither", "pad_value", "mag_power", "nb_augmentation_prob", "nb_max_freq")


def arguments_for_stock(given: dict[str, Any]) -> dict[str, Any]:
    """Check `given`, and respell the values that are sound but crash stock's constructor."""
    for name in _POSITIVE_WHOLE:
        _require(is_number(given[name]) and given[name] >= 1 and given[name] % 1 == 0, name, given, "a whole number")
    for name in _NUMBERS:
        _require(is_number(given[name]), name, given, "a number")
    for name in ("preemph", "highfreq", "window_size", "window_stride"):
        _require(not given[name] or is_number(given[name]), name, given, "a number or null")
    _require(given["window"] in TAPERED_WINDOWS + RECTANGULAR_WINDOWS, "window", given, f"{TAPERED_WINDOWS} or 'none'")
    _require(given["log_zero_guard_type"] in ("add", "clamp"), "log_zero_guard_type", given, "'add' or 'clamp'")
    guard = given["log_zero_guard_value"]
    _require(guard in ("tiny", "eps") or is_number(guard), "log_zero_guard_value", given, "a number, 'tiny' or 'eps'")
    _require(given["pad_to"] == "max" or is_whole(given["pad_to"]), "pad_to", given, "a whole number or 'max'")
    _require(0 <= given["nb_augmentation_prob"] <= 1, "nb_augmentation_prob", given, "a number from 0 to 1")

    taps, hop = _samples(given, "window_size"), _samples(given, "window_stride")
    n_fft = given["n_fft"] or 1 << (taps - 1).bit_length()
    _require(is_whole(n_fft), "n_fft", given, "a whole number")
    if n_fft < taps:
        raise InputError(
            f"n_fft={n_fft} is shorter than the {taps}-sample window; use n_fft>={taps} or leave it unset."
        )
    if given["exact_pad"] and (hop % 2 or hop > n_fft):
        raise InputError(f"exact_pad needs an even window_stride of at most n_fft samples, not {hop}.")
    nyquist = given["sample_rate"] / 2
    _require(0 <= given["lowfreq"] < (given["highfreq"] or nyquist), "lowfreq", given, "a frequency below highfreq")
    if (given["highfreq"] or 0) > nyquist:
        warnings.warn(
            f"highfreq={given['highfreq']} is above the Nyquist frequency, so the top mel filters are empty or cut "
            f"short; use highfreq<={nyquist:g}.",
            stacklevel=3,
        )
    return given | {"n_fft": n_fft, "pad_to": 0 if given["pad_to"] == "max" else given["pad_to"], "rng": None}


def _samples(given: dict[str, Any], in_seconds: str) -> int:
    in_samples = f"n_{in_seconds}"
    if given[in_seconds] and given[in_samples]:
        raise InputError(
            f"{in_seconds}={given[in_seconds]} and {in_samples}={given[in_samples]} are both set; "
            f"to use {in_samples}, set {in_seconds} to null."
        )
    # Truncated, not rounded: trained models expect stock's window.
    samples = int(given[in_seconds] * given["sample_rate"]) if given[in_seconds] else given[in_samples]
    if not is_whole(samples) or samples < 1:
        raise InputError(f"give {in_seconds} in seconds or {in_samples} in samples, at least one sample long.")
    return samples


def _require(holds: bool, name: str, given: dict[str, Any], expected: str) -> None:
    require(holds, name, given[name], expected)
