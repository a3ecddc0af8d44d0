"""A training loader that follows a batch plan, and can resume in the middle of an epoch."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader, Sampler

from nemo_ext.training.bucketing.batch_plan import BatchPlan
from nemo_ext.training.loader_wrapper import LoaderWrapper, rebuilt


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
        super().__init__(rebuilt(loader, batch_sampler=PlanSampler(plan, seed, rank)))

    @property
    def sampler(self) -> PlanSampler:
        """Where training loops look for `set_epoch`."""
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
