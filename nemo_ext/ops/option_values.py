"""Options as Python's own values, which stock, the kernels and a config file all take."""

import math
from numbers import Real
from typing import Any

from nemo_ext.checks import is_whole, require


def plain(value: Any) -> Any:
    """Any real number as an `int` or a `float`. Everything else, bools included, stays as it is."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    if is_whole(value):
        return int(value)
    # By its digits: widening numpy's float32 0.01 gives 0.00999…, which truncates to one sample fewer.
    return float(str(value)) if hasattr(value, "dtype") else float(value)


def is_fill(value: object) -> bool:
    """Whether `value` can be written into cells: any real number, infinite or NaN too, and no bool."""
    return isinstance(value, Real) and not isinstance(value, bool)


def is_finite(value: Any) -> bool:
    return is_fill(value) and -math.inf < value < math.inf


def check_switch(name: str, value: object) -> None:
    """Recipes also write 0, 1 and null. Text is refused, because `"false"` would count as true."""
    require(value in (True, False, None), name, value, "true or false")
