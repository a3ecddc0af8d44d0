"""The time, the loss and the activation memory of real Lightning training steps."""

from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from nemo_ext.cli.measuring.memory import PeakMemory
from nemo_ext.ops.devices import now


class StepMeter(Callback):
    """A step runs from the batch's arrival to the end of the optimizer's update.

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
