"""What became of each feature, and the table that says so."""

from collections.abc import Collection, Iterable

from nemo.utils import logging

from nemo_ext.errors import InputError
from nemo_ext.switch.choices import Choices, choices_from_environment


def inform(message: str, level: int = logging.INFO) -> None:
    """`transcribe` and OOMptimizer silence NeMo's log, so under `NEMO_EXT` this logs whatever the verbosity."""
    verbosity = logging.get_verbosity()
    with logging.temp_verbosity(verbosity if choices_from_environment() is None else min(verbosity, logging.INFO)):
        (logging.info if level == logging.INFO else logging.warning)(message)


class Outcomes:
    """Collects the verdicts of one run.

    Args:
        required: the features that were asked for by name, and so may not be skipped.
    """

    def __init__(self, required: Collection[str] = ()) -> None:
        self._required = required
        self._verdicts: dict[str, tuple[bool, str]] = {}

    @classmethod
    def for_stage(cls, choices: Choices, features: Iterable[str], stage: str) -> "Outcomes":
        """New outcomes, in which the features that the user turned off or that `stage` never uses are already off."""
        outcomes = cls(choices.required)
        for feature in features:
            if reason := choices.disabled_reason(feature):
                outcomes.leave_off(feature, reason)
            elif feature in ("spec_augment", "optimizer", "bucketing", "timing") and stage != "fit":
                outcomes.leave_off(feature, "it acts only in training")
            elif feature in ("joint", "exact_evaluation", "prefetch") and stage == "predict":
                outcomes.leave_off(feature, "it acts only in training and evaluation")
        return outcomes

    def undecided(self, features: Iterable[str]) -> list[str]:
        return [feature for feature in features if feature not in self._verdicts]

    def turn_on(self, feature: str, note: str = "") -> None:
        self._verdicts[feature] = True, note

    def skip(self, feature: str, reason: str) -> None:
        """Record that the feature does not fit. That is an error if it was asked for by name."""
        if feature in self._required:
            raise InputError(f"{feature} was asked for by name, but does not fit: {reason}. Stop naming it.")
        self.leave_off(feature, reason)

    def leave_off(self, feature: str, reason: str) -> None:
        self._verdicts[feature] = False, reason

    def log(self, features: Iterable[str], otherwise: str = "") -> None:
        """NeMo's logger prints on rank 0 alone."""
        verdicts = {feature: self._verdicts.get(feature, (False, otherwise)) for feature in features}
        width = max(map(len, verdicts))
        rows = [
            f"  {feature:<{width}}  {'on' if is_on else 'skipped':<7}  {note}".rstrip()
            for feature, (is_on, note) in verdicts.items()
        ]
        inform("\n".join(["nemo_ext:", *rows]))
