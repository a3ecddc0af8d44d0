"""The one place where callbacks change loaders.

It follows `_prepare_dataloader`, in which Lightning deals with sharding: wrapping the model's own loader would turn
sharding off. That call is also told the loader's stage. The trainer's own stage may be another, because reading
`estimated_stepping_batches` sets up the training loader at any time.
"""

from contextlib import ExitStack
from enum import IntEnum
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import RunningStage
from nemo.utils import logging

from nemo_ext.attributes import overridden
from nemo_ext.errors import InputError
from nemo_ext.switch.yaml_callback import YamlCallback
from nemo_ext.training.loader_wrapper import LoaderWrapper


class Layer(IntEnum):
    """From the dataset outwards. Dummies are part of batching: they fill the ranks that its last step leaves empty."""

    BATCHING = 0
    PREFETCH = 1


class LoaderCallback(YamlCallback):
    """A callback that wraps each loader, at its `layer` wherever it stands in the list of callbacks."""

    layer: ClassVar[Layer]
    serves: ClassVar[str] = "loader that it serves"
    _has_acted = False
    _has_explained = False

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
        if not isinstance(trainer._data_connector._prepare_dataloader, _Hook):
            hook = _Hook(trainer)
            hook.undo.enter_context(overridden(trainer._data_connector, "_prepare_dataloader", hook))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _remove_hook(trainer)
        self.release(trainer)
        self.explain_idleness(f"the run has no {self.serves}")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        _remove_hook(trainer)
        self.release(trainer)

    def explain_idleness(self, reason: str) -> None:
        """Log `reason` once, unless the callback has acted, as in the `fit` before a `test`."""
        if not (self._has_acted or self._has_explained):
            logging.warning(f"{type(self).__name__} has nothing to do: {reason}.")
            self._has_explained = True


class _Hook:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._prepare = trainer._data_connector._prepare_dataloader
        self.undo = ExitStack()

    def __call__(self, loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        loader = original = self._prepare(original_loader(loader), shuffle=shuffle, mode=mode)
        if is_absent(loader):
            return loader
        with overridden(self._trainer.state, "stage", mode):
            for callback in sorted(_loader_callbacks(self._trainer), key=lambda callback: callback.layer):
                offered, loader = loader, callback.wrap_loader(self._trainer, loader)
                callback._has_acted |= loader is not offered
        if loader is not original:
            vars(loader)["_original"] = original
        return loader


def is_absent(loader: Any) -> bool:
    """NeMo gives an empty list for a set that has no section or no manifest, and Lightning takes it for a loader."""
    return loader is None or (isinstance(loader, (list, tuple)) and not any(each is not None for each in loader))


def original_loader(loader: Any) -> Any:
    """Undo the hook. Lightning stores wrapped loaders in the user's CombinedLoader, and offers them again next time."""
    return vars(loader).get("_original", loader) if isinstance(loader, LoaderWrapper) else loader


def _loader_callbacks(trainer: Any) -> list[LoaderCallback]:
    return [callback for callback in trainer.callbacks if isinstance(callback, LoaderCallback)]


def _remove_hook(trainer: Trainer) -> None:
    hook = trainer._data_connector._prepare_dataloader
    if isinstance(hook, _Hook):
        hook.undo.close()
