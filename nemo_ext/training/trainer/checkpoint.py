"""Making Lightning and the loader agree on where a resumed run stands.

Left alone, Lightning counts one batch too few in a checkpoint from `on_train_batch_end`, which shifts accumulation and
validation. It also takes an epoch that `max_steps` or early stopping cut short for a finished one.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

_COUNTERS = ("ready", "started", "processed", "completed")


class Position(NamedTuple):
    """Just after the last batch whose gradient is in the weights. Those being accumulated are in no checkpoint."""

    epoch: int
    step: int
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


def counted_position(checkpoint: dict[str, Any], accumulation_in: Callable[[int], int]) -> Position:
    """What Lightning's counters say, for a checkpoint that stores no position."""
    epochs, batches = _progress(checkpoint)
    epoch, trained = epochs["current"]["started"] - 1, batches["current"]["processed"]
    if epoch < 0:
        return Position(0, 0)
    if batches["is_last_batch"] and trained == batches["current"]["ready"]:
        return Position(epoch, trained, is_epoch_end=True)
    return Position(epoch, trained - trained % accumulation_in(epoch))


def align_progress(checkpoint: dict[str, Any], position: Position) -> Position:
    """Make the checkpoint's counters say `position`, and return where the run goes on."""
    epochs, batches = _progress(checkpoint)
    forgotten = batches["current"]["processed"] - position.step
    # Until its `processed` rises, validation and the hooks at the end of the epoch are still to come.
    if position.is_epoch_end and epochs["current"]["processed"] > position.epoch:
        position, forgotten = Position(position.epoch + 1, 0), 0
    _set_epochs(epochs, begun=position.epoch + (position.step > 0), ended=position.epoch)
    _set_batches(batches, position.step, forgotten=forgotten)
    batches["is_last_batch"] = position.is_epoch_end
    return position


def _progress(checkpoint: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    fit_loop = checkpoint["loops"]["fit_loop"]
    return fit_loop["epoch_progress"], fit_loop["epoch_loop.batch_progress"]


def _set_epochs(progress: dict[str, Any], *, begun: int, ended: int) -> None:
    earlier = progress["total"]["started"] - progress["current"]["started"]
    for counter, value in zip(_COUNTERS, (begun, begun, ended, ended), strict=True):
        progress["current"][counter], progress["total"][counter] = value, earlier + value


def _set_batches(progress: dict[str, Any], current: int, *, forgotten: int) -> None:
    progress["total"] = dict.fromkeys(_COUNTERS, progress["total"]["processed"] - forgotten)
    progress["current"] = dict.fromkeys(_COUNTERS, current)
