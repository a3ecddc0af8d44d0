"""The error for a run whose metrics could not be made exact."""

from nemo_ext.errors import InputError, cannot_serve


def refusal(reason: str) -> InputError:
    return cannot_serve("ExactEvaluation", reason)
