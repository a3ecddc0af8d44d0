"""The error for mistakes that the user can fix."""


class InputError(ValueError):
    """A bad option or file. The message names it and the fix, so commands print it without a traceback."""
