"""Stock's spelling of the option values that only our modules accept. It imports neither NeMo nor torch."""

from collections.abc import Mapping
from typing import Any

from nemo_ext.checks import is_number

Options = dict[str, Any]

_TAPERED_WINDOWS = ("hann", "hamming", "blackman", "bartlett")
_FIXED_STATISTICS = ("fixed_mean", "fixed_std")
_NARROWBAND = ("nb_augmentation_prob", "rng")
# Our augmentation options, each with the value at which it does nothing.
_OFF = {"sampling": "stock", "max_masked_share": None, "time_mask_rate": None, "probability": 1, "time_warp": 0}


def respell(feature: str, options: Options, *, bins: float | None = None, is_ours: bool = False) -> list[str]:
    """Rewrite `options` in place, and name those that have no spelling in stock.

    Args:
        bins: how many features the model's front end gives, if that is known.
        is_ours: whether the config names our class, whose meaning of the options must then be kept.
    """
    if feature == "front_end":
        return _respell_front_end(options)
    return _respell_spec_augment(options, bins, is_ours) if feature == "spec_augment" else []


def only_training_uses(feature: str, option: str) -> bool:
    return feature == "spec_augment" or option in _NARROWBAND


def bins_of(front_end: Mapping[str, Any]) -> float | None:
    features, splicing = front_end.get("features"), front_end.get("frame_splicing", 1)
    return features * splicing if is_number(features) and is_number(splicing) else None


def _respell_front_end(options: Options) -> list[str]:
    for name in ("sample_rate", "features", "frame_splicing"):
        if isinstance(options.get(name), float) and options[name].is_integer():
            options[name] = int(options[name])
    if options.get("dither", 0) is None:
        options["dither"] = 0.0
    if options.get("nb_augmentation_prob") and not options.get("n_fft") and (taps := _window_samples(options)):
        options["n_fft"] = 1 << (taps - 1).bit_length()  # the default, which stock's narrowband cannot work out
    normalize = options.get("normalize")
    is_searchable = isinstance(normalize, str | list | Mapping)  # stock applies `in` to any value
    is_fixed = is_searchable and all(key in normalize for key in _FIXED_STATISTICS)  # type: ignore[operator]
    if normalize and not isinstance(normalize, Mapping) and (is_fixed or not is_searchable):
        options["normalize"] = None  # our module ignores such a value
    crashes_stock = {
        "normalize": is_fixed and isinstance(normalize, Mapping),  # in any batch larger than one
        "window": options.get("window", "hann") not in _TAPERED_WINDOWS,
        "pad_to": options.get("pad_to") == "max",
        "nb_augmentation_prob": options.get("nb_augmentation_prob") and not options.get("n_fft"),
        "rng": options.get("nb_augmentation_prob") and options.get("rng") is not None,
    }
    return [name for name, crashes in crashes_stock.items() if crashes]


def _window_samples(options: Options) -> int | None:
    """None where an interpolation hides it."""
    seconds, rate = options.get("window_size", 0.02), options.get("sample_rate", 16000)
    samples = seconds * rate if seconds and is_number(seconds) and is_number(rate) else options.get("n_window_size")
    return int(samples) if is_number(samples) else None


def _respell_spec_augment(options: Options, bins: float | None, is_ours: bool) -> list[str]:
    if options.pop("legacy_mode", False):
        options["use_vectorized_spec_augment"] = False
    for name, off in _OFF.items():
        if options.get(name, off) == off:
            options.pop(name, None)
    has_cutout, is_legacy = options.get("rect_masks"), not options.get("use_vectorized_spec_augment", True)

    def is_too_wide(width: Any) -> bool:
        return bins is not None and is_number(width) and width > bins

    lacking = {
        **{name: name in options for name in _OFF},
        # Stock's cutout fills with 0 whatever the value.
        "mask_value": options.get("mask_value") == "mean" or (is_ours and has_cutout and options.get("mask_value")),
        "rng": (has_cutout or is_legacy) and options.get("rng") is not None,
        # Stock's loops crash on a mask that may be wider than the features. Dropping one takes its count too.
        **dict.fromkeys(("rect_masks", "rect_freq"), has_cutout and is_too_wide(options.get("rect_freq", 20))),
        **dict.fromkeys(
            ("freq_masks", "freq_width"),
            is_legacy and options.get("freq_masks") and is_too_wide(options.get("freq_width", 10)),
        ),
    }
    return [name for name, lacks in lacking.items() if lacks and name in options]
