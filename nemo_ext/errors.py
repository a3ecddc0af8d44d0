"""The error for mistakes that the user can mend."""


class InputError(ValueError):
    """A bad option or file. The message names it and the fix, so commands print it without a traceback."""


def cannot_serve(callback: str, reason: str) -> InputError:
    return InputError(f"{callback} cannot serve this run: {reason}. Change that, or remove the callback.")
