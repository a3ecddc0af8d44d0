"""The error for mistakes that the user can mend."""


class InputError(ValueError):
    """A bad option or file. The message names it and the fix, so commands print it without a traceback."""


def quote_hint(value: object) -> str:
    """The end of a message about `value`, if it is a number that YAML read as text."""
    try:
        float(value if isinstance(value, str) else "")
    except ValueError:
        return ""
    return ", without quotes"
