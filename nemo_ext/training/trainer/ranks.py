"""What the ranks tell each other."""

from typing import Any, TypeVar

from lightning.pytorch import Trainer
from lightning.pytorch.strategies import DDPStrategy
from torch import distributed

from nemo_ext.errors import InputError

Value = TypeVar("Value")


def gathered(trainer: Trainer, value: Value) -> list[Value]:
    """Each rank's `value`, in rank order. Every rank must call this."""
    if trainer.world_size == 1:
        return [value]
    values: list[Any] = [None] * trainer.world_size
    distributed.all_gather_object(values, value)
    return values


def require_ddp(trainer: Trainer, callback: str) -> None:
    if trainer.world_size > 1 and not isinstance(trainer.strategy, DDPStrategy):
        raise InputError(
            f"{callback} cannot serve {type(trainer.strategy).__name__}: it takes each rank for a whole copy of the "
            "model. Use trainer.strategy=ddp, or remove the callback."
        )
