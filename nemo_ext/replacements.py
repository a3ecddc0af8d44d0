"""Which of our classes replaces which of stock's. It imports neither, so `convert` needs no torch."""

import warnings
from collections.abc import Callable, Collection
from dataclasses import dataclass
from importlib import import_module
from typing import Any

from nemo_ext.checks import closest
from nemo_ext.errors import InputError

PREFIX = "nemo.collections.ext."
ALL = "all"

Options = dict[str, Any]


@dataclass(frozen=True)
class Replacement:
    """One module of a model that we can stand in for.

    Attributes:
        feature: what users call it.
        name: our class. Its class method `replacing(module, options)` takes over a module that is already built.
        home: the Python module that defines it.
        stock_targets: every spelling of stock's class. Converting to stock writes the first.
        attribute: where a model keeps the module.
        config_key: where a model's config describes it.
        speed_options: our options that change no result, and that converting to stock drops.
        respell_for_stock: rewrites the other options in place, and names those that are beyond stock.
        trains_only: whether inference never runs it, so that what is beyond stock may be dropped on request.
        by_default: whether `accelerate` and `convert --to fast` swap it without being asked to.
    """

    feature: str
    name: str
    home: str
    stock_targets: tuple[str, ...]
    attribute: str
    config_key: str
    speed_options: tuple[str, ...]
    respell_for_stock: Callable[[Options], list[str]] = lambda options: []
    trains_only: bool = False
    by_default: bool = False

    @property
    def target(self) -> str:
        return PREFIX + self.name

    def our_class(self) -> Any:
        return getattr(import_module(self.home), self.name)

    def stock_class(self) -> type:
        module, _, name = self.stock_targets[0].rpartition(".")
        return getattr(import_module(module), name)


def _asr_module(file: str, name: str) -> tuple[str, str]:
    return f"nemo.collections.asr.modules.{name}", f"nemo.collections.asr.modules.{file}.{name}"


def _respell_preprocessor(options: Options) -> list[str]:
    beyond = []
    if options.get("window", "hann") not in ("hann", "hamming", "blackman", "bartlett"):
        beyond.append("window")
    if options.get("pad_to") == "max":
        beyond.append("pad_to")
    if options.get("nb_augmentation_prob") and not options.get("n_fft"):
        beyond.append("nb_augmentation_prob")
    if options.get("nb_augmentation_prob") and options.get("rng") is not None:
        beyond.append("rng")
    if isinstance(options.get("normalize"), dict):
        warnings.warn("Stock NeMo crashes on fixed_mean and fixed_std in any batch larger than one.", stacklevel=2)
    return beyond


# Our augmentation options, each with the value at which it does nothing.
_OFF = {"sampling": "stock", "max_masked_share": None, "time_mask_rate": None, "probability": 1, "time_warp": 0}


def _respell_spec_augment(options: Options) -> list[str]:
    if options.pop("legacy_mode", False):
        options["use_vectorized_spec_augment"] = False
    for name, off in _OFF.items():
        if options.get(name, off) == off:
            options.pop(name, None)
    beyond = [name for name in _OFF if name in options]
    # Stock's cutout fills with 0 whatever the value.
    if options.get("mask_value") == "mean" or (options.get("rect_masks") and options.get("mask_value")):
        beyond.append("mask_value")
    uses_rng = options.get("rect_masks") or not options.get("use_vectorized_spec_augment", True)
    if uses_rng and options.get("rng") is not None:
        beyond.append("rng")
    return beyond


REPLACEMENTS = (
    Replacement(
        feature="front_end",
        name="FusedMelPreprocessor",
        home="nemo_ext.asr.preprocessor",
        stock_targets=_asr_module("audio_preprocessing", "AudioToMelSpectrogramPreprocessor"),
        attribute="preprocessor",
        config_key="preprocessor",
        speed_options=("backend",),
        respell_for_stock=_respell_preprocessor,
        by_default=True,
    ),
    Replacement(
        feature="spec_augment",
        name="FastSpecAugment",
        home="nemo_ext.asr.spec_augment",
        stock_targets=_asr_module("audio_preprocessing", "SpectrogramAugmentation"),
        attribute="spec_augmentation",
        config_key="spec_augment",
        speed_options=("backend", "inplace"),
        respell_for_stock=_respell_spec_augment,
        trains_only=True,
        by_default=True,
    ),
    Replacement(
        feature="encoder",
        name="PackedConformerEncoder",
        home="nemo_ext.asr.encoder",
        stock_targets=_asr_module("conformer_encoder", "ConformerEncoder"),
        attribute="encoder",
        config_key="encoder",
        speed_options=("backend", "recompute"),
    ),
    Replacement(
        feature="joint",
        name="FusedTransducerJoint",
        home="nemo_ext.asr.transducer_joint",
        stock_targets=_asr_module("rnnt", "RNNTJoint"),
        attribute="joint",
        config_key="joint",
        speed_options=("backend", "gradient_tolerance"),
    ),
)
BY_FEATURE = {replacement.feature: replacement for replacement in REPLACEMENTS}

# A whole model, named by `target` and converted by `conversion/emtts.py`.
EMTTS_TARGET = PREFIX + "OffloadedEasyMagpieTTSModel"
STOCK_EMTTS_TARGETS = (
    "nemo.collections.tts.models.easy_magpietts.EasyMagpieTTSModel",
    "nemo.collections.tts.models.EasyMagpieTTSModel",
)


def replacement_for(target: str) -> Replacement | None:
    """The row that has `target` as stock's class or as ours."""
    return next((each for each in REPLACEMENTS if target in (each.target, *each.stock_targets)), None)


def replacements_named(features: Collection[str]) -> list[Replacement]:
    for feature in features:
        if feature not in (ALL, *BY_FEATURE):
            guess = closest(str(feature), [ALL, *BY_FEATURE])
            raise InputError(f"there is no module {feature!r}; did you mean {guess!r}?")
    return [each for each in REPLACEMENTS if ALL in features or each.feature in features]
