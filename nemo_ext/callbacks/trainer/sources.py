"""The loaders that a trainer is about to use, and how much of them."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.utilities import CombinedLoader

from nemo_ext.callbacks.trainer.hook import original_loader


def flattened(loaders: Any) -> list[Any]:
    """One loader, a collection of them or None, as a list in Lightning's order."""
    if loaders is None:
        return []
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def batch_limit(trainer: Trainer) -> int | float:
    """The `limit_*_batches` of the stage that `trainer` is in: a count, or a fraction if it is a float."""
    if trainer.training:
        return trainer.limit_train_batches
    return trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches


def training_loaders(trainer: Trainer) -> list[Any]:
    return _requested(trainer.fit_loop)


def validation_loaders(trainer: Trainer) -> list[Any]:
    """Those of `trainer.fit`."""
    return _requested(trainer.fit_loop.epoch_loop.val_loop)


def _requested(loop: Any) -> list[Any]:
    source = loop._data_source  # The model, a data module, or what was passed to `fit`.
    return [original_loader(loader) for loader in flattened(source.dataloader())] if source.is_defined() else []
