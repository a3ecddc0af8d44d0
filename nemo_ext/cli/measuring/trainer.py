"""Measuring inside real Lightning runs."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils.data import DataLoader

from nemo_ext.cli.measuring.memory import PeakMemory
from nemo_ext.ops.devices import now


def bare_trainer(device: torch.device | None, callbacks: Iterable[Callback] = (), **options: Any) -> Trainer:
    """A Trainer on one device that logs, shows and saves nothing. With no `device`, `options` choose it."""
    options = {"devices": 1, "max_epochs": 1, **options}
    if device is not None:
        options |= {"accelerator": device.type, "devices": [device.index or 0] if device.type == "cuda" else 1}
    return Trainer(
        **options,
        callbacks=list(callbacks),
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )


def loader_of(batches: Any) -> DataLoader:
    """A loader over batches that are ready. It copies each dict, since a step may add to it."""
    return DataLoader(batches, batch_size=None, collate_fn=dict)


class StepMeter(Callback):
    """Records each step's loss, and its time from the batch's arrival to the end of the optimizer's update.

    Args:
        memory_step: the step whose forward and backward passes are watched for their peak. That empties the
            allocator, so the step is slower than the others.
    """

    def __init__(self, memory_step: int | None = None) -> None:
        self.seconds: list[float] = []
        self.losses: list[float] = []
        self.peak_bytes: int | None = None
        self._memory_step = memory_step
        self._peak: PeakMemory | None = None

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        if len(self.seconds) == self._memory_step:
            self._peak = PeakMemory(pl_module.device)
        self._started = now(pl_module.device)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._loss = loss.detach()

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._peak is not None:
            self.peak_bytes, self._peak = self._peak.extra_bytes(), None

    def on_train_batch_end(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self.seconds.append(now(pl_module.device) - self._started)
        self.losses.append(float(self._loss))
