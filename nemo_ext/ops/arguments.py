"""Checking and converting the arguments that the ops and their modules share: lengths, numbers and `rng`."""

import math
import random
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from nemo_ext.checks import is_whole, require
from nemo_ext.errors import InputError


def checked_lengths(lengths: Tensor, batch: Tensor) -> Tensor:
    """One int64 length for each row of `batch`, on its device. The ops clamp the values, so nothing syncs."""
    if torch.jit.is_tracing():
        return lengths.long()
    if lengths.shape != batch.shape[:1]:
        raise InputError(
            f"{batch.shape[0]} rows need as many lengths, but the lengths have shape {tuple(lengths.shape)}."
        )
    if lengths.dtype != torch.int64 or lengths.device != batch.device:
        lengths = lengths.to(batch.device, torch.int64, non_blocking=not batch.is_cpu)
    return lengths.contiguous()


def outside_reason(lengths: Tensor, size: int) -> str | None:
    """Why the ops' clamping to `size` might change `lengths`, or None if it cannot. It syncs with the host."""
    if lengths.is_cuda and torch.cuda.is_current_stream_capturing():
        return "a CUDA graph cannot depend on the lengths"
    is_inside = lengths.is_meta or all(0 <= length <= size for length in lengths.flatten().tolist())
    return None if is_inside else "a length lies outside its tensor"


def plain(value: Any) -> Any:
    """Any real number as an `int` or a `float`. Everything else, bools included, stays as it is."""
    if isinstance(value, bool) or not isinstance(value, Real):
        return value
    if is_whole(value):
        return int(value)
    # Through text: numpy's float32 0.01 widens to 0.00999…, which would make a window one sample too short.
    return float(str(value)) if hasattr(value, "dtype") else float(value)


def is_real(value: object) -> bool:
    """Whether `value` is a real number and not a bool. Infinity and NaN count, since they are valid fill values."""
    return isinstance(value, Real) and not isinstance(value, bool)


def is_finite(value: Any) -> bool:
    return is_real(value) and -math.inf < value < math.inf


def check_loose_flag(name: str, value: object) -> None:
    """Accept 0, 1 and null too, as recipes write them. Text is refused, because `"false"` would count as true."""
    require(value in (True, False, None), name, value, "true or false")


def own_generator(rng: Any) -> random.Random | None:
    """Take a `random.Random`, or an integer as its seed. None stands for the global generator."""
    if rng is None or isinstance(rng, random.Random):
        return rng
    if is_whole(rng):
        return random.Random(int(rng))
    raise InputError(f"rng={rng!r} is neither an integer seed nor a random.Random; give one, or leave it unset.")


def generator_or_global(rng: random.Random | None) -> Any:
    """`rng`, or else the `random` module, which `seed_everything` seeds."""
    return random if rng is None else rng
