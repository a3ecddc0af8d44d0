"""From a training loader to its batch plan, or to the reason why it can have none."""

from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from nemo.utils import logging
from numpy.typing import NDArray
from torch.utils.data import IterableDataset

from nemo_ext.errors import InputError, cannot_serve
from nemo_ext.training import loader_inspection as inspection
from nemo_ext.training.bucketing.batch_plan import BatchPlan
from nemo_ext.training.trainer.ranks import gathered


def plan_for(trainer: Trainer, loader: Any, batch_duration: float | None, num_buckets: int | None) -> BatchPlan:
    """Every rank must call this."""
    if reason := inspection.why_not_a_plain_loader(loader):
        raise refusal(reason)
    name = type(loader.dataset).__name__
    if isinstance(loader.dataset, IterableDataset):
        raise refusal(f"{name} is a stream and cannot be read in another order; train_ds.use_lhotse can bucket it")
    if reason := inspection.why_not_each_index_once(loader):
        raise refusal(reason)
    if (durations := inspection.stated_durations(loader.dataset)) is None:
        raise refusal(f"{name} does not give the duration of each utterance")
    if (batch_size := inspection.batch_size_of(loader)) is None:
        raise refusal(f"the loader has batch_size=None, so each item of {name} is a batch already")
    _check_durations(loader.dataset, durations, batch_duration)
    plan = BatchPlan(
        durations,
        batch_size=batch_size if batch_duration is None else None,
        batch_duration=batch_duration,
        num_buckets=num_buckets,
        world_size=trainer.world_size,
    )
    if len(set(gathered(trainer, plan.fingerprint))) > 1:
        raise refusal("the ranks have different training manifests, and it shards one manifest itself")
    logging.info(f"LengthBucketing: {len(durations)} utterances in {len(plan)} steps an epoch.")
    if loader.drop_last:
        logging.warning("LengthBucketing ignores drop_last: every utterance is seen once an epoch.")
    if batch_duration is not None and (too_long := int((durations > batch_duration).sum())):
        logging.warning(
            f"LengthBucketing: {too_long} utterances are longer than batch_duration={batch_duration} and "
            "get a batch each; train_ds.max_duration would leave them out."
        )
    return plan


def refusal(reason: str) -> InputError:
    return cannot_serve("LengthBucketing", reason)


def _check_durations(dataset: Any, durations: NDArray[np.float64], batch_duration: float | None) -> None:
    """NeMo reads the whole file for a duration that is 0, negative, null or NaN, so the length is then unknown."""
    unknown = np.flatnonzero(~(np.isfinite(durations) & (durations > 0)))
    # A batch of a fixed size is still right with a 0 in it, only more padded.
    refused = unknown if batch_duration is not None else unknown[durations[unknown] != 0]
    if refused.size:
        raise refusal(f"{_first_of(dataset, refused)}, and batches need the real seconds")
    if unknown.size:
        logging.warning(f"LengthBucketing cannot place utterances by their length: {_first_of(dataset, unknown)}.")


def _first_of(dataset: Any, indices: NDArray[np.intp]) -> str:
    others = f" (one of {len(indices)} such rows)" if len(indices) > 1 else ""
    return inspection.describe_duration(dataset, int(indices[0])) + others
