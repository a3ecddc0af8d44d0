"""Telling NeMo's learning-rate schedule how many steps there will be."""

import math
from typing import Any

from lightning.pytorch import Trainer
from omegaconf import DictConfig, open_dict


def optimizer_steps(trainer: Trainer, batches_per_epoch: int) -> int:
    limit = trainer.limit_train_batches
    batches = min(batches_per_epoch, limit) if isinstance(limit, int) else int(batches_per_epoch * limit)
    return math.ceil(batches / trainer.accumulate_grad_batches) * (trainer.max_epochs or 0)


def set_schedule_length(trainer: Trainer, model: Any, batches_per_epoch: int) -> bool:
    """Set `optim.sched.max_steps` where NeMo would estimate it from the batch size. Returns whether it did."""
    schedule = _schedule(model)
    if schedule is None or schedule.get("max_steps") is not None or trainer.max_steps >= 0 or trainer.max_epochs == -1:
        return False
    with open_dict(schedule):
        schedule.max_steps = optimizer_steps(trainer, batches_per_epoch)
    return True


def clear_schedule_length(model: Any) -> None:
    """Once the schedule is built: left in the config, this run's count would end up in `.nemo` files and later runs."""
    if (schedule := _schedule(model)) is not None:
        with open_dict(schedule):
            schedule.pop("max_steps", None)


def _schedule(model: Any) -> DictConfig | None:
    node = getattr(model, "cfg", None)
    for key in ("optim", "sched"):
        node = node.get(key) if isinstance(node, DictConfig) else None
    return node if isinstance(node, DictConfig) else None
