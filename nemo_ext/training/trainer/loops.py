"""Where Lightning's running loops stand, and what is changed in them."""

import math
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from lightning.pytorch import Trainer

from nemo_ext.attributes import overridden


def active_loop(trainer: Trainer) -> Any:
    return trainer._active_loop


def batches_left(loop: Any) -> float:
    """How many more batches `loop` will fetch in its pass. A resumed pass counts those before the stop as fetched."""
    fetcher = loop._data_fetcher
    return math.inf if fetcher is None or fetcher.length is None else fetcher.length - fetcher.fetched


def discard_training_loaders(trainer: Trainer) -> None:
    """Make Lightning set them up again when it next needs them."""
    loop = trainer.fit_loop
    if loop._data_fetcher is not None:
        loop._data_fetcher.teardown()
    loop._combined_loader = loop._data_fetcher = None


def positioning_each_epoch(trainer: Trainer, position: Callable[[], None]) -> AbstractContextManager[None]:
    """Call `position` after every `on_train_epoch_start` hook, just before the epoch's first batch is fetched.

    Lightning warns at that moment that a loader with no `state_dict` is not resumable. Giving ours one would store it
    in the checkpoint, which would then not resume without the callback.
    """
    loop = trainer.fit_loop.epoch_loop
    reset = loop.reset

    def positioned_reset() -> None:
        position()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*your dataloader is not resumable")
            reset()

    return overridden(loop, "reset", positioned_reset)


def batches_into_cut_epoch(trainer: Trainer) -> int:
    """How far the last `fit` of this trainer got into an epoch that it did not finish; else 0."""
    progress = trainer.fit_loop.epoch_loop.batch_progress
    return 0 if progress.is_last_batch else progress.current.ready


def rewind_epoch(trainer: Trainer) -> None:
    progress = trainer.fit_loop.epoch_loop.batch_progress
    forgotten = progress.current.completed
    progress.total.load_state_dict({name: count - forgotten for name, count in progress.total.state_dict().items()})
    progress.reset_on_run()
