"""The error for mistakes that the user can mend."""

from types import UnionType


class InputError(ValueError):
    """A bad option or file. The message names it and the fix, so commands print it without a traceback."""


def quote_hint(value: object) -> str:
    """The end of a message about `value`, if it is a number that YAML read as text."""
    try:
        float(value if isinstance(value, str) else "")
    except ValueError:
        return ""
    return ", without quotes"


def is_number(value: object, kind: type | UnionType) -> bool:
    """`isinstance`, except that YAML's `true` does not pass for 1."""
    return isinstance(value, kind) and not isinstance(value, bool)


def cannot_serve(callback: str, reason: str) -> InputError:
    return InputError(f"{callback} cannot serve this run: {reason}. Change that, or remove the callback.")
