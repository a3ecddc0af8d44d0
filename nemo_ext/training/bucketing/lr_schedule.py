"""Telling NeMo's learning-rate schedule how many steps there will be."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import GradientAccumulationScheduler
from omegaconf import DictConfig, open_dict


def accumulation_in(trainer: Any, epoch: int) -> int:
    """The batches accumulated into one optimizer step in `epoch`."""
    for callback in trainer.callbacks:
        if isinstance(callback, GradientAccumulationScheduler):
            return callback.get_accumulate_grad_batches(epoch)
    return trainer.accumulate_grad_batches


def optimizer_steps(trainer: Trainer, batches_per_epoch: int) -> int:
    limit = trainer.limit_train_batches
    batches = min(batches_per_epoch, limit) if isinstance(limit, int) else int(batches_per_epoch * limit)
    return sum(math.ceil(batches / accumulation_in(trainer, epoch)) for epoch in range(trainer.max_epochs or 0))


def is_schedule_length_estimated(trainer: Trainer, model: Any) -> bool:
    """Whether NeMo would estimate the schedule's length from the batch size."""
    schedule = _schedule(model)
    return (
        schedule is not None
        and schedule.get("max_steps") is None
        and trainer.max_steps < 0
        and trainer.max_epochs != -1
    )


@contextmanager
def override_schedule_length(trainer: Trainer, model: Any, batches_per_epoch: int) -> Iterator[None]:
    """Set `optim.sched.max_steps` in the block. If it stayed, it would reach `.nemo` files and later runs."""
    if not is_schedule_length_estimated(trainer, model):
        yield
        return
    with open_dict(schedule := _schedule(model)):
        schedule.max_steps = optimizer_steps(trainer, batches_per_epoch)
    try:
        yield
    finally:
        if (schedule := _schedule(model)) is not None:  # NeMo puts a copy in the config as it builds the optimizer.
            with open_dict(schedule):
                schedule.pop("max_steps", None)


def _schedule(model: Any) -> Any:
    node = getattr(model, "cfg", None)
    for key in ("optim", "sched"):
        node = node.get(key) if isinstance(node, DictConfig) else None
    return node if isinstance(node, DictConfig) else None
