"""Every use of Lightning's private state by the loader callbacks: its loaders, its loops and its saved progress."""

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from lightning.pytorch.trainer.states import RunningStage, TrainerFn
from lightning.pytorch.utilities import CombinedLoader
from nemo.core import ModelPT

from nemo_ext.attributes import overridden
from nemo_ext.training.loader_wrapper import LoaderWrapper

# Wrapping loaders


def install_loader_hook(trainer: Trainer, wrap: Callable[[Trainer, Any], Any]) -> None:
    """Pass each loader that the trainer sets up through `wrap`. Does nothing if the hook is installed already."""
    if not isinstance(trainer._data_connector._prepare_dataloader, _LoaderHook):
        hook = _LoaderHook(trainer, wrap)
        hook.undo.enter_context(overridden(trainer._data_connector, "_prepare_dataloader", hook))


def remove_loader_hook(trainer: Trainer) -> None:
    hook = trainer._data_connector._prepare_dataloader
    if isinstance(hook, _LoaderHook):
        hook.undo.close()


class _LoaderHook:
    """Wraps the result of `_prepare_dataloader`, which adds the distributed sampler only to a plain DataLoader."""

    def __init__(self, trainer: Trainer, wrap: Callable[[Trainer, Any], Any]) -> None:
        self._trainer, self._wrap = trainer, wrap
        self._prepare = trainer._data_connector._prepare_dataloader
        self.undo = ExitStack()

    def __call__(self, loader: Any, shuffle: bool, mode: RunningStage) -> Any:
        original = self._prepare(_unwrap(loader), shuffle=shuffle, mode=mode)
        if _is_absent(original):
            return original
        # The trainer may be in another stage: reading `estimated_stepping_batches` sets up the training loader.
        with overridden(self._trainer.state, "stage", mode):
            wrapped = self._wrap(self._trainer, original)
        if wrapped is not original:
            vars(wrapped)["_original"] = original
        return wrapped


def _unwrap(loader: Any) -> Any:
    """Undo the hook. Lightning stores wrapped loaders in the user's CombinedLoader, and sets them up again next run."""
    return vars(loader).get("_original", loader) if isinstance(loader, LoaderWrapper) else loader


def _is_absent(loader: Any) -> bool:
    """NeMo gives an empty list for a set that has no section or no manifest, and Lightning takes it for a loader."""
    return loader is None or (isinstance(loader, (list, tuple)) and all(each is None for each in loader))


# Finding loaders


def flatten_loaders(loaders: Any) -> list[Any]:
    """One loader, a collection of them or None, as a list in Lightning's order."""
    if loaders is None:
        return []
    return (loaders if isinstance(loaders, CombinedLoader) else CombinedLoader(loaders)).flattened


def training_loaders(trainer: Trainer) -> list[Any]:
    return _request_loaders(trainer.fit_loop)


def validation_loaders(trainer: Trainer) -> list[Any]:
    """The validation loaders of `trainer.fit`."""
    return _request_loaders(trainer.fit_loop.epoch_loop.val_loop)


def existing_loaders(trainer: Trainer) -> list[Any] | None:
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
            # NeMo's own `*_dataloader` returns a stored loader. An override may build one, which could draw random
            # numbers or need `setup` first, so it must not be called here.
            if getattr(type(model), source.name) is not getattr(ModelPT, source.name):
                return None
            if (model.cfg.get(section) or {}).get("defer_setup") and not _request_loaders(loop):
                return None
        loaders += _request_loaders(loop)
    return loaders


def _request_loaders(loop: Any) -> list[Any]:
    source = loop._data_source  # The model, a data module, or what was passed to `fit`.
    loaders = flatten_loaders(source.dataloader()) if source.is_defined() else []
    return [_unwrap(loader) for loader in loaders if not _is_absent(loader)]


# The running loops


def active_loop(trainer: Trainer) -> Any:
    return trainer._active_loop


def batch_limit(trainer: Trainer) -> int | float:
    """The `limit_*_batches` of the stage that `trainer` is in: a count, or a fraction if it is a float."""
    if trainer.training:
        return trainer.limit_train_batches
    return trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches


def batches_left(loop: Any) -> float:
    """How many more batches `loop` will fetch in this epoch, also in a resumed one."""
    fetcher = loop._data_fetcher
    return math.inf if fetcher is None or fetcher.length is None else fetcher.length - fetcher.fetched


