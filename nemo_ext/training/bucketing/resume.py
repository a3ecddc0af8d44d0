"""Saving how far a bucketed run has got, and resuming at that batch."""

from typing import Any, NamedTuple

from lightning.pytorch import Trainer
from nemo.utils import logging

from nemo_ext.training.bucketing.lr_schedule import accumulation_in
from nemo_ext.training.lightning_internals import (
    Position,
    batches_into_unfinished_epoch,
    position_from_counters,
    rewind_epoch,
    set_counters,
)

_OTHER_ORDER = "other data, batch options, seed or ranks"


class BatchOrder(NamedTuple):
    """What decides the batches of every epoch. Both are None in a checkpoint saved without the callback."""

    plan: int | None  # The plan's fingerprint.
    seed: int | None


class ResumeTracker:
    """Tracks the position of one `fit`.

    It watches `global_step` instead of Lightning's batch counters. Those mean different things in different hooks, and
    the accumulation may change from epoch to epoch.
    """

    def __init__(self) -> None:
        self._position: Position | None = None
        self._after_batch: Position | None = None  # The new position, if the current batch ends in an optimizer step.
        self._global_step = 0
        self._restored_order: BatchOrder | None = None  # From a checkpoint, until the first epoch starts.

    def begin_batch(self, trainer: Trainer, index: int) -> None:
        epoch = trainer.current_epoch
        self._position = self._current(trainer) if index else Position(epoch, 0)
        self._after_batch = Position(epoch, index + 1, index + 1 >= trainer.num_training_batches)
        self._global_step = trainer.global_step

    def state(self, trainer: Trainer) -> dict[str, Any]:
        position = self._current(trainer)
        # Under manual optimization an epoch may end without a step, so our position could be wrong.
        if position is None or not trainer.lightning_module.automatic_optimization:
            return {}
        order = {} if self._restored_order is None else self._restored_order._asdict()
        return {name: int(value) for name, value in position._asdict().items()} | order

    def restore(self, trainer: Trainer, checkpoint: dict[str, Any], state: dict[str, Any]) -> None:
        if "step" in state:
            saved = Position(state["epoch"], state["step"], bool(state["is_epoch_end"]))
        else:
            saved = position_from_counters(checkpoint, lambda epoch: accumulation_in(trainer, epoch))
        self._position, self._after_batch = set_counters(checkpoint, saved), None
        self._restored_order = BatchOrder(state.get("plan"), state.get("seed"))

    def begin_epoch(self, trainer: Trainer, order: BatchOrder) -> int | None:
        """The first step of the epoch now starting, or None if it has none left."""
        restored, self._restored_order = self._restored_order, None
        epoch, position = trainer.current_epoch, self._position
        if position is None and (lost := batches_into_unfinished_epoch(trainer)):
            logging.warning(
                f"LengthBucketing starts epoch {epoch} from its first batch, though this trainer's last fit stopped "
                f"{lost} batches into an epoch; resume from a checkpoint to go on from there."
            )
        if restored is None or position is None:
            return 0
        if restored != order and position.step and not position.is_epoch_end:
            logging.warning(
                f"LengthBucketing starts epoch {epoch} again from its first batch: the checkpoint was saved "
                f"{position.step} batches into it, with {_OTHER_ORDER}, or without this callback."
            )
            rewind_epoch(trainer)
            self._position = Position(epoch, 0)
            return 0
        # No warning for loaders that are reloaded between epochs: their data may be meant to change.
        if restored != order and restored.plan is not None and not trainer.reload_dataloaders_every_n_epochs:  # type: ignore[attr-defined]
            logging.warning(f"LengthBucketing goes on with new batches: the checkpoint was saved with {_OTHER_ORDER}.")
        return None if position.is_epoch_end or position.step >= trainer.num_training_batches else position.step

    def _current(self, trainer: Trainer) -> Position | None:
        has_stepped = self._after_batch is not None and trainer.global_step != self._global_step
        return self._after_batch if has_stepped else self._position
