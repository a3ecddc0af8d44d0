"""The error for a run whose metrics could not be made exact."""

from nemo_ext.errors import InputError


def refusal(reason: str) -> InputError:
    return InputError(f"ExactEvaluation cannot serve this run: {reason}. Change that, or remove the callback.")
