"""Which features the user asked for. It is read at every Trainer's start, so it stays light."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field

from nemo_ext.checks import check_flag, closest
from nemo_ext.errors import InputError
from nemo_ext.replacements import BY_FEATURE

VARIABLE = "NEMO_EXT"

# These change the numbers that a run gives, so they are never on unless named.
BY_NAME_ONLY = ("exact_evaluation", "bucketing")
FEATURES = (*BY_FEATURE, "tts_step", "prefetch", "offload", *BY_NAME_ONLY)

_ON, _OFF = ("1", "true", "on", "yes"), ("", "0", "false", "off", "no")


@dataclass(frozen=True)
class Choices:
    """`named` holds the features that were turned on or off by name. The others are on where they fit."""

    named: dict[str, bool] = field(default_factory=dict)

    @classmethod
    def of(cls, options: Mapping[str, bool | None], origin: str) -> "Choices":
        for name, value in options.items():
            if name not in FEATURES:
                raise InputError(
                    f"{origin} has no feature {name!r}; did you mean {closest(name, FEATURES)!r}? "
                    f"The features are {', '.join(FEATURES)}."
                )
            if value is not None:
                check_flag(name, value)
        return cls({name: value for name, value in options.items() if value is not None})

    @property
    def required(self) -> set[str]:
        return {name for name, is_on in self.named.items() if is_on}

    def why_off(self, feature: str) -> str | None:
        if self.named.get(feature) is False:
            return "turned off by name"
        if feature in BY_NAME_ONLY and feature not in self.named:
            return f"it changes the numbers; ask for it with {VARIABLE}=+{feature}"
        return None


def choices_from_environment() -> Choices | None:
    """None if the switch is off."""
    text = os.environ.get(VARIABLE, "").strip()
    if text.lower() in _OFF:
        return None
    named: dict[str, bool] = {}
    for word in text.replace(",", " ").split():
        if word.lower() in _ON:
            continue
        name, is_on = word[1:] if word[0] in "+-" else word, word[0] != "-"
        if named.setdefault(name, is_on) != is_on:
            raise InputError(f"{VARIABLE}={text} turns {name} both on and off; keep one.")
    return Choices.of(named, VARIABLE)
