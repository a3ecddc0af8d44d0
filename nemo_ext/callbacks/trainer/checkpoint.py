"""Making Lightning and the loader agree on where a resumed run stands.

Left alone, Lightning counts one batch too few in a checkpoint from `on_train_batch_end`, which shifts accumulation and
validation. It also takes an epoch that `max_steps` or early stopping cut short for a finished one.
"""

from typing import Any, NamedTuple

from nemo.utils import logging

_COUNTERS = ("ready", "started", "processed", "completed")


class Position(NamedTuple):
    epoch: int
    step: int


def has_progress(checkpoint: dict[str, Any]) -> bool:
    """False for a checkpoint of weights alone."""
    return "loops" in checkpoint


def callback_state(checkpoint: dict[str, Any], key: str) -> dict[str, Any]:
    return checkpoint["callbacks"].get(key, {})


def restart_validation(checkpoint: dict[str, Any]) -> None:
    """Lightning validates again after resuming, but would skip as many batches as it had scored before."""
    progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.val_loop.batch_progress")
    if progress is not None:
        progress["current"] = dict.fromkeys(progress["current"], 0)


def align_progress(checkpoint: dict[str, Any], *, same_plan: bool, steps: int, accumulation: int) -> Position:
    """Mend the checkpoint's counters, and return the loader's position that goes with them.

    Args:
        same_plan: whether the checkpoint's run had the same batches as this one.
        steps: batches in an epoch of this run.
    """
    fit_loop = checkpoint["loops"]["fit_loop"]
    epochs, batches = fit_loop["epoch_progress"], fit_loop["epoch_loop.batch_progress"]
    epoch, trained = epochs["current"]["started"] - 1, batches["current"]["processed"]
    if epoch < 0:
        return Position(0, 0)
    batches["is_last_batch"] = finished = batches["is_last_batch"] and trained == batches["current"]["ready"]
    if finished and epochs["current"]["processed"] > epoch:
        _set_epochs(epochs, begun=epoch + 1, ended=epoch + 1)
        _set_batches(batches, 0, forgotten=0)
        batches["is_last_batch"] = False
        return Position(epoch + 1, 0)

    _set_epochs(epochs, begun=epoch + 1, ended=epoch)
    if finished:  # Only validation and the hooks at the end of the epoch are left.
        _set_batches(batches, trained, forgotten=0)
        return Position(epoch, steps)
    step = trained - trained % accumulation  # Gradients that were still being accumulated are not in the checkpoint.
    if step and not same_plan:
        logging.warning(
            f"LengthBucketing starts epoch {epoch} again from its first batch: the checkpoint was saved {trained} "
            "batches into it, with other data, batch options or ranks, or without this callback."
        )
        step = 0
    _set_batches(batches, step, forgotten=trained - step)
    return Position(epoch, step)


def _set_epochs(progress: dict[str, Any], *, begun: int, ended: int) -> None:
    earlier = progress["total"]["started"] - progress["current"]["started"]
    for counter, value in zip(_COUNTERS, (begun, begun, ended, ended), strict=True):
        progress["current"][counter], progress["total"][counter] = value, earlier + value


def _set_batches(progress: dict[str, Any], current: int, *, forgotten: int) -> None:
    progress["total"] = dict.fromkeys(_COUNTERS, progress["total"]["processed"] - forgotten)
    progress["current"] = dict.fromkeys(_COUNTERS, current)
