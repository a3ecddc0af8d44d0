"""Planning a training loader's batches, and the loader that follows the plan."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from nemo.utils import logging
from numpy.typing import NDArray
from torch.utils.data import DataLoader, IterableDataset, Sampler

from nemo_ext.errors import InputError
from nemo_ext.training import loader_inspection as inspection
from nemo_ext.training.bucketing.batch_plan import BatchPlan
from nemo_ext.training.loader_callback import unsupported_run
from nemo_ext.training.loader_wrapper import LoaderWrapper, rebuild_loader
from nemo_ext.training.ranks import all_gather


class PlanSampler(Sampler[list[int]]):
    """One rank's batches of a plan."""

    def __init__(self, plan: BatchPlan, seed: int, rank: int) -> None:
        self.plan, self.seed, self.rank = plan, seed, rank
        self.epoch = 0
        self.first_step = 0

    def __len__(self) -> int:
        return len(self.plan)

    def __iter__(self) -> Iterator[list[int]]:
        return self.plan.batches(seed=self.seed, epoch=self.epoch, rank=self.rank, first_step=self.first_step)

    def set_epoch(self, epoch: int) -> None:
        if epoch != self.epoch:
            self.epoch, self.first_step = epoch, 0


class BucketedLoader(LoaderWrapper):
    """`loader`'s dataset, workers and collation, batched by `plan`. Its length is a whole epoch, even when resumed."""

    def __init__(self, loader: DataLoader, plan: BatchPlan, *, seed: int, rank: int = 0) -> None:
        super().__init__(rebuild_loader(loader, batch_sampler=PlanSampler(plan, seed, rank)))

    @property
    def sampler(self) -> PlanSampler:
        """Training loops call `loader.sampler.set_epoch`, so this must be the batch sampler."""
        return self.loader.batch_sampler

    def __iter__(self) -> Iterator[Any]:
        """Nothing starts until the first batch is asked for, so `start_at` may still come after `iter`."""
        batches = iter(self.loader)
        self.sampler.first_step = 0
        yield from batches

    def weight(self, step: int) -> float:
        return self.sampler.plan.weight(step, self.sampler.rank)

    def is_dummy(self, step: int) -> bool:
        return self.sampler.plan.is_dummy(step, self.sampler.rank)

    def start_at(self, epoch: int, step: int) -> None:
        self.sampler.epoch, self.sampler.first_step = epoch, step


def plan_batches(trainer: Trainer, loader: Any, batch_duration: float | None, num_buckets: int | None) -> BatchPlan:
    """The plan for `loader`'s dataset. Raises if the loader cannot be bucketed. Every rank must call this."""
    if reason := inspection.unsupported_loader_reason(loader):
        raise unsupported(reason)
    name = type(loader.dataset).__name__
    if isinstance(loader.dataset, IterableDataset):
        raise unsupported(f"{name} is a stream and cannot be read in another order; train_ds.use_lhotse can bucket it")
    if reason := inspection.unsupported_sampler_reason(loader):
        raise unsupported(reason)
    if (durations := inspection.manifest_durations(loader.dataset)) is None:
        raise unsupported(f"{name} does not give the duration of each utterance")
    if (batch_size := inspection.batch_size_of(loader)) is None:
        raise unsupported(f"the loader has batch_size=None, so each item of {name} is a batch already")
    _check_durations(loader.dataset, durations, batch_duration)
    plan = BatchPlan(
        durations,
        batch_size=batch_size if batch_duration is None else None,
        batch_duration=batch_duration,
        num_buckets=num_buckets,
        world_size=trainer.world_size,
    )
    if len(set(all_gather(trainer, plan.fingerprint))) > 1:
        raise unsupported("the ranks have different training manifests, and it needs the same one on every rank")
    logging.info(f"LengthBucketing: {len(durations)} utterances in {len(plan)} steps an epoch.")
    if loader.drop_last:
        logging.warning("LengthBucketing ignores drop_last: every utterance is seen once an epoch.")
    if batch_duration is not None and (too_long := int((durations > batch_duration).sum())):
        logging.warning(
            f"LengthBucketing: {too_long} utterances are longer than batch_duration={batch_duration} and "
            "get a batch each; train_ds.max_duration would leave them out."
        )
    return plan


def unsupported(reason: str) -> InputError:
    return unsupported_run("LengthBucketing", reason)


def _check_durations(dataset: Any, durations: NDArray[np.float64], batch_duration: float | None) -> None:
    """NeMo reads the whole file for a duration that is 0, negative, null or NaN, so the length is then unknown."""
    unknown = np.flatnonzero(~(np.isfinite(durations) & (durations > 0)))
    # With a fixed batch size, a duration of 0 only costs padding.
    refused = unknown if batch_duration is not None else unknown[durations[unknown] != 0]
    if refused.size:
        raise unsupported(f"{_describe_first(dataset, refused)}, and batches need the real seconds")
    if unknown.size:
        logging.warning(
            f"LengthBucketing cannot place utterances by their length: {_describe_first(dataset, unknown)}."
        )


def _describe_first(dataset: Any, indices: NDArray[np.intp]) -> str:
    others = f" (one of {len(indices)} such rows)" if len(indices) > 1 else ""
    return inspection.describe_duration(dataset, int(indices[0])) + others
