"""Recording the largest call of a swapped module, so that it can be repeated and timed."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

_NOTE = "largest call"


class Call(NamedTuple):
    """`attributes` are set on a copy of the module, so that it behaves as the module did inside its model."""

    inputs: dict[str, Any]
    attributes: dict[str, Any]
    has_gradients: bool
    autocast_dtype: torch.dtype | None

    @property
    def example(self) -> Tensor:
        """The first input, which gives the batch's size and device."""
        return next(iter(self.inputs.values()))

    def every_other_row(self) -> "Call":
        return self._replace(inputs={name: _detached(each, step=2) for name, each in self.inputs.items()})


def start_recording(module: Any, largest: Call | None) -> None:
    """`largest` is the call to keep unless a larger one comes."""
    if getattr(module, "is_switched", False):
        module.guard.notes[_NOTE] = largest


def record(module: Any, inputs: dict[str, Any], **attributes: Any) -> None:
    """Each module calls this when it runs our code. A hook would not do, since hooks can force stock's code."""
    if torch.compiler.is_compiling() or _NOTE not in (notes := module.guard.notes):
        return
    example = next(iter(inputs.values()))
    if notes[_NOTE] is None or example.numel() > notes[_NOTE].example.numel():
        device = example.device.type
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None
        inputs = {name: _detached(each) for name, each in inputs.items()}
        notes[_NOTE] = Call(inputs, attributes, torch.is_grad_enabled(), dtype)


def stop_recording(module: Any) -> Call | None:
    """The largest call since `start_recording`."""
    guard = vars(module).get("_guard")  # The script may have made it stock's again.
    return guard and guard.notes.pop(_NOTE, None)


def _detached(value: Any, step: int = 1) -> Any:
    return value.detach()[::step].requires_grad_(value.requires_grad) if isinstance(value, Tensor) else value
