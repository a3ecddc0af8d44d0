"""The callback that trains on batches of similar length."""

import os
from contextlib import ExitStack
from typing import Any

import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from nemo.core import ModelPT
from nemo.utils import logging
from torch import Tensor

from nemo_ext.errors import InputError
from nemo_ext.training import loader_inspection as inspection
from nemo_ext.training.bucketing.batch_plan import BatchPlan, check_plan_options
from nemo_ext.training.bucketing.loader import BucketedLoader, plan_batches, unsupported
from nemo_ext.training.bucketing.loss_weights import LossWeighting, unweightable_reason
from nemo_ext.training.bucketing.lr_schedule import is_schedule_length_estimated, override_schedule_length
from nemo_ext.training.bucketing.resume import BatchOrder, ResumeTracker
from nemo_ext.training.lightning_internals import (
    before_first_batch,
    callback_state,
    discard_training_loaders,
    has_progress,
    training_loaders,
)
from nemo_ext.training.loader_callback import Layer, LoaderCallback, captures_cuda_graph, require_ddp
from nemo_ext.training.ranks import all_gather

_STATE_VERSION = 1


class LengthBucketing(LoaderCallback):
    """Batches a manifest training loader by length, so that each utterance is seen once an epoch with little padding.

    A rank with nothing left in an epoch's last step repeats an utterance with no weight, which only `sync_batchnorm`
    counts. The schedule's length allows for `limit_train_batches` and for accumulation, even if that is scheduled.

    A run resumes at the first batch whose gradient was not applied. As in stock, dropout's state is not restored.

    Args:
        batch_duration: the most seconds of audio in a rank's batch, padding included. None keeps the batch size.
        num_buckets: None fits the buckets to the data; 1 is plain shuffling.
        seed: seeds the shuffling. None follows `seed_everything`, or else torch's seed on rank 0.

    Example:
        Trainer(callbacks=[LengthBucketing(batch_duration=600)]).fit(model)
    """

    layer = Layer.BATCHING
    unused_reason = "the run has no training loader, and only those are bucketed"

    def __init__(self, batch_duration: float | None = None, num_buckets: int | None = None, seed: int | None = None):
        check_plan_options(batch_duration, num_buckets, seed)
        self.batch_duration, self.num_buckets, self.seed = batch_duration, num_buckets, seed
        self._plan: BatchPlan | None = None
        self._planned_loader: Any = None
        self._fingerprint: int | None = None
        self._run_seed = 0
        self._awaits_loader = False
        self._loader: BucketedLoader | None = None
        self._resume = ResumeTracker()
        self._weighting = LossWeighting()
        self._until_fit_starts, self._until_fit_ends = ExitStack(), ExitStack()

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        if stage != TrainerFn.FITTING:
            return
        self.release(trainer)
        self._fingerprint, self._resume = None, ResumeTracker()
        seed = int(os.environ.get("PL_GLOBAL_SEED", torch.initial_seed())) if self.seed is None else self.seed
        self._run_seed = all_gather(trainer, seed)[0]
        _set_up_deferred_data(trainer, pl_module)
        loaders = training_loaders(trainer)
        self._awaits_loader = not loaders  # The model's own `setup`, which comes next, may build one.
        if (plan := self._start_bucketing(trainer, loaders)) is not None:
            self._until_fit_starts.enter_context(override_schedule_length(trainer, pl_module, len(plan)))

    def on_load_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        self._start_bucketing_late_loader(trainer)
        if self._plan is None or not has_progress(checkpoint):
            return
        state = callback_state(checkpoint, self.state_key)
        if state.get("version", _STATE_VERSION) > _STATE_VERSION:
            raise InputError("The checkpoint's LengthBucketing state is from a later nemo_ext; upgrade nemo_ext.")
        if self.seed is None and state.get("seed") is not None:
            self._run_seed = state["seed"]
        self._resume.restore(trainer, checkpoint, state)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._until_fit_starts.close()
        self._start_bucketing_late_loader(trainer)

    def wrap_loader(self, trainer: Trainer, loader: Any) -> Any:
        if not trainer.training or self._plan is None:
            return loader
        plan = self._plan if _has_same_batches(loader, self._planned_loader) else self._make_plan(trainer, loader)
        self._loader = BucketedLoader(loader, plan, seed=self._run_seed, rank=trainer.global_rank)
        return self._loader

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        if self._loader is not None:
            self._resume.begin_batch(trainer, batch_idx)
            self._weighting.begin_step(pl_module, batch, trainer.world_size, self._loader.weight(batch_idx))

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        self._weighting.apply(loss)

    def on_train_batch_end(self, *_: Any, **__: Any) -> None:
        self._weighting.end_step()  # A step that returns None has no backward pass.

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._weighting.report_empty_steps()

    def state_dict(self) -> dict[str, Any]:
        if self._fingerprint is None:
            return {}
        return {"version": _STATE_VERSION, "seed": self._run_seed, "plan": self._fingerprint}

    def on_save_checkpoint(self, trainer: Trainer, pl_module: LightningModule, checkpoint: dict[str, Any]) -> None:
        if self._fingerprint is not None and "callbacks" in checkpoint:
            callback_state(checkpoint, self.state_key).update(self._resume.state(trainer))

    def release(self, trainer: Trainer) -> None:
        # The resume tracker stays, for a checkpoint that is saved after the run.
        self._weighting.end_step()
        self._until_fit_starts.close()
        self._until_fit_ends.close()
        self._plan = self._planned_loader = self._loader = None
        self._awaits_loader = False

    def _start_bucketing(self, trainer: Trainer, loaders: list[Any]) -> BatchPlan | None:
        """Check the run and plan its batches. None if there is no loader to bucket."""
        if not loaders:
            return None
        if all(map(inspection.lhotse_parts, loaders)):
            self.warn_unused("lhotse does its own bucketing, which train_ds.use_bucketing=true turns on")
            return None
        _check_run(trainer, loaders)
        plan = self._make_plan(trainer, loaders[0])
        if trainer.train_dataloader is not None:
            logging.warning(
                "LengthBucketing sets up the training loader again. Whatever read the number of steps from the "
                "trainer before now got the count without bucketing."
            )
            discard_training_loaders(trainer)
        self._until_fit_ends.enter_context(before_first_batch(trainer, lambda: self._seek_loader(trainer)))
        return plan

    def _start_bucketing_late_loader(self, trainer: Trainer) -> None:
        if not self._awaits_loader:
            return
        self._awaits_loader = False
        plan = self._start_bucketing(trainer, training_loaders(trainer))
        if plan and is_schedule_length_estimated(trainer, trainer.lightning_module):
            logging.warning(
                f"LengthBucketing makes {len(plan)} batches an epoch, but the training loader was built too late for "
                "the learning-rate schedule to use that; set optim.sched.max_steps, or build the loader before `fit`."
            )

    def _make_plan(self, trainer: Trainer, loader: Any) -> BatchPlan:
        plan = plan_batches(trainer, loader, self.batch_duration, self.num_buckets)
        self._plan, self._planned_loader, self._fingerprint = plan, loader, plan.fingerprint
        return plan

    def _seek_loader(self, trainer: Trainer) -> None:
        """Runs just before the first fetch: Lightning may set up the loader twice, or before it reads a checkpoint."""
        if self._loader is not None:
            step = self._resume.begin_epoch(trainer, BatchOrder(self._fingerprint, self._run_seed))
            self._loader.sampler.seed = self._run_seed
            self._loader.start_at(trainer.current_epoch, len(self._loader) if step is None else step)


def _check_run(trainer: Trainer, loaders: list[Any]) -> None:
    if len(loaders) > 1:
        raise unsupported(f"there are {len(loaders)} training loaders, and it can bucket only one")
    require_ddp(trainer, "LengthBucketing")
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise unsupported("trainer.overfit_batches needs the same batches every epoch")
    if captures_cuda_graph(trainer):
        raise unsupported("CUDAGraphCallback needs batches of one shape")
    if trainer.world_size > 1 and (reason := unweightable_reason(trainer.lightning_module)):
        raise unsupported(reason)


def _has_same_batches(loader: Any, planned: Any) -> bool:
    same_data = getattr(loader, "dataset", None) is planned.dataset
    return same_data and inspection.batch_size_of(loader) == inspection.batch_size_of(planned)


def _set_up_deferred_data(trainer: Trainer, model: Any) -> None:
    """NeMo would do this just after the callbacks' `setup`, but the schedule needs the step count before then."""
    config = model.cfg.get("train_ds") if isinstance(model, ModelPT) else None
    if config is not None and config.get("defer_setup", False) and not training_loaders(trainer):
        model.setup_training_data(config)
