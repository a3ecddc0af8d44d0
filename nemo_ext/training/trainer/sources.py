"""The loaders that a trainer is about to use, and how much of them."""

from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from nemo.core import ModelPT

from nemo_ext.training.trainer.hook import is_absent, original_loader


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


def loaders_at_hand(trainer: Trainer) -> list[Any] | None:
    """The loaders of the `fit`, `validate` or `test` now starting; None if some have yet to be built."""
    fit_loop = trainer.fit_loop
    loops: dict[Any, dict[str, Any]] = {
        TrainerFn.FITTING: {"train_ds": fit_loop, "validation_ds": fit_loop.epoch_loop.val_loop},
        TrainerFn.VALIDATING: {"validation_ds": trainer.validate_loop},
        TrainerFn.TESTING: {"test_ds": trainer.test_loop},
    }
    loaders = []
    for section, loop in loops.get(trainer.state.fn, {}).items():
        source = loop._data_source
        if source.is_module() and source.is_defined():
            model = source.instance
            # Any hook but NeMo's own may build its loader, which could draw random numbers or need `setup` first.
            if getattr(type(model), source.name) is not getattr(ModelPT, source.name):
                return None
            if (model.cfg.get(section) or {}).get("defer_setup") and not _requested(loop):
                return None
        loaders += _requested(loop)
    return loaders


def _requested(loop: Any) -> list[Any]:
    source = loop._data_source  # The model, a data module, or what was passed to `fit`.
    loaders = flattened(source.dataloader()) if source.is_defined() else []
    return [original_loader(loader) for loader in loaders if not is_absent(loader)]
