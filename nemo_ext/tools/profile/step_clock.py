"""Splitting real Lightning training steps into phases."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

PHASES = ("data wait", "front end", "augmentation", "forward", "backward", "optimizer")


@dataclass
class TimedSteps:
    """One run of steps. Samples are counted where they enter the preprocessor, whatever the batch's type."""

    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    steps: int = 0
    real_samples: int = 0
    padded_samples: int = 0

    @property
    def cost(self) -> float:
        """Seconds a real sample, which compares runs whose batches differ."""
        return sum(self.seconds.values()) / self.real_samples


class StepClock(Callback):
    """Charges every moment to the phase then running. On a GPU it waits for the stream at each change of phase.

    The wait for the first batch is left out: it is the workers starting, which an epoch pays once.
    """

    def __init__(self) -> None:
        self.result, self.first_audio = TimedSteps(), dict[str, Tensor]()
        self._phase: str | None = None
        self._since = 0.0
        self._device = torch.device("cpu")
        self._hooks: list[Any] = []

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._device = pl_module.device
        for name, phase in (("preprocessor", "front end"), ("spec_augmentation", "augmentation")):
            if isinstance(module := getattr(pl_module, name, None), torch.nn.Module):
                if name == "preprocessor":
                    self._hooks.append(module.register_forward_pre_hook(self._count_samples, with_kwargs=True))
                self._hooks.append(module.register_forward_pre_hook(self._entering(phase)))
                self._hooks.append(module.register_forward_hook(self._entering("forward")))

    def on_train_batch_start(self, *_: Any) -> None:
        self._enter("forward")

    def on_before_backward(self, *_: Any) -> None:
        self._enter("backward")

    def on_after_backward(self, *_: Any) -> None:
        self._enter("optimizer")

    def on_train_batch_end(self, *_: Any) -> None:
        self.result.steps += 1
        self._enter("data wait")

    def on_train_epoch_end(self, *_: Any) -> None:
        self._phase = None

    def on_train_end(self, *_: Any) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _entering(self, phase: str) -> Callable[..., None]:
        return lambda *_: self._enter(phase)

    def _enter(self, phase: str) -> None:
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()
        now = time.perf_counter()
        if self._phase is not None:
            self.result.seconds[self._phase] += now - self._since
        self._phase, self._since = phase, now

    def _count_samples(self, module: torch.nn.Module, args: Any, inputs: dict[str, Tensor]) -> None:
        self.result.real_samples += int(inputs["length"].sum())
        self.result.padded_samples += inputs["input_signal"].numel()
        self.first_audio = self.first_audio or {name: tensor.clone() for name, tensor in inputs.items()}
