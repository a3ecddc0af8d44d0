"""The Python generator behind stock's `rng` argument."""

import random
from typing import Any

from nemo_ext.checks import is_whole
from nemo_ext.errors import InputError


def own_generator(rng: Any) -> random.Random | None:
    """Take a `random.Random`, or an integer as its seed. None stands for the global generator."""
    if rng is None or isinstance(rng, random.Random):
        return rng
    if is_whole(rng):
        return random.Random(int(rng))
    raise InputError(f"rng={rng!r} is neither an integer seed nor a random.Random; give one, or leave it unset.")


def generator_or_global(rng: random.Random | None) -> Any:
    """The global generator is the one that `seed_everything` seeds."""
    return random if rng is None else rng
