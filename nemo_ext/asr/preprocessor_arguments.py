"""Checking a mel preprocessor's arguments before stock meets them, so that errors name the option and the fix."""

import warnings
from collections.abc import Callable
from typing import Any

from nemo_ext.checks import is_number, is_whole, require
from nemo_ext.errors import InputError
from nemo_ext.ops.arguments import check_loose_flag, is_finite, is_real, plain

TAPERED_WINDOWS = ("hann", "hamming", "blackman", "bartlett")
RECTANGULAR_WINDOWS = ("none", "None", "null", "ones", None)

_COUNTS = ("sample_rate", "features", "frame_splicing")


def _is_count(value: Any) -> bool:
    return is_finite(value) and value >= 1 and value % 1 == 0


def _or_unset(holds: Callable[[Any], bool]) -> Callable[[Any], bool]:
    """NeMo's recipes write `false` as well as `null` for an option that is not set."""
    return lambda value: value is None or value is False or holds(value)


# Options, what each must satisfy, and how to say so.
_RULES: list[tuple[tuple[str, ...], Callable[[Any], bool], str]] = [
    (_COUNTS, _is_count, "a whole number from 1"),
    (("lowfreq", "mag_power"), is_finite, "a number"),
    (("dither",), lambda value: value is None or is_finite(value), "a number"),
    (("nb_max_freq",), is_number, "a number"),
    (("pad_value",), is_real, "a number"),
    (("preemph", "highfreq", "window_size", "window_stride"), _or_unset(is_finite), "a number or null"),
    (("n_window_size", "n_window_stride", "n_fft"), _or_unset(is_whole), "a whole number or null"),
    (("nb_augmentation_prob",), lambda value: is_number(value) and 0 <= value <= 1, "a number from 0 to 1"),
    (("pad_to",), lambda value: value == "max" or is_whole(value), "a whole number or 'max'"),
    (("window",), lambda value: value in TAPERED_WINDOWS + RECTANGULAR_WINDOWS, f"{TAPERED_WINDOWS} or 'none'"),
    (("mel_norm",), lambda value: value in ("slaney", None) or is_number(value), "'slaney', a number or null"),
    (("log_zero_guard_type",), lambda value: value in ("add", "clamp"), "'add' or 'clamp'"),
    (
        ("log_zero_guard_value",),
        lambda value: value in ("tiny", "eps") or is_finite(value),
        "a number, 'tiny' or 'eps'",
    ),
]
_FLAGS = ("log", "exact_pad", "use_torchaudio", "stft_exact_pad", "stft_conv")


def checked_arguments(given: dict[str, Any]) -> dict[str, Any]:
    """Check each of the arguments in `given` on its own, and convert numpy's numbers to Python's."""
    for names, holds, expected in _RULES:
        for name in names:
            if name in given:
                require(holds(given[name]), name, given[name], expected)
    for name in _FLAGS:
        check_loose_flag(name, given.get(name))
    return {name: int(value) if name in _COUNTS else plain(value) for name, value in given.items()}


def arguments_for_stock(given: dict[str, Any]) -> dict[str, Any]:
    """Check all the arguments together, and rewrite the valid values that would crash stock's constructor."""
    given = checked_arguments(given)
    taps, hop = _samples(given, "window_size"), _samples(given, "window_stride")
    n_fft = given["n_fft"] or 1 << (taps - 1).bit_length()
    if n_fft < taps:
        raise InputError(
            f"n_fft={n_fft} is shorter than the {taps}-sample window; use n_fft>={taps} or leave it unset."
        )
    if given["exact_pad"] and (hop % 2 or hop > n_fft):
        raise InputError(f"exact_pad needs an even window_stride of at most n_fft samples, not {hop}.")
    nyquist = given["sample_rate"] / 2
    lowest, highest = given["lowfreq"], given["highfreq"] or nyquist
    require(0 <= lowest < highest, "lowfreq", lowest, "a frequency below highfreq")
    if highest > nyquist:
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