def discard_training_loaders(trainer: Trainer) -> None:
    """Make Lightning set up the training loaders again when it next needs them."""
    loop = trainer.fit_loop
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
    loop._combined_loader = loop._data_fetcher = None


def before_first_batch(trainer: Trainer, hook: Callable[[], None]) -> AbstractContextManager[None]:
    """In the block, call `hook` in each epoch, after all `on_train_epoch_start` hooks and before the first fetch.

    At that moment Lightning warns that a loader with no `state_dict` is not resumable, which is false of ours. Ours has
    none because Lightning would save it, and the checkpoint would then not resume without the callback.
    """
    loop = trainer.fit_loop.epoch_loop
    reset = loop.reset

    def reset_after_hook() -> None:
        hook()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
            reset()

    return overridden(loop, "reset", reset_after_hook)


def batches_into_unfinished_epoch(trainer: Trainer) -> int:
    """How far the trainer's last `fit` got into its last epoch; 0 if it finished that epoch."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return 0 if progress.is_last_batch else progress.current.ready


def rewind_epoch(trainer: Trainer) -> None:
    """Set the batch counters back to the start of the current epoch."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    repeated = progress.current.completed
    progress.total.load_state_dict({name: count - repeated for name, count in progress.total.state_dict().items()})
    progress.reset_on_run()


# The progress saved in a checkpoint

_COUNTERS = ("ready", "started", "processed", "completed")


class Position(NamedTuple):
    """The point just after the last optimizer step. Gradients that are still accumulating are in no checkpoint."""

    epoch: int
    step: int  # Batches into the epoch.
    is_epoch_end: bool = False


def has_progress(checkpoint: dict[str, Any]) -> bool:
    """False for a checkpoint of weights alone."""
    return "loops" in checkpoint


def callback_state(checkpoint: dict[str, Any], key: str) -> dict[str, Any]:
    return checkpoint["callbacks"].setdefault(key, {})


def restart_validation(checkpoint: dict[str, Any]) -> None:
    """Lightning validates again after resuming, but would skip as many batches as it had scored before."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.val_loop.batch_progress")
    if progress is not None:
        progress["current"] = dict.fromkeys(progress["current"], 0)


def position_from_counters(checkpoint: dict[str, Any], accumulation_in: Callable[[int], int]) -> Position:
    """The position by Lightning's counters, for a checkpoint that was saved without our callback."""
    epochs, batches = _progress(checkpoint)
    epoch, trained = epochs["current"]["started"] - 1, batches["current"]["processed"]
    if epoch < 0:
        return Position(0, 0)
    if batches["is_last_batch"] and trained == batches["current"]["ready"]:
        return Position(epoch, trained, is_epoch_end=True)
    return Position(epoch, trained - trained % accumulation_in(epoch))


def set_counters(checkpoint: dict[str, Any], position: Position) -> Position:
    """Rewrite the checkpoint's counters to match `position`, and return the position at which the run resumes.

    Lightning counts one batch too few in a checkpoint from `on_train_batch_end`, which shifts accumulation and
    validation. It also takes an epoch that `max_steps` or early stopping cut short for a finished one.
    """
    epochs, batches = _progress(checkpoint)
    repeated = batches["current"]["processed"] - position.step
    # Lightning counts an epoch as processed only after its validation and its end-of-epoch hooks.
    if position.is_epoch_end and epochs["current"]["processed"] > position.epoch:
        position, repeated = Position(position.epoch + 1, 0), 0

    begun, ended = position.epoch + (position.step > 0), position.epoch
    earlier_epochs = epochs["total"]["started"] - epochs["current"]["started"]
    for counter, value in zip(_COUNTERS, (begun, begun, ended, ended), strict=True):
        epochs["current"][counter], epochs["total"][counter] = value, earlier_epochs + value

    batches["total"] = dict.fromkeys(_COUNTERS, batches["total"]["processed"] - repeated)
    batches["current"] = dict.fromkeys(_COUNTERS, position.step)
    batches["is_last_batch"] = position.is_epoch_end
    return position


def _progress(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    fit_loop = checkpoint["loops"]["fit_loop"]
    return fit_loop["epoch_progress"], fit_loop["epoch_loop.batch_progress"]
