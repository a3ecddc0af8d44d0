"""The one place where callbacks change loaders.

It is `strategy.process_dataloader`, which Lightning calls after it has dealt with sharding. Wrapping the model's own
loader would turn sharding off.
"""

from contextlib import ExitStack
from enum import IntEnum
from typing import Any, ClassVar

from lightning.pytorch import LightningModule, Trainer

from nemo_ext.callbacks.base import YamlCallback
from nemo_ext.data.loader_wrapper import LoaderWrapper
from nemo_ext.errors import InputError
from nemo_ext.plumbing.attributes import overridden


class Layer(IntEnum):
    """From the dataset outwards. Dummies are part of batching: they fill the ranks that its last step leaves empty."""

    BATCHING = 0
    PREFETCH = 1


class LoaderCallback(YamlCallback):
    """A callback that wraps each loader, at its `layer` wherever it stands in the list of callbacks."""

    layer: ClassVar[Layer]

    def wrap_loader(self, trainer: Trainer, loader: Any) -> Any:
        """The loader to use in the stage that `trainer` is in."""
        raise NotImplementedError

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if sum(type(other) is type(self) for other in _loader_callbacks(trainer)) > 1:
            raise InputError(
                f"{type(self).__name__} is listed twice; keep it once in trainer.callbacks or NEMO_EXT_CALLBACKS."
            )
        if not isinstance(trainer.strategy.process_dataloader, _Hook):
            hook = _Hook(trainer)
            hook.undo.enter_context(overridden(trainer.strategy, "process_dataloader", hook))

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        _remove_hook(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        _remove_hook(trainer)


class _Hook:
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._process = trainer.strategy.process_dataloader
        self.undo = ExitStack()

    def __call__(self, loader: Any) -> Any:
        loader = original = self._process(original_loader(loader))
        if is_absent(loader):
            return loader
        for callback in sorted(_loader_callbacks(self._trainer), key=lambda callback: callback.layer):
            loader = callback.wrap_loader(self._trainer, loader)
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
    hook = trainer.strategy.process_dataloader
    if isinstance(hook, _Hook):
        hook.undo.close()
