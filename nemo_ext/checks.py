"""Validating options. Each error names the option, its value and what to use."""

import difflib
import math
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import TypeGuard

from nemo_ext.errors import InputError


def is_number(value: object) -> TypeGuard[float]:
    """Whether `value` is a real number, of Python's or NumPy's. NaN and booleans are not."""
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)


def is_whole(value: object) -> TypeGuard[int]:
    return isinstance(value, Integral) and not isinstance(value, bool)


def require(is_valid: bool, name: str, value: object, expected: str) -> None:
    """Raise unless `is_valid`. `expected` completes "use ...", as in "seconds above 0"."""
    if not is_valid:
        raise InputError(f"{name}={value!r} is not valid; use {expected}{_quote_hint(value)}.")


def check_whole(name: str, value: object, *, least: int = 0, most: float = math.inf) -> None:
    upper = "" if most == math.inf else f" to {most:,}"
    require(is_whole(value) and least <= value <= most, name, value, f"a whole number from {least}{upper}")


def check_share(name: str, value: object, hint: str = "") -> None:
    require(is_number(value) and 0 <= value <= 1, name, value, f"a number from 0 to 1{hint}")


def check_flag(name: str, value: object) -> None:
    require(isinstance(value, bool), name, value, "true or false")


def check_names(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    """Raise for the first of the `given` options that `owner` does not have."""
    for name in given:
        if name not in known:
            hint = f"did you mean {closest(name, known)!r}?" if known else "it has none."
            raise InputError(f"{owner} has no option {name!r}; {hint}")


def closest(word: str, names: Iterable[str]) -> str:
    """The name to suggest for a misspelt `word`."""
    return difflib.get_close_matches(word, list(names), n=1, cutoff=0)[0]


def _quote_hint(value: object) -> str:
    """A hint for the error message, if `value` is a number that was written in quotes."""
    try:
        float(value if isinstance(value, str) else "")
    except ValueError:
        return ""
    return ", without quotes"
