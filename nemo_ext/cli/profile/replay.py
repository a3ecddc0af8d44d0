"""The callbacks that feed, time and inspect the steps of a profiled run."""

import functools
import sys
from contextlib import AbstractContextManager, ExitStack
from typing import Any

from lightning.pytorch import Callback, LightningModule, Trainer
from torch import Tensor

from nemo_ext.attributes import overridden
from nemo_ext.cli.profile.step_clock import DATA_WAIT, OPTIMIZER, OTHER, StepClock
from nemo_ext.switch.timing.saved_tensors import SavedTensors
from nemo_ext.training.prefetch.transfer import map_tensors


class Replay(Callback):
    """Gives each step a recorded batch in place of the loader's, and tells `clock` of the phases between modules.

    The loader still runs, so the wait for it is real. The wait for an epoch's first batch is left out, since that is
    the time that the workers take to start. With no `batches`, the steps get the loader's own.
    """

    def __init__(self, clock: StepClock, batches: list[Any] | None) -> None:
        self._clock, self._batches = clock, batches
        self._next: Any = None

    def feeding(self, model: LightningModule) -> AbstractContextManager[None]:
        step = model.training_step

        @functools.wraps(step)
        def replayed(batch: Any, *args: Any, **kwargs: Any) -> Any:
            return step(batch if self._next is None else self._next, *args, **kwargs)

        return overridden(model, "training_step", replayed)

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        self._clock.enter(None)
        if self._batches is not None:
            batch = map_tensors(self._batches[trainer.global_step], lambda each: each.to(pl_module.device, copy=True))
            self._next = trainer.precision_plugin.convert_input(batch)
        # NeMo's models decode their batch whenever they log.
        trainer.log_every_n_steps = 1 if trainer.global_step == 0 else sys.maxsize  # type: ignore[attr-defined]
        self._clock.enter(OTHER)

    def on_before_backward(self, *_: Any) -> None:
        self._clock.enter(OTHER)

    def on_after_backward(self, *_: Any) -> None:
        self._clock.enter(OPTIMIZER)

    def on_train_batch_end(self, *_: Any) -> None:
        self._clock.enter(DATA_WAIT)

    def on_train_epoch_end(self, *_: Any) -> None:
        self._clock.drop_current()


class NotFiniteError(Exception):
    """A batch's features were not finite, which would spoil the weights and with them the timings."""


class Inspection(Callback):
    """Records the most that a step keeps for backward, and checks the features. It slows the steps down."""

    def __init__(self) -> None:
        self.kept_bytes = 0
        self.first_audio: dict[str, Tensor] = {}
        self._saved = SavedTensors()
        self._forward = ExitStack()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, *_: Any) -> None:
        preprocessor = pl_module.get_submodule("preprocessor")
        self._forward.enter_context(preprocessor.register_forward_pre_hook(self._keep_audio, with_kwargs=True))
        self._forward.enter_context(preprocessor.register_forward_hook(_check_finite))
        self._forward.enter_context(self._saved)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._forward.close()
        kept = self._saved.bytes_alive(besides=(*pl_module.parameters(), *pl_module.buffers()))
        self.kept_bytes = max(self.kept_bytes, kept)

    def on_exception(self, *_: Any) -> None:
        self._forward.close()

    def _keep_audio(self, module: Any, args: Any, inputs: dict[str, Tensor]) -> None:
        self.first_audio = self.first_audio or {name: tensor.clone() for name, tensor in inputs.items()}


def _check_finite(module: Any, args: Any, output: tuple[Tensor, Tensor]) -> None:
    if not output[0].isfinite().all():
        raise NotFiniteError
