"""Measuring inside real Lightning runs."""

from collections.abc import Iterable
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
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
        callbacks=[*callbacks, _FreeOptimizerState()],
        num_sanity_val_steps=0,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        enable_progress_bar=False,
    )


class _FreeOptimizerState(Callback):
    """A finished Trainer lives until a garbage collection, and Adam's state is twice the size of the weights."""

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        for optimizer in trainer.optimizers:
            optimizer.state.clear()


def loader_of(batches: Any) -> DataLoader:
    """A loader over batches that are ready. It copies each dict, since a step may add to it."""
    return DataLoader(batches, batch_size=None, collate_fn=dict)


class Stopwatch(Callback):
    """Records the seconds from each call of one Lightning hook to the next call of another.

    Example:
        epochs = Stopwatch("on_train_epoch_start", "on_train_epoch_end")
    """

    def __init__(self, start_hook: str, stop_hook: str) -> None:
        self.seconds: list[float] = []
        self._started: float | None = None
        vars(self).update({start_hook: self.start, stop_hook: self.stop})

    def start(self, trainer: Trainer, *_: Any) -> None:
        self._started = now(trainer.strategy.root_device)

    def stop(self, trainer: Trainer, *_: Any) -> None:
        if self._started is not None:
            self.seconds.append(now(trainer.strategy.root_device) - self._started)


class StepMeter(Stopwatch):
    """Records each step's loss, and its time from the batch's arrival to the end of the optimizer's update.

    Args:
        memory_step: the step whose forward and backward passes are watched for their peak. That empties the
            allocator, so the step is slower than the others.
    """

    def __init__(self, memory_step: int | None = None) -> None:
        super().__init__("on_train_batch_start", "on_train_batch_end")
        self.losses: list[float] = []
        self.peak_bytes: int | None = None
        self._memory_step = memory_step
        self._peak: PeakMemory | None = None

    def start(self, trainer: Trainer, *_: Any) -> None:
        if len(self.seconds) == self._memory_step:
            self._peak = PeakMemory(trainer.strategy.root_device)
        super().start(trainer)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._peak is not None:
            self.peak_bytes, self._peak = self._peak.extra_bytes(), None

    def stop(self, trainer: Trainer, *arguments: Any) -> None:
        super().stop(trainer)
        _, outputs, *_ = arguments
        self.losses.append(float(outputs["loss"]))
