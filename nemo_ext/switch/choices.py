"""Which features the user asked for, and their options. It is read at every Trainer's start, so it stays light."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

from nemo_ext.checks import check_flag, check_names, closest
from nemo_ext.collection import CLASSES
from nemo_ext.errors import InputError
from nemo_ext.replacements import BY_FEATURE, Options

VARIABLE = "NEMO_EXT"

CALLBACKS = {
    "prefetch": "Prefetch",
    "offload": "OffloadAuxiliaryModels",
    "exact_evaluation": "ExactEvaluation",
    "bucketing": "LengthBucketing",
}
# These change the numbers that a run gives, so they are never on unless named.
BY_NAME_ONLY = ("exact_evaluation", "bucketing")
FEATURES = (*BY_FEATURE, "tts_step", "optimizer", *CALLBACKS, "timing")
# Where the switch's defaults differ from those of the class.
DEFAULTS: dict[str, Options] = {"encoder": {"recompute": "auto"}}

_ON, _OFF = ("1", "true", "on", "yes"), ("", "0", "false", "off", "no")


@dataclass(frozen=True)
class Choices:
    """`named` holds the features that were turned on or off by name. The others are on where they fit."""

    named: dict[str, bool] = field(default_factory=dict)
    options: dict[str, Options] = field(default_factory=dict)

    @classmethod
    def of(cls, features: Mapping[str, Any], origin: str) -> "Choices":
        """Each value is True, False, None or a mapping of options."""
        for name, value in features.items():
            if name not in FEATURES:
                raise InputError(
                    f"{origin} has no feature {name!r}; did you mean {closest(name, FEATURES)!r}? "
                    f"The features are {', '.join(FEATURES)}."
                )
            if value is not None and not isinstance(value, Mapping):
                check_flag(name, value)
        named = {name: value for name, value in features.items() if isinstance(value, bool)}
        return cls(named, {name: dict(value) for name, value in features.items() if isinstance(value, Mapping)})

    def __or__(self, later: "Choices") -> "Choices":
        features = self.options | later.options
        options = {name: self.options.get(name, {}) | later.options.get(name, {}) for name in features}
        return Choices(self.named | later.named, options)

    @property
    def required(self) -> set[str]:
        return {name for name, is_on in self.named.items() if is_on}

    def disabled_reason(self, feature: str) -> str | None:
        if self.named.get(feature) is False:
            return "turned off by name"
        if feature in BY_NAME_ONLY and feature not in self.named and feature not in self.options:
            return f"it changes the numbers; ask for it with {VARIABLE}=+{feature}"
        return None

    def checked(self, origin: str) -> "Choices":
        """Have each feature's class check its options, whether or not this job will use it."""
        from nemo_ext.switch.guard import argument_names

        for feature, options in self.options.items():
            try:
                if feature in BY_FEATURE:
                    BY_FEATURE[feature].our_class().check_options(DEFAULTS.get(feature, {}) | options)
                elif feature in CALLBACKS:
                    check_names(feature, options, argument_names(callback_class(feature)))
                    callback_class(feature)(**options)
                else:
                    check_names(feature, options, ())
            except InputError as error:
                raise InputError(f"{origin}, {feature}: {error}") from None
        return self


def callback_class(feature: str) -> Any:
    return getattr(import_module(CLASSES[CALLBACKS[feature]]), CALLBACKS[feature])


def choices_from_environment() -> Choices | None:
    """None if the switch is off."""
    text = os.environ.get(VARIABLE, "").strip()
    if text.lower() in _OFF:
        return None
    named: dict[str, bool] = {}
    options: dict[str, Options] = {}
    for word in re.sub(r"\s*=\s*", "=", text).replace(",", " ").split():
        key, equals, value = word.partition("=")
        feature, dot, option = key.lstrip("+-").partition(".")
        if bool(dot) != bool(equals) or (equals and not (option and value)):
            raise InputError(f"{VARIABLE} has {word!r}; write +feature, -feature or feature.option=value.")
        if equals and options.setdefault(feature, {}).setdefault(option, _typed(word, value)) != _typed(word, value):
            raise InputError(f"{VARIABLE}={text} gives {feature}.{option} two values; keep one.")
        is_named, is_on = word[0] in "+-" or not (equals or word.lower() in _ON), word[0] != "-"
        if (is_named and named.setdefault(feature, is_on) != is_on) or (
            feature in options and named.get(feature) is False
        ):
            raise InputError(f"{VARIABLE}={text} turns {feature} both on and off; keep one.")
    return Choices.of(named, VARIABLE) | Choices.of(options, VARIABLE)


def _typed(word: str, text: str) -> Any:
    """The value of `text` as YAML, as a recipe would read it."""
    from omegaconf import OmegaConf
    from omegaconf.errors import OmegaConfBaseException
    from yaml import YAMLError

    try:
        values: Any = OmegaConf.to_container(OmegaConf.from_dotlist([f"value={text}"]))
    except (YAMLError, OmegaConfBaseException):
        raise InputError(
            f"{VARIABLE} has {word!r}, whose value is not YAML; give a number, a word, true or false."
        ) from None
    return values["value"]
