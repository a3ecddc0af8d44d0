"""The base of the callbacks that wrap a trainer's loaders, and the checks of a run that they share."""

from enum import IntEnum
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from nemo.utils import logging
from nemo.utils.callbacks import CUDAGraphCallback

from nemo_ext.errors import InputError
from nemo_ext.switch.yaml_callback import YamlCallback
from nemo_ext.training.lightning_internals import install_loader_hook, remove_loader_hook


class Layer(IntEnum):
    """The order of the wrappers, from the dataset outwards."""

    BATCHING = 0
    PREFETCH = 1


class LoaderCallback(YamlCallback):
    """A callback that wraps each loader. Its `layer` decides the order, not its place in the list of callbacks."""

    layer: ClassVar[Layer]
    unused_reason: ClassVar[str]  # Logged if a run ends with no loader wrapped.
    _has_wrapped = False
    _has_warned = False

    def wrap_loader(self, trainer: Trainer, loader: Any) -> Any:
        """The loader to use in the stage that `trainer` is in."""
        raise NotImplementedError

    def release(self, trainer: Trainer) -> None:
        """Undo what the run has changed, however it ended."""

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(type(other) is type(self) for other in _loader_callbacks(trainer)) > 1:
            raise InputError(
                f"{type(self).__name__} is listed twice; keep it once in trainer.callbacks or NEMO_EXT_CALLBACKS."
            )
        install_loader_hook(trainer, _wrap_in_layers)

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        remove_loader_hook(trainer)
        self.release(trainer)
        self.warn_unused(self.unused_reason)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        remove_loader_hook(trainer)
        self.release(trainer)

    def warn_unused(self, reason: str) -> None:
        """Warn once, unless the callback has wrapped a loader before, as in the `fit` before a `test`."""
        if not (self._has_wrapped or self._has_warned):
            logging.warning(f"{type(self).__name__} has nothing to do: {reason}.")
            self._has_warned = True


def _wrap_in_layers(trainer: Trainer, loader: Any) -> Any:
    for callback in sorted(_loader_callbacks(trainer), key=lambda callback: callback.layer):
        inner, loader = loader, callback.wrap_loader(trainer, loader)
        callback._has_wrapped |= loader is not inner
    return loader


def _loader_callbacks(trainer: Any) -> list[LoaderCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, LoaderCallback)]


def unsupported_run(callback: str, reason: str) -> InputError:
    return InputError(f"{callback} does not support this run: {reason}. Change that, or remove the callback.")


def require_ddp(trainer: Trainer, callback: str) -> None:
    if trainer.world_size > 1 and not isinstance(trainer.strategy, DDPStrategy):
        raise InputError(
            f"{callback} does not support {type(trainer.strategy).__name__}: it needs a whole copy of the model on "
            "each rank. Use trainer.strategy=ddp, or remove the callback."
        )


def captures_cuda_graph(trainer: Any) -> bool:
    """Whether NeMo's `CUDAGraphCallback` will capture the training step. A negative `capture_iteration` is off."""
    return trainer.state.fn == TrainerFn.FITTING and any(
        isinstance(callback, CUDAGraphCallback) and callback.state.capture_iteration >= 0
        for callback in trainer.callbacks
    )
