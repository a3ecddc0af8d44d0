"""Which of our classes replaces which of stock's. It imports neither, so `convert` needs no torch."""

from collections.abc import Collection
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
    """One module of a model that we can replace.

    Attributes:
        feature: its name in `NEMO_EXT` and `Accelerate`.
        name: our class. It is a `switch.guard.Swappable`.
        home: the Python module that defines it.
        stock_targets: every spelling of stock's class. Converting to stock writes the first.
        attribute: where a model keeps the module.
        config_key: where a model's config describes it.
        speed_options: our options that change no result, and that converting to stock drops.
        by_default: whether `accelerate` and `convert --to fast` swap it without being asked to.
        is_anywhere: whether the switch also swaps those that a model keeps in other places.
    """

    feature: str
    name: str
    home: str
    stock_targets: tuple[str, ...]
    attribute: str
    config_key: str
    speed_options: tuple[str, ...]
    by_default: bool = False
    is_anywhere: bool = False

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


REPLACEMENTS = (
    Replacement(
        feature="front_end",
        name="FusedMelPreprocessor",
        home="nemo_ext.asr.preprocessor",
        stock_targets=_asr_module("audio_preprocessing", "AudioToMelSpectrogramPreprocessor"),
        attribute="preprocessor",
        config_key="preprocessor",
        speed_options=("backend",),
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
        by_default=True,
    ),
    Replacement(
        feature="encoder",
        name="PackedConformerEncoder",
        home="nemo_ext.asr.encoder",
        stock_targets=_asr_module("conformer_encoder", "ConformerEncoder"),
        attribute="encoder",
        config_key="encoder",
        speed_options=("backend", "recompute", "activation_budget", "zero_padding"),
        is_anywhere=True,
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

# A whole model, named by `target` and converted by `cli/convert/emtts.py`.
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
