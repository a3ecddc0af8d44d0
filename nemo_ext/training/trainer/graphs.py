"""Whether NeMo captures the training step as a CUDA graph."""

from typing import Any

from lightning.pytorch.trainer.states import TrainerFn
from nemo.utils.callbacks import CUDAGraphCallback


def captures_whole_steps(trainer: Any) -> bool:
    """A negative `capture_iteration`, the default, turns NeMo's callback off."""
    return trainer.state.fn == TrainerFn.FITTING and any(
        isinstance(callback, CUDAGraphCallback) and callback.state.capture_iteration >= 0
        for callback in trainer.callbacks
    )
