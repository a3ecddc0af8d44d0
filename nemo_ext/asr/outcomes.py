"""What became of each feature, and the table that says so."""

from collections.abc import Collection, Iterable

from nemo.utils import logging

from nemo_ext.errors import InputError


class Outcomes:
    """Collects the verdicts of one run.

    Args:
        required: the features that were asked for by name, and so may not be skipped.
    """

    def __init__(self, required: Collection[str] = ()) -> None:
        self._required = required
        self._verdicts: dict[str, tuple[bool, str]] = {}

    def undecided(self, features: Iterable[str]) -> list[str]:
        return [feature for feature in features if feature not in self._verdicts]

    def turn_on(self, feature: str, note: str = "") -> None:
        self._verdicts[feature] = True, note

    def skip(self, feature: str, reason: str) -> None:
        """The feature does not fit."""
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
        logging.info("\n".join(["nemo_ext:", *rows]))
